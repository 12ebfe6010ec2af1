"""`hf-longctx eval`."""
