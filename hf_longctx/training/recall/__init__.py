"""Recall training: fits the queries and keys of an extended model until it finds what lies far back."""
