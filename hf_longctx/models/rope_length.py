"""Dynamic RoPE and LongRoPE choose their frequencies by length. This module says which length."""

import torch
from torch import Tensor

from hf_longctx.layers.rope import fixed_up_to
from hf_longctx.models.config import BackboneConfig
from hf_longctx.segments import Layout


def rope_lengths(
    config: BackboneConfig, layout: Layout, next_position: Tensor | None, prompt_lengths: Tensor | None
) -> Tensor | None:
    """(batch, length): for each token, the length of its own document. Equal values mean equal frequencies.

    `generate` passes `prompt_lengths`, (batch,). A prompt's chunks then share one length, and dynamic RoPE's
    length grows in steps, so that the cache is refilled once per step and not once per token.
    """
    limit, segments = fixed_up_to(config), layout.segments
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
    step = 1 if prompt_lengths is None else max(limit // 8, 16)
    return lengths + (limit - lengths) % step
