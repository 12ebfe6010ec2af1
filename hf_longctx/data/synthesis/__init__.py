"""Makes long samples from short ones, and from documents."""
