"""The modules that both model families are built from."""
