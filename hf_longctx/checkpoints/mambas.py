"""Adapters for transformers' Mamba and Mamba-2."""

import math
from collections.abc import Sequence
from typing import Any

from hf_longctx.checkpoints.family import COMMON, Family, Fields, require
from hf_longctx.models.config import LongCtxHybridConfig

_FIELDS = COMMON | {
    "norm_eps": "layer_norm_epsilon",
    "residual_in_fp32": "residual_in_fp32",
    "mamba_expand": "expand",
    "mamba_conv_kernel": "conv_kernel",
    "mamba_bias": "use_bias",
    "mamba_conv_bias": "use_conv_bias",
}
RENAMES = {
    "model.embed_tokens.": "backbone.embeddings.",
    "model.norm.": "backbone.norm_f.",
    "model.layers.": "backbone.layers.",
    ".mixer_norm.": ".norm.",
    ".mamba1.": ".mixer.",
    ".mamba2.": ".mixer.",
}


def require_silu(theirs: Any) -> None:
    require(theirs.hidden_act in ("silu", "swish"), f"hidden_act={theirs.hidden_act!r} in its Mamba layers")


def read_step_limits(limits: Sequence[float] | None) -> Fields:
    low, high = limits or (0.0, math.inf)
    return {"mamba2_dt_min": low, "mamba2_dt_max": None if math.isinf(high) else high}  # JSON has no infinity


def write_step_limits(ours: LongCtxHybridConfig) -> Fields:
    return {"time_step_limit": (float(ours.mamba2_dt_min), float(ours.mamba2_dt_max or math.inf))}


def _read_mamba(theirs: Any) -> Fields:
    require_silu(theirs)
    return {"mixers": ["mamba1"]}


def _read_mamba2(theirs: Any) -> Fields:
    require_silu(theirs)
    return {"mixers": ["mamba2"]} | read_step_limits(theirs.time_step_limit)


MAMBA = Family(
    "mamba",
    LongCtxHybridConfig,
    _FIELDS | {"mamba1_state_size": "state_size", "mamba1_dt_rank": "time_step_rank"},
    RENAMES,
    read=_read_mamba,
)
MAMBA2 = Family(
    "mamba2",
    LongCtxHybridConfig,
    _FIELDS | {"mamba2_state_size": "state_size", "mamba2_head_dim": "head_dim", "mamba2_groups": "n_groups"},
    RENAMES,
    read=_read_mamba2,
    write=lambda ours: write_step_limits(ours) | {"num_heads": ours.mamba_channels // ours.mamba2_head_dim},
)
