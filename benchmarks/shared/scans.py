"""The scans and the convolution alone. Each contender gets the layout that it is made for."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.shared.measure import Work
from hf_longctx.ops.causal_conv.op import causal_conv
from hf_longctx.ops.causal_conv.reference import ConvArgs
from hf_longctx.ops.selective_scan.op import selective_scan
from hf_longctx.ops.selective_scan.reference import ScanArgs
from hf_longctx.ops.ssd.op import ssd
from hf_longctx.ops.ssd.reference import SSDArgs

CHANNELS, HEAD_WIDTH = 1536, 64


class Call(NamedTuple):
    """An op and its inputs. The output is like the first of them."""

    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]

    def work(self, backward: bool) -> Work:
        leaves = [t.detach().contiguous().requires_grad_(backward) for t in self.inputs]
        function = partial(self.function, *leaves)
        if not backward:
            return function
        d_y = torch.randn_like(function())
        return lambda: torch.autograd.grad(function(), leaves, d_y)

    def least_bytes(self, backward: bool) -> int:
        """Forward reads the inputs and writes the output. Backward reads both sizes, and writes the inputs' again."""
        inputs, output = sum(t.nbytes for t in self.inputs), self.inputs[0].nbytes
        return 3 * inputs + 2 * output if backward else inputs + output


def scan_call(name: str, batch: int, length: int, like: Tensor, channels: int = CHANNELS, gated: bool = True) -> Call:
    """Mamba-1's scan, with a state of 16 at most. `gated` adds z, the bias of Δ and its softplus, as a layer does."""
    tokens, size = (batch, length, channels), min(16, channels)
    u, delta = like.new_empty(tokens).normal_(), like.new_empty(tokens).uniform_(0.001, 0.1)
    A, D = -torch.arange(1.0, size + 1, device=u.device).expand(channels, -1), torch.ones(channels, device=u.device)
    B, C = like.new_empty(2, batch, length, size).normal_()
    gate = (torch.randn_like(u), torch.empty_like(D).uniform_(-7, -2)) if gated else ()
    if name == "mambapy":
        from mambapy.mamba import MambaBlock

        return Call(partial(MambaBlock.selective_scan, None), (u, delta, A, B, C, D))
    if name == "mamba_ssm":
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        inputs = tuple(t.mT if t.ndim == 3 else t for t in (u, delta, A, B, C, D, *gate))
        return Call(partial(selective_scan_fn, delta_softplus=gated), inputs)
    inputs = u, delta, A, B[:, :, None], C[:, :, None], D, *gate
    return Call(lambda *args: selective_scan(ScanArgs(*args, softplus=gated))[0], inputs)


def ssd_call(name: str, batch: int, length: int, like: Tensor, channels: int = CHANNELS) -> Call:
    """Mamba-2's scan, with one group and a state of 128 at most."""
    heads = max(1, channels // HEAD_WIDTH)
    x = like.new_empty(batch, length, heads, channels // heads).normal_()
    B, C = like.new_empty(2, batch, length, 1, min(128, channels)).normal_()
    dt, A, D = (torch.rand(shape, device=x.device) for shape in ((batch, length, heads), (heads,), (heads,)))
    inputs = x, dt / 10, -16 * A, B, C, D
    if name == "mamba_ssm":
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        return Call(lambda *args: mamba_chunk_scan_combined(*args[:5], 256, D=args[5]), inputs)
    return Call(lambda *args: ssd(SSDArgs(*args))[0], inputs)


def conv_call(name: str, batch: int, length: int, like: Tensor, channels: int = CHANNELS) -> Call:
    """The convolution of four taps, with SiLU. mamba_ssm gives it channels first in Mamba-1, and last in Mamba-2."""
    x, weight, bias = (like.new_empty(s).normal_() for s in ((batch, length, channels), (channels, 4), (channels,)))
    if name.startswith("causal_conv1d"):
        from causal_conv1d import causal_conv1d_fn

        conv = partial(causal_conv1d_fn, activation="silu")
        if name.endswith("channels last"):
            return Call(lambda x, *rest: conv(x.mT, *rest), (x, weight, bias))
        return Call(conv, (x.mT, weight, bias))
    return Call(lambda *args: causal_conv(ConvArgs(*args))[0], (x, weight, bias))


def _floor(x: Tensor, passes: int) -> Work:
    """Copies that move as many bytes as reading and writing the per-token tensors once."""
    source = x.new_zeros(x.numel() * passes // 2)
    target = torch.zeros_like(source)
    return lambda: target.copy_(source)


def scan(name: str, length: int, like: Tensor) -> Work:
    """Forward and backward on one row, without the gate, which mambapy's scan lacks."""
    call = scan_call(name, 1, length, like, gated=False)
    # u, Δ and y; then u, Δ, dy, du and dΔ
    return _floor(call.inputs[0], 8) if name == "bandwidth floor" else call.work(backward=True)


def chunked_scan(name: str, length: int, like: Tensor) -> Work:
    """Forward and backward on one row."""
    call = ssd_call(name, 1, length, like)
    # x and y; then x, dy and dx
    return _floor(call.inputs[0], 5) if name == "bandwidth floor" else call.work(backward=True)
