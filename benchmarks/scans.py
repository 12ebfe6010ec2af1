"""The scans alone, forward and backward, on one row. Each contender gets the layout that it is made for."""

import torch
from torch import Tensor

from benchmarks.measure import Work
from hf_longctx.ops.selective_scan.op import selective_scan
from hf_longctx.ops.selective_scan.reference import ScanArgs
from hf_longctx.ops.ssd.op import ssd
from hf_longctx.ops.ssd.reference import SSDArgs

CHANNELS, HEADS = 1536, 24


def _both_ways(function, *inputs: Tensor) -> Work:
    leaves = [t.detach().contiguous().requires_grad_() for t in inputs]
    d_y = torch.randn_like(leaves[0])
    return lambda: torch.autograd.grad(function(*leaves), leaves, d_y)


def _floor(x: Tensor, passes: int) -> Work:
    """Copies that move as many bytes as reading and writing the per-token tensors once."""
    source = x.new_zeros(x.numel() * passes // 2)
    target = torch.zeros_like(source)
    return lambda: target.copy_(source)


def scan(name: str, length: int, like: Tensor) -> Work:
    u, delta = like.new_empty(1, length, CHANNELS).normal_(), like.new_empty(1, length, CHANNELS).uniform_(0.001, 0.1)
    A, D = -torch.arange(1.0, 17, device=u.device).expand(CHANNELS, -1), torch.ones(CHANNELS, device=u.device)
    B, C = like.new_empty(2, 1, length, 16).normal_()
    if name == "mambapy":
        from mambapy.mamba import MambaBlock

        return _both_ways(lambda *args: MambaBlock.selective_scan(None, *args), u, delta, A, B, C, D)
    if name == "mamba_ssm":
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        return _both_ways(selective_scan_fn, u.mT, delta.mT, A, B.mT, C.mT, D)
    if name == "bandwidth floor":
        return _floor(u, 8)  # u, Δ and y; then u, Δ, dy, du and dΔ
    return _both_ways(lambda *args: selective_scan(ScanArgs(*args))[0], u, delta, A, B[:, :, None], C[:, :, None], D)


def chunked_scan(name: str, length: int, like: Tensor) -> Work:
    x, (B, C) = like.new_empty(1, length, HEADS, 64).normal_(), like.new_empty(2, 1, length, 1, 128).normal_()
    dt, A, D = (torch.rand(shape, device=x.device) for shape in ((1, length, HEADS), (HEADS,), (HEADS,)))
    inputs = x, dt / 10, -16 * A, B, C, D
    if name == "mamba_ssm":
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        return _both_ways(lambda *args: mamba_chunk_scan_combined(*args[:5], 256, D=args[5]), *inputs)
    if name == "bandwidth floor":
        return _floor(x, 5)  # x and y; then x, dy and dx
    return _both_ways(lambda *args: ssd(SSDArgs(*args))[0], *inputs)
