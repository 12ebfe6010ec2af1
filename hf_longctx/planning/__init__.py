"""Shapes, FLOPs and memory from a config alone."""
