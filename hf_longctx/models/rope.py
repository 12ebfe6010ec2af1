"""Reads RoPE from the config, on every pass.

A buffer would go stale when the context is extended, and be rounded by `.to(bfloat16)`.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from hf_longctx.layers.contract import Context
from hf_longctx.layers.rope import Frequencies, frequencies, rotation_by
from hf_longctx.models.config import BackboneConfig
from hf_longctx.segments import Layout


def frequencies_on(device: torch.device, config: BackboneConfig) -> Frequencies:
    """The frequencies that hold at the trained length."""
    inverse, scale = frequencies(config)
    return inverse.to(device), scale


def window_frequencies(config: BackboneConfig) -> Frequencies:
    """The frequencies of the layers that have a window, at their trained length."""
    if (own := config.window_rope) is not None:
        config = copy.copy(config)
        config.rope_parameters = dict(own)
    return frequencies(config)


class Held(NamedTuple):
    """Frequencies that lie on the device, which spares a step their copy."""

    full: Frequencies
    window: Frequencies

    @classmethod
    def on(cls, device: torch.device, config: BackboneConfig) -> "Held":
        inverse, scale = window_frequencies(config)
        return cls(frequencies_on(device, config), (inverse.to(device), scale))


def add_rotations(
    context: Context, config: BackboneConfig, positions: Tensor, lengths: Tensor | None, held: Held | None
) -> None:
    """Give the context the rotations that its layers need for tokens at `positions`."""
    full = held.full if held else frequencies(config, lengths)
    context.rotation = context.window_rotation = rotation_by(full, positions)
    if config.self_extend:  # a group of far tokens shares one position
        near, group = config.self_extend["neighbor_window"], config.self_extend["group_size"]
        groups = positions // group
        context.far_rotations = rotation_by(full, groups + near - near // group), rotation_by(full, groups)
    if config.sliding_window is None or not (config.window_rope or config.sink_tokens):
        return
    window = held.window if held else window_frequencies(config)
    if config.window_rope:
        context.window_rotation = rotation_by(window, positions)
    if config.sink_tokens:  # a sink is scored as if it were one window away
        first = positions.new_zeros(1, 1)
        context.sink_rotations = rotation_by(window, first + config.sliding_window), rotation_by(window, first)


def rope_lengths(
    config: BackboneConfig, layout: Layout, next_position: Tensor | None, prompt_lengths: Tensor | None
) -> Tensor | None:
    """The length by which dynamic RoPE or LongRoPE chooses each token's frequencies, as (batch, length).

    It is the length of the token's own document, limited so that equal values mean equal frequencies.
    `generate` passes `prompt_lengths`, (batch,). A prompt's chunks then share one length, and dynamic RoPE's
    length grows in steps, so that the cache is refilled once per step and not once per token.
    """
    limit, segments = config.rope_fixed_up_to, layout.segments
    if limit is None:
        return None
    ends, padding = layout.positions.long() + 1, segments.padding()
    ends = ends if padding is None else ends.masked_fill(padding, 0)
    document = torch.zeros_like(ends) if segments.starts is None else segments.starts.cumsum(1)
    longest = ends.new_zeros(segments.batch, segments.length + 1)  # per document; the open one is first
    for earlier in (next_position, prompt_lengths):
        if earlier is not None:
            longest[:, 0] = torch.maximum(longest[:, 0], earlier.to(ends))
    lengths = longest.scatter_reduce(1, document, ends, "amax").gather(1, document).clamp(min=limit)

    if config.rope["rope_type"] == "longrope":
        return lengths.clamp(max=limit + 1)
    step = 1 if prompt_lengths is None else dynamic_step(limit)
    return lengths + (limit - lengths) % step


def dynamic_step(trained_length: int) -> int:
    """By how much dynamic RoPE's length grows at a time in `generate`."""
    return max(trained_length // 8, 16)
