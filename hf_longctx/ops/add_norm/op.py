"""A norm fused with the residual add or the gate before it."""

import torch
from torch import Tensor

from hf_longctx.ops.add_norm.reference import NormArgs, dtypes, reference
from hf_longctx.ops.backend import Backend, is_cpu_step, step_kernels
from hf_longctx.ops.kernel_op import KernelOp, Outputs
from hf_longctx.ops.tensors import check_shapes


def add_norm(a: NormArgs, backend: Backend | None = None) -> tuple[Tensor, Tensor]:
    """Returns the normalised output, and the sum of `a.x` and `a.residual`."""
    if backend is None and is_cpu_step(a.x, a.weight) and _suits_a_step(a):
        total = a.x if a.residual is None else a.x + a.residual
        return step_kernels().norm_step(total, a.gate, a.weight, a.groups, a.eps), total
    tokens = _, _, width = tuple(a.x.shape)
    check_shapes(a, weight=(width,), bias=(width,), residual=tokens, gate=tokens)
    if width % a.groups:
        raise ValueError(f"groups ({a.groups}) must divide the width ({width}).")
    y, total = op(a, backend)
    return y, a.x if a.residual is None else total


def _suits_a_step(a: NormArgs) -> bool:
    """The decoding kernel has only RMSNorm. It is given the sum, which half precision would have rounded."""
    return a.bias is None and not a.center and (a.residual is None or dtypes(a)[1] == torch.float32)


def outputs(a: NormArgs) -> Outputs:
    """Allocate the results. Without a residual the sum is x itself, so the kernels leave it empty."""
    y_dtype, total_dtype = dtypes(a)
    total_shape = (0, 0, 0) if a.residual is None else a.x.shape
    return a.x.new_empty(a.x.shape, dtype=y_dtype), a.x.new_empty(total_shape, dtype=total_dtype)


op = KernelOp("add_norm", NormArgs, results=2, outputs=outputs, reference=reference, portable=reference)
