"""Finds the layers that need full attention, and gives the others a window."""
