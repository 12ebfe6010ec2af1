"""Rotary positions. They are computed from the config on every pass, in float32: a buffer would go stale when
the context is extended, and be rounded by `.to(bfloat16)`."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

if TYPE_CHECKING:
    from hf_longctx.models.config import BackboneConfig

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")

Frequencies = tuple[Tensor, float]  # the angle per position of each pair, and the factor on cos and sin


class Rotation(NamedTuple):
    cos: Tensor  # (batch, length, 1, pairs)
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """x is (batch, length, heads, d). Feature i pairs with feature i + pairs; any others stay as they are."""
        cos, sin, pairs = self.cos.to(x), self.sin.to(x), self.cos.shape[-1]
        first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def rotation(config: "BackboneConfig", positions: Tensor, lengths: Tensor | None = None) -> Rotation:
    """`positions` is (batch, length). `lengths`, like it, is the length that each token's frequencies are for."""
    return rotation_by(frequencies(config, lengths), positions)


def rotation_by(given: Frequencies, positions: Tensor) -> Rotation:
    inverse, scale = given
    angles = (positions[..., None].float() * inverse.to(positions.device))[:, :, None]
    return Rotation(angles.cos() * scale, angles.sin() * scale)


def sink_rotations(given: Frequencies, window: int, device: torch.device) -> tuple[Rotation, Rotation]:
    """Those of the queries and of the keys, under which a sink is scored as if it were one window away."""
    away = torch.full((1, 1), window, device=device)
    return rotation_by(given, away), rotation_by(given, torch.zeros_like(away))


def grouped_rotations(given: Frequencies, positions: Tensor, neighbors: int, group: int) -> tuple[Rotation, Rotation]:
    """Those of the queries and of the keys under Self-Extend, where `group` far tokens share one position."""
    shared = positions // group
    return rotation_by(given, shared + neighbors - neighbors // group), rotation_by(given, shared)


def frequencies_on(device: torch.device, config: "BackboneConfig") -> Frequencies:
    """Those that hold at the trained length. They are computed on the host, so every device has the same bits."""
    inverse, scale = frequencies(config)
    return inverse.to(device), scale


def frequencies(config: "BackboneConfig", lengths: Tensor | None = None) -> Frequencies:
    """The angle per position of each pair, (*lengths.shape, pairs), and the factor on cos and sin.

    The scaled ones are transformers' own: at long positions, one differing bit would show in the logits.
    """
    kind = config.rope["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32) / config.rotary_dim
        return 1.0 / config.rope["rope_theta"] ** exponents, 1.0
    compute = ROPE_INIT_FUNCTIONS[kind]
    limit = fixed_up_to(config)
    if lengths is None or limit is None:
        return compute(config)
    if kind == "dynamic":
        return compute(config, seq_len=lengths[..., None].cpu())
    (short, scale), (long, _) = compute(config), compute(config, seq_len=limit + 1)
    return torch.where(lengths[..., None] > limit, long.to(lengths.device), short.to(lengths.device)), scale


def fixed_up_to(config: "BackboneConfig") -> int | None:
    """The length past which the frequencies change, if they depend on length at all."""
    if not config.uses_rope:
        return None
    if config.rope["rope_type"] == "dynamic":
        return config.max_position_embeddings
    return config.rope["original_max_position_embeddings"] if config.rope["rope_type"] == "longrope" else None
