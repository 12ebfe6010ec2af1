"""Decoders that have no form of ours, and keep transformers' own code. Nothing here knows any one family."""
