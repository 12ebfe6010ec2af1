"""The caches, and what `generate` needs to use them."""
