"""Saves, opens and merges peft adapters."""
