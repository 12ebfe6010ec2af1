"""Writes checkpoints that other programs read."""
