"""Muon (Jordan et al., 2024) for matrices, and Adam for the other weights, as one optimiser."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from hf_longctx.ops.internals import cpu_has_bfloat16
from hf_longctx.training.hybrid.tied import SPEEDS

_MOMENTUM = 0.8  # a run is short, so the optimiser's memory is too
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


class Muon(torch.optim.Adam):
    """A step changes a matrix by the share `lr` of its size, equally in all directions that its gradient has.

    torch's own Muon takes nothing but matrices, and always multiplies in bfloat16, which most CPUs emulate.
    """

    def __init__(self, module: nn.Module, lr: float) -> None:
        """It trains the module's weights that are not frozen. The matrices are those of its linear layers."""
        linear = [part.weight for part in module.modules() if isinstance(part, nn.Linear)]
        self.matrices = [matrix for matrix in linear if matrix.requires_grad]
        by_speed: defaultdict[float, list[Tensor]] = defaultdict(list, {1.0: []})
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                by_speed[SPEEDS.get(name.rpartition(".")[2], 1.0)].append(parameter)
        groups = [{"params": parameters, "lr": speed * lr} for speed, parameters in by_speed.items()]
        super().__init__(groups, betas=(_MOMENTUM, 0.98))

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        lr = self.param_groups[0]["lr"]
        for matrix in self.matrices:
            if matrix.grad is None:
                continue
            state = self.state[matrix]
            state.setdefault("step", torch.zeros(()))  # Adam expects one when it loads a state
            momentum = state.setdefault("momentum", torch.zeros_like(matrix)).lerp_(matrix.grad, 1 - _MOMENTUM)
            size = matrix.norm() / min(matrix.shape) ** 0.5
            matrix.sub_(_orthogonal(matrix.grad.lerp_(momentum, _MOMENTUM)) * (lr * size))
            matrix.grad = None
        super().step()


def _orthogonal(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-20)
    x = x.bfloat16() if not x.is_cpu or cpu_has_bfloat16() else x
    for a, b, c in _NEWTON_SCHULZ:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrix.dtype)
