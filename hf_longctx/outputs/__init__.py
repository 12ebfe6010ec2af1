"""Writes files whole or not at all. This package knows paths, and no model."""
