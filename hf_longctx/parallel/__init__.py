"""One row over several ranks."""
