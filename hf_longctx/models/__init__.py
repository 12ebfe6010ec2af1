"""Both model families: their configs, one backbone, the heads, the cache and context extension."""
