"""The ways in which a model is changed for training."""
