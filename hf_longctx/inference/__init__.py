"""Has a model read a text and answer questions about it."""
