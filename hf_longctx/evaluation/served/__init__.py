"""Checks that a server runs the model that was trained."""
