"""transformers' Mamba-2."""

import math
from collections.abc import Sequence

from hf_longctx.checkpoints.families.family import Family, Fields
from hf_longctx.checkpoints.families.recurrent import mamba
from hf_longctx.models.config import LongCtxHybridConfig


def read_step_limits(limits: Sequence[float] | None) -> Fields:
    low, high = limits or (0.0, math.inf)
    return {"mamba2_dt_min": low, "mamba2_dt_max": None if math.isinf(high) else high}  # JSON has no infinity


def write_step_limits(ours: LongCtxHybridConfig) -> Fields:
    return {"time_step_limit": (float(ours.mamba2_dt_min), float(ours.mamba2_dt_max or math.inf))}


def restate_step_limits(config: Fields) -> None:
    """Write the limits as numbers, or leave them out if there are none. transformers 5 writes infinity as a mapping."""
    written = config.pop("time_step_limit", None) or []
    limits = [float(limit["__float__"]) if isinstance(limit, dict) else limit for limit in written]
    if limits and limits != [0.0, math.inf]:
        config["time_step_limit"] = limits


MAMBA2 = Family(
    "mamba2",
    LongCtxHybridConfig,
    mamba.FIELDS | {"mamba2_state_size": "state_size", "mamba2_head_dim": "head_dim", "mamba2_groups": "n_groups"},
    mamba.RENAMES,
    read=lambda theirs: mamba.read_mixers(theirs, "mamba2") | read_step_limits(theirs.time_step_limit),
    write=lambda ours: write_step_limits(ours) | {"num_heads": ours.mamba_channels // ours.mamba2_head_dim},
    restate=restate_step_limits,
    aliases=mamba.MAMBA.aliases,
    without_lora=("out_proj",),
)
