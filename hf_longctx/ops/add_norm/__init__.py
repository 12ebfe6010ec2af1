"""Norms, fused with the residual add or the gate."""
