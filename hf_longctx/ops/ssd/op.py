"""Mamba-2's scan. A is a scalar per head, so the scan of a chunk becomes matrix products."""

import torch
from torch import Tensor

from hf_longctx.ops.backend import Backend
from hf_longctx.ops.kernel_op import KernelOp, Outputs
from hf_longctx.ops.ssd.portable import portable
from hf_longctx.ops.ssd.reference import SSDArgs, reference
from hf_longctx.ops.tensors import check_shapes

SPAN = 512  # on a GPU, forward keeps the state once in so many tokens


def ssd(a: SSDArgs, backend: Backend | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output, like `a.x`, and the last state, in at least float32."""
    batch, length, heads, width = a.x.shape
    groups, size = a.B.shape[2:]
    per_step = (batch, length, groups, size)
    check_shapes(a, dt=(batch, length, heads), A=(heads,), B=per_step, C=per_step, D=(heads,))
    check_shapes(a, state=(batch, heads, width, size), starts=(batch, length))
    if heads % groups or length == 0:
        raise ValueError(f"SSD needs a token or more, and groups ({groups}) that divide heads ({heads}).")
    y, state = op(a, backend)
    return y, state


def outputs(a: SSDArgs) -> Outputs:
    batch, _, heads, width = a.x.shape
    return a.x.new_empty(a.x.shape), a.x.new_empty((batch, heads, width, a.B.shape[3]), dtype=torch.float32)


def kept(a: SSDArgs, backend: Backend) -> Outputs:
    """On a GPU, the state that enters each span but the first."""
    batch, length, heads, width = a.x.shape
    shape = batch, (length - 1) // SPAN, heads, width, a.B.shape[3]
    return (a.x.new_empty(shape, dtype=torch.float32),) if backend == "triton" else ()


op = KernelOp("ssd", SSDArgs, results=2, outputs=outputs, reference=reference, portable=portable, kept=kept)
