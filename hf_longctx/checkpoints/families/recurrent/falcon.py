"""Falcon-H1, with attention and Mamba-2 side by side in each layer, and Falcon-Mamba, with norms inside Mamba-1."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import llama
from hf_longctx.checkpoints.families.family import Family, Fields, require, same
from hf_longctx.checkpoints.families.recurrent import bamba, jamba, mamba, mamba2
from hf_longctx.models.config import LongCtxHybridConfig

_FIELDS = {ours: theirs for ours, theirs in bamba.FIELDS.items() if ours != "mamba_expand"}
_FIELDS |= same("mlp_bias", "mlp_multipliers", "embedding_multiplier")
_FIELDS |= same("attention_in_multiplier", "attention_out_multiplier") | {
    "final_multiplier": "lm_head_multiplier",
    "mamba_in_multiplier": "ssm_in_multiplier",
    "mamba_out_multiplier": "ssm_out_multiplier",
    "mamba2_multipliers": "ssm_multipliers",
}
_RENAMES = {".parallel.": "."} | jamba.RENAMES


def _read(theirs: PreTrainedConfig) -> Fields:
    mamba.require_silu(theirs.hidden_act)
    require(theirs.projectors_bias == theirs.mamba_proj_bias, "a bias on only one of the Mamba layers' projections")
    head_dim = getattr(theirs, "head_dim", None) or theirs.hidden_size // theirs.num_attention_heads
    norm = "before_gate" if theirs.mamba_norm_before_gate else "after_gate"
    return {
        "mixers": ["parallel"],
        "head_dim": head_dim,
        "attention_scale": theirs.key_multiplier * head_dim**-0.5,
        "mamba2_norm": norm if theirs.mamba_rms_norm else "none",
        "mlp_multipliers": _unless_ones(theirs.mlp_multipliers),
        "mamba2_multipliers": _unless_ones(theirs.ssm_multipliers),
        **llama.read_rope(theirs),
        **mamba.read_channels(theirs.mamba_n_heads * theirs.mamba_d_head, theirs),
        **mamba2.read_step_limits(theirs.time_step_limit),
    }


def _unless_ones(multipliers: list[float]) -> list[float] | None:
    return None if set(multipliers) == {1} else multipliers


def _write(ours: LongCtxHybridConfig) -> Fields:
    return bamba.write_sizes(ours) | {
        **{theirs: _as_floats(getattr(ours, name)) for name, theirs in _FIELDS.items() if "multiplier" in name},
        "head_dim": ours.head_dim,  # llama.cpp's converter has no default for it
        "key_multiplier": ours.attention_pattern(0).scale / ours.head_dim**-0.5,
        "mamba_d_ssm": ours.mamba_channels,
        "mamba_rms_norm": ours.mamba2_norm != "none",
        "mamba_norm_before_gate": ours.mamba2_norm == "before_gate",
        "projectors_bias": ours.mamba_bias,
    }


def _as_floats(value: float | list[float] | None) -> float | list[float] | None:
    """Their config refuses a whole number."""
    return [float(x) for x in value] if isinstance(value, list) else None if value is None else float(value)


FALCON_H1 = Family(
    "falcon_h1",
    LongCtxHybridConfig,
    _FIELDS,
    _RENAMES,
    _read,
    _write,
    mamba2.restate_step_limits,
    without_lora=("out_proj",),
)
FALCON_MAMBA = replace(
    mamba.MAMBA,
    name="falcon_mamba",
    read=lambda theirs: mamba.MAMBA.read(theirs) | {"mamba1_weightless_norm_eps": theirs.mixer_rms_eps},
    write=lambda ours: {"mixer_rms_eps": ours.mamba1_weightless_norm_eps or 1e-6},
)
