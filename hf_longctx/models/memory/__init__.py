"""Keeps the memory of checkpointed layers low."""
