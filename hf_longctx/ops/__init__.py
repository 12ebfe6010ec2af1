"""Tensors in, tensors out. Each op has a plain reference, and picks a kernel by the device of its input."""

from hf_longctx.ops.selective_scan.convention import selective_scan_fn

__all__ = ["selective_scan_fn"]
