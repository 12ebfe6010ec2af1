"""Saves reports, and shows them as tables and plots."""
