"""Turns a pretrained decoder into a hybrid, in which only some layers keep full attention."""
