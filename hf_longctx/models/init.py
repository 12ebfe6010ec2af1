"""How new weights start. `transformers.initialization` leaves alone those that were loaded."""

import math

import torch
from torch import Tensor, nn
from transformers import initialization as init

from hf_longctx.layers.conv import CausalConv
from hf_longctx.layers.mamba1 import Mamba1
from hf_longctx.layers.mamba2 import Mamba2
from hf_longctx.layers.norm import Norm
from hf_longctx.models.config import BackboneConfig


def initialise(module: nn.Module, config: BackboneConfig) -> None:
    if isinstance(module, nn.Linear):
        _linear(module, config)
    elif isinstance(module, nn.Embedding):
        init.normal_(module.weight, std=config.initializer_range)
    elif isinstance(module, Norm):
        init.ones_(module.weight)
        if module.bias is not None:
            init.zeros_(module.bias)
    elif isinstance(module, CausalConv):
        bound = module.weight.shape[-1] ** -0.5
        for parameter in module.parameters():
            init.uniform_(parameter, -bound, bound)
    elif isinstance(module, Mamba1):
        rates = torch.arange(1, module.A_log.shape[1] + 1, dtype=torch.float32, device=module.A_log.device)
        init.copy_(module.A_log, rates.log().expand(module.A_log.shape))
        init.ones_(module.D)
    elif isinstance(module, Mamba2):
        init.copy_(module.A_log, _uniform(module.A_log, 1, 16).log())
        init.copy_(module.dt_bias, _step_bias(module.dt_bias))
        init.ones_(module.D)


def _linear(linear: nn.Linear, config: BackboneConfig) -> None:
    if not linear.weight.is_floating_point():  # quantised
        return
    role = getattr(linear, "role", None)
    if role == "step":
        init.uniform_(linear.weight, -(linear.in_features**-0.5), linear.in_features**-0.5)
        init.copy_(linear.bias, _step_bias(linear.bias))
        return
    branches = sum(1 + config.has_mlp(i) for i in range(config.num_hidden_layers)) if role == "output" else 1
    init.normal_(linear.weight, std=config.initializer_range / math.sqrt(branches))
    if linear.bias is not None:
        init.zeros_(linear.bias)


def _step_bias(like: Tensor) -> Tensor:
    """The inverse softplus of steps that are log-uniform in [0.001, 0.1]."""
    return _uniform(like, math.log(1e-3), math.log(1e-1)).exp().expm1().log()


def _uniform(like: Tensor, low: float, high: float) -> Tensor:
    return torch.empty(like.shape, dtype=torch.float32, device=like.device).uniform_(low, high)
