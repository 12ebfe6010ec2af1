"""Fine-tuning with `Trainer`, from Python or from a recipe."""
