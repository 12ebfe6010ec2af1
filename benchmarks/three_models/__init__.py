"""A decoder, a Mamba and a hybrid of equal size, trained on the same tokens and compared."""
