"""Foreign checkpoints in, and stock checkpoints out."""
