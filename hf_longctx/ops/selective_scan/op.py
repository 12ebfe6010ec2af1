"""Mamba-1's selective scan, channels last."""

import torch
from torch import Tensor

from hf_longctx.ops.backend import Backend
from hf_longctx.ops.kernel_op import KernelOp, Outputs, needs_grad
from hf_longctx.ops.selective_scan.portable import portable
from hf_longctx.ops.selective_scan.reference import ScanArgs, reference
from hf_longctx.ops.tensors import check_shapes

# The kernels keep the state once in so many tokens, and backward recomputes the states between.
CHUNK = 32  # on a CPU
SPAN = 128  # on a GPU


def selective_scan(a: ScanArgs, backend: Backend | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output, like `a.u`, and the last state, in at least float32."""
    tokens = batch, length, channels = tuple(a.u.shape)
    groups, size = a.B.shape[2:]
    per_step, per_channel = (batch, length, groups, size), (channels, size)
    check_shapes(a, delta=tokens, z=tokens, A=per_channel, B=per_step, C=per_step, B_scale=per_channel)
    check_shapes(a, C_scale=per_channel, D=(channels,), delta_bias=(channels,))
    check_shapes(a, state=(batch, channels, size), starts=(batch, length))
    if channels % groups or length == 0:
        raise ValueError(f"The scan needs a token or more, and groups ({groups}) that divide channels ({channels}).")
    y, state = op(a._replace(save=needs_grad(a)), backend)
    return y, state


def outputs(a: ScanArgs) -> Outputs:
    return a.u.new_empty(a.u.shape), a.u.new_empty((a.u.shape[0], *a.A.shape), dtype=state_dtype(a))


def state_dtype(a: ScanArgs) -> torch.dtype:
    return torch.complex64 if a.A.is_complex() else torch.float32


def kept(a: ScanArgs, backend: Backend) -> Outputs:
    """The state that enters each chunk or, on a GPU, each span but the first."""
    (batch, length, channels), size = a.u.shape, a.A.shape[1]
    if backend == "triton":
        shape = batch, (length - 1) // SPAN, channels, size
    else:
        shape = batch, (length + CHUNK - 1) // CHUNK if a.save else 0, size, channels
    return (a.u.new_empty(shape, dtype=state_dtype(a)),)


op = KernelOp("selective_scan", ScanArgs, results=2, outputs=outputs, reference=reference, portable=portable, kept=kept)
