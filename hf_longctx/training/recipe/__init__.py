"""Reads a recipe, plans its stages and runs them."""
