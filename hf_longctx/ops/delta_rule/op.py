"""Gated DeltaNet's recurrence. Each token replaces a part of what the state holds for its key."""

import torch
from torch import Tensor

from hf_longctx.ops import backend as backends
from hf_longctx.ops.backend import Backend
from hf_longctx.ops.delta_rule.portable import portable
from hf_longctx.ops.delta_rule.reference import DeltaArgs, reference
from hf_longctx.ops.kernel_op import KernelOp, Outputs
from hf_longctx.ops.tensors import check_shapes

_WIDEST_KEYS = 256  # that flash-linear-attention takes


def delta_rule(a: DeltaArgs, backend: Backend | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output, like `a.v`, and the last state, in at least float32."""
    batch, length, heads, width = a.v.shape
    groups, size = a.q.shape[2:]
    per_step, per_head = (batch, length, groups, size), (batch, length, heads)
    check_shapes(a, q=per_step, k=per_step, g=per_head, beta=per_head)
    check_shapes(a, state=(batch, heads, size, width), starts=(batch, length))
    if heads % groups or length == 0:
        raise ValueError(f"The delta rule needs a token or more, and groups ({groups}) that divide heads ({heads}).")
    if (backend or backends.choose(a.v.device, a.v.dtype, op.name).backend) == "fla":
        if length == 1 or size > _WIDEST_KEYS or torch.compiler.is_compiling():  # it would break a graph
            return portable(a)
        from hf_longctx.ops.delta_rule import fla

        return fla.run(a)
    y, state = op(a, backend)
    return y, state


def outputs(a: DeltaArgs) -> Outputs:
    batch, _, heads, width = a.v.shape
    return a.v.new_empty(a.v.shape), a.v.new_empty((batch, heads, a.q.shape[3], width), dtype=torch.float32)


op = KernelOp("delta_rule", DeltaArgs, results=2, outputs=outputs, reference=reference, portable=portable)
