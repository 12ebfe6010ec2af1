"""RMSNorm and LayerNorm."""

import torch
from torch import Tensor, nn

from hf_longctx.ops.add_norm.op import add_norm
from hf_longctx.ops.add_norm.reference import NormArgs


class Norm(nn.Module):
    def __init__(self, width: int, eps: float, *, center: bool = False, groups: int = 1) -> None:
        super().__init__()
        self.eps, self.center, self.groups = eps, center, groups
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if center else None

    def forward(self, x: Tensor, residual: Tensor | None = None, gate: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """x is (batch, length, width). Returns the norm of `(x + residual) · silu(gate)`, and `x + residual`."""
        return add_norm(NormArgs(x, self.weight, self.bias, residual, gate, self.eps, self.groups, self.center))

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, center={self.center}, groups={self.groups}"
