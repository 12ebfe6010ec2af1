"""The selective scan under mamba_ssm's calling convention."""

import math

import torch
from torch import Tensor

from hf_longctx.ops.backend import Backend
from hf_longctx.ops.selective_scan.op import selective_scan
from hf_longctx.ops.selective_scan.reference import ScanArgs
from hf_longctx.ops.tensors import widen
from hf_longctx.segments import read_layout


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    seq_idx: Tensor | None = None,
    cu_seq_lens: Tensor | None = None,
    initial_state: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """h ← exp(Δ·A)·h + Δ·B·u and y = (C·h + D·u)·silu(z), where Δ = softplus(delta + delta_bias).

    Everything is differentiable, the last state too. With complex A, C·h stands for twice its real part.

    Args:
        u, delta, z: (batch, channels, length).
        A: (channels, N), real or complex.
        B, C: each (channels, N), (batch, N, length) or (batch, groups, N, length). With complex A, a per-step one
            is complex, or interleaves real and imaginary parts along a last axis of 2·length.
        D, delta_bias: (channels,).
        seq_idx: (batch, length) document numbers. The state is zeroed wherever the number changes.
        cu_seq_lens: the same boundaries as offsets into the rows laid end to end.
        initial_state: (batch, channels, N), the state before each row's first token.
        backend: "triton", "cpu", "torch" or "reference", in place of the choice by device.

    Returns:
        The output, shaped like `u`; with `return_last_state`, also the last state (batch, channels, N).
    """
    if u.ndim != 3 or A.ndim != 2 or delta.shape != u.shape or (z is not None and z.shape != u.shape):
        raise ValueError("u, delta and z must each be (batch, channels, length), and A must be (channels, N).")
    (B, B_scale), (C, C_scale) = _factors("B", B, u, A), _factors("C", C, u, A)
    groups = math.lcm(B.shape[2], C.shape[2])
    B, C = (t if t.shape[2] == groups else t.repeat_interleave(groups // t.shape[2], 2) for t in (B, C))
    args = ScanArgs(
        u.mT,
        delta.mT,
        A,
        B,
        2 * C if A.is_complex() else C,
        D=D,
        z=None if z is None else z.mT,
        delta_bias=delta_bias,
        B_scale=B_scale,
        C_scale=C_scale,
        state=None if initial_state is None else _in_field("initial_state", initial_state, A),
        starts=read_layout(u.mT, seq_idx=seq_idx, cu_seq_lens=cu_seq_lens).segments.starts,
        softplus=delta_softplus,
    )
    y, state = selective_scan(args, backend)
    return (y.mT, state) if return_last_state else y.mT


def _factors(name: str, given: Tensor, u: Tensor, A: Tensor) -> tuple[Tensor, Tensor | None]:
    """B or C as a factor per step, (batch, length, groups, N), and one per channel, (channels, N)."""
    batch, channels, length = u.shape
    size = A.shape[1]
    if given.shape == A.shape:
        return A.new_ones(size).expand(batch, length, 1, size), _in_field(name, given, A)
    steps = given[:, None] if given.ndim == 3 else given
    interleaved = A.is_complex() and not given.is_complex()
    columns = 2 * length if interleaved else length
    if steps.ndim != 4 or (steps.shape[0], *steps.shape[2:]) != (batch, size, columns) or channels % steps.shape[1]:
        raise ValueError(
            f"{name} must be ({channels}, {size}), ({batch}, {size}, {columns}) or ({batch}, groups, {size}, {columns})"
            f" with groups that divide the channels, but is {tuple(given.shape)}."
        )
    if interleaved:
        steps = torch.complex(widen(steps[..., 0::2]), widen(steps[..., 1::2]))
    return _in_field(name, steps, A).permute(0, 3, 1, 2), None


def _in_field(name: str, x: Tensor, A: Tensor) -> Tensor:
    if x.is_complex() and not A.is_complex():
        raise ValueError(f"{name} is complex, so A must be complex too.")
    return x.to(A.dtype) if A.is_complex() else x
