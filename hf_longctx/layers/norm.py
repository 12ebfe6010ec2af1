"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from hf_longctx.ops.add_norm.op import add_norm
from hf_longctx.ops.add_norm.reference import NormArgs
from hf_longctx.ops.tensors import widen

NORM_TYPES = ("rms", "offset_rms", "layer")


def is_norm(module: nn.Module) -> bool:
    """Whether a module is a norm of any family. They share no class, only a way of naming them."""
    return "Norm" in type(module).__name__


class Norm(nn.Module):
    """With `offset`, it scales by 1 + weight. That sum is not stored, because half precision would round it."""

    def __init__(self, width: int, eps: float, *, center: bool = False, groups: int = 1, offset: bool = False) -> None:
        super().__init__()
        self.eps, self.center, self.groups, self.offset = eps, center, groups, offset
        self.weight = nn.Parameter(torch.zeros(width) if offset else torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if center else None

    def reset_parameters(self) -> None:
        init.constant_(self.weight, 0.0 if self.offset else 1.0)
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """x is (batch, length, width). Returns the norm of `(x + residual) · silu(gate)`, and `x + residual`."""
        if self.offset:
            y, total = add_norm(NormArgs(x, widen(self.weight) + 1, self.bias, residual, gate, self.eps, self.groups))
            return y.to(self.weight.dtype), total
        return add_norm(NormArgs(x, self.weight, self.bias, residual, gate, self.eps, self.groups, self.center))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, center={self.center}, groups={self.groups}, offset={self.offset}"
