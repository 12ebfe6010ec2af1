"""Finds a source's files, and reads their records and their text."""
