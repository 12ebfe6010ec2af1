"""Adapters for the dense forms of Jamba, Bamba and Granite 4 hybrid."""

from typing import Any

from hf_longctx.checkpoints import decoders
from hf_longctx.checkpoints.family import COMMON, Family, Fields, require, same
from hf_longctx.checkpoints.mambas import read_step_limits, require_silu, write_step_limits
from hf_longctx.models.config import LongCtxHybridConfig

_FIELDS = {
    **COMMON,
    **decoders.ATTENTION_AND_MLP,
    **same("mamba_expand", "mamba_conv_bias"),
    "mamba_conv_kernel": "mamba_d_conv",
    "mamba_bias": "mamba_proj_bias",
}
_MAMBA2_FIELDS = {
    **_FIELDS,
    **same("rope_parameters", "attention_bias"),
    "mamba2_state_size": "mamba_d_state",
    "mamba2_head_dim": "mamba_d_head",
    "mamba2_groups": "mamba_n_groups",
}
_RENAMES = decoders.RENAMES | {".mamba1.": ".mamba.", ".mamba2.": ".mamba."}
_JAMBA_RENAMES = _RENAMES | {
    ".mlp_norm.": ".pre_ff_layernorm.",
    ".mlp.": ".feed_forward.",
    "model.norm.": "model.final_layernorm.",
}


def _read(theirs: Any, mamba: str) -> Fields:
    require_silu(theirs)
    mixers = ["attention" if kind == "full_attention" else mamba for kind in theirs.layer_types]
    fields = {"mixers": mixers, "head_dim": getattr(theirs, "head_dim", None) or 0}
    return fields | (read_step_limits(theirs.time_step_limit) if mamba == "mamba2" else {})


def _write_mamba2(ours: LongCtxHybridConfig) -> Fields:
    return write_step_limits(ours) | {"mamba_n_heads": ours.mamba_channels // ours.mamba2_head_dim} | _head_dim(ours)


def _head_dim(ours: LongCtxHybridConfig) -> Fields:
    return {} if ours.head_dim == ours.hidden_size // ours.num_attention_heads else {"head_dim": ours.head_dim}


def _attention_layers(ours: LongCtxHybridConfig) -> list[int]:
    return [i for i, kind in enumerate(ours.mixers) if kind == "attention"]


def _read_jamba(theirs: Any) -> Fields:
    require(max(theirs.layers_num_experts) == 1, f"experts (num_experts={theirs.num_experts})")
    return _read(theirs, "mamba1") | {"use_rope": False, "mamba1_inner_norms": True}


def _write_jamba(ours: LongCtxHybridConfig) -> Fields:
    first, second, *_ = *_attention_layers(ours), ours.num_hidden_layers, ours.num_hidden_layers
    period = second - first if second < ours.num_hidden_layers else ours.num_hidden_layers + 1
    layers = {"attn_layer_offset": first, "attn_layer_period": max(period, first + 1)}
    return layers | {"num_experts": 1, "num_experts_per_tok": 1} | _head_dim(ours)


def _read_granite(theirs: Any) -> Fields:
    require(not theirs.num_local_experts, f"experts (num_local_experts={theirs.num_local_experts})")
    return _read(theirs, "mamba2") | {
        "intermediate_size": theirs.shared_intermediate_size,
        "use_rope": theirs.position_embedding_type == "rope",
        "final_multiplier": 1 / theirs.logits_scaling,
    }


def _write_granite(ours: LongCtxHybridConfig) -> Fields:
    return _write_mamba2(ours) | {
        "layer_types": ["full_attention" if kind == "attention" else "linear_attention" for kind in ours.mixers],
        "shared_intermediate_size": ours.intermediate_size,
        "position_embedding_type": "rope" if ours.use_rope else "nope",
        "attention_multiplier": ours.attention_pattern(0).scale,
        "logits_scaling": 1 / ours.final_multiplier,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
    }


JAMBA = Family(
    "jamba",
    LongCtxHybridConfig,
    _FIELDS | {"mamba1_state_size": "mamba_d_state", "mamba1_dt_rank": "mamba_dt_rank"},
    _JAMBA_RENAMES | {".norms.0.": ".dt_layernorm.", ".norms.1.": ".b_layernorm.", ".norms.2.": ".c_layernorm."},
    read=_read_jamba,
    write=_write_jamba,
)
BAMBA = Family(
    "bamba",
    LongCtxHybridConfig,
    _MAMBA2_FIELDS | same("mlp_bias"),
    _JAMBA_RENAMES,
    read=lambda theirs: _read(theirs, "mamba2"),
    write=lambda ours: _write_mamba2(ours) | {"attn_layer_indices": _attention_layers(ours)},
)
GRANITE = Family(
    "granitemoehybrid",
    LongCtxHybridConfig,
    _MAMBA2_FIELDS | same("embedding_multiplier", "residual_multiplier") | {"attention_scale": "attention_multiplier"},
    _RENAMES
    | {
        ".mlp.gate_proj.": ".shared_mlp.input_linear.",
        ".mlp.up_proj.": ".shared_mlp.input_linear.",
        ".mlp.down_proj.": ".shared_mlp.output_linear.",
    },
    read=_read_granite,
    write=_write_granite,
)
