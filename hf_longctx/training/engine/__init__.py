"""The trainer, and what it needs for packed rows and several ranks."""
