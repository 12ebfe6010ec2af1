"""Computes how RoPE makes an attention score fall with distance, under each way of extending it."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor

from hf_longctx.layers.rope import frequencies
from hf_longctx.messages import InputError
from hf_longctx.models import features
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import extend_context

UNCHANGED = "unchanged"


def rope_decay(config: BackboneConfig, max_length: int, methods: Sequence[str]) -> dict[str, Tensor]:
    """Return the dot product of an all-ones query and key at each distance, for the config and under each method.

    It is NaN where a window hides the key. Beyond `lm_infinite`'s window, it is the score of a sink token.
    """
    features.require(config, "layers", "The decay plot")
    if not config.uses_rope:
        raise InputError("This model has no RoPE.")
    extended = {method: extend_context(deepcopy(config), max_length, method) for method in methods}
    return {name: _curve(variant, max_length) for name, variant in ({UNCHANGED: config} | extended).items()}


def _curve(config: BackboneConfig, length: int) -> Tensor:
    inverse, scale = frequencies(config, torch.tensor(length))
    distance = torch.arange(length, dtype=torch.float64)
    pattern = config.attention_pattern(config.attention_layers[-1])
    if pattern.window:
        distance[pattern.window :] = pattern.window if pattern.sinks else torch.nan
    if config.self_extend and pattern.neighbors:  # as a query beyond the trained length sees them
        near, group = pattern.neighbors, config.self_extend["group_size"]
        distance[near:] = distance[near:] // group + near - near // group
    return 2 * scale**2 * (distance[:, None] * inverse).cos().sum(1) + (config.head_dim - config.rotary_dim)
