"""Rotary positions (RoPE), in float32."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")

Frequencies = tuple[Tensor, float]  # the angle per position of each pair, and the factor on cos and sin


class Rotation(NamedTuple):
    cos: Tensor  # (batch, length, 1, 2 · pairs): each pair's, for its first feature and then for its second
    sin: Tensor  # the same, but negated for the first

    def apply(self, x: Tensor) -> Tensor:
        """x is (batch, length, heads, d). Feature i pairs with feature i + pairs; any others stay as they are."""
        width = self.cos.shape[-1]
        if width < x.shape[-1]:
            return torch.cat([self.apply(x[..., :width]), x[..., width:]], -1)
        return x.roll(width // 2, -1).mul_(self.sin.to(x)).add_(x * self.cos.to(x))


def rotation_by(given: Frequencies, positions: Tensor) -> Rotation:
    """The rotation of tokens at `positions`, which is (batch, length)."""
    inverse, scale = given
    angles = (positions[..., None].float() * inverse.to(positions.device))[:, :, None]
    cos, sin = angles.cos() * scale, angles.sin() * scale
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def frequencies(config: PreTrainedConfig, lengths: Tensor | None = None) -> Frequencies:
    """The angle per position of each pair, (*lengths.shape, pairs), and the factor on cos and sin.

    The scaled ones come from transformers' own functions, which take a config: at long positions, one differing bit
    would show in the logits. They are computed on the host, so every device gets the same bits.
    """
    kind = config.rope["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32) / config.rotary_dim
        return 1.0 / config.rope["rope_theta"] ** exponents, 1.0
    compute, limit = ROPE_INIT_FUNCTIONS[kind], config.rope_fixed_up_to
    if lengths is None or limit is None:
        return compute(config)
    if kind == "dynamic":
        return compute(config, seq_len=lengths[..., None].cpu())
    (short, scale), (long, _) = compute(config), compute(config, seq_len=limit + 1)
    return torch.where(lengths[..., None] > limit, long.to(lengths.device), short.to(lengths.device)), scale
