"""How new weights start. The functions of `transformers.initialization` leave alone those that were loaded."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import initialization as init


def projection(inputs: int, outputs: int, bias: bool, role: Literal["output", "step"]) -> nn.Linear:
    """A linear layer that ends a residual branch, or gives a scan its step sizes. Quantisers take no subclass."""
    linear = nn.Linear(inputs, outputs, bias=bias)
    linear.role = role  # type: ignore[assignment]
    return linear


class Matrices(nn.Module):
    """A module whose parameters start as the weights of linear layers do. Its `down_proj` ends a residual branch."""


def initialise(module: nn.Module, std: float, branches: int) -> None:
    """Initialise a module's own parameters, in a model whose residual stream has that many branches."""
    role = getattr(module, "role", None)
    if isinstance(module, nn.Embedding):
        init.normal_(module.weight, std=std)
    elif not isinstance(module, nn.Linear):
        for name, matrix in module.named_parameters(recurse=False) if isinstance(module, Matrices) else ():
            init.normal_(matrix, std=std / math.sqrt(branches) if name == "down_proj" else std)
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    elif not module.weight.is_floating_point():  # it is quantised
        return
    elif role == "step":
        init.uniform_(module.weight, -(module.in_features**-0.5), module.in_features**-0.5)
        init.copy_(module.bias, step_bias(module.bias))
    else:
        init.normal_(module.weight, std=std / math.sqrt(branches) if role == "output" else std)
        if module.bias is not None:
            init.zeros_(module.bias)


def step_bias(like: Tensor) -> Tensor:
    """The inverse softplus of steps that are log-uniform in [0.001, 0.1]."""
    return uniform(like, math.log(1e-3), math.log(1e-1)).exp().expm1().log()


def uniform(like: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(like.shape, dtype=torch.float32, device=like.device).uniform_(low, high)
