"""Causal attention within documents, on torch's own kernels."""
