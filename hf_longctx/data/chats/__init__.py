"""Renders conversations with a chat template, and finds their answers."""
