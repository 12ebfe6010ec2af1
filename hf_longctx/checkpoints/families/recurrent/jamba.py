"""Jamba: Mamba-1 layers with inner norms. Attention without RoPE comes at a fixed period, and so do experts."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import experts, llama
from hf_longctx.checkpoints.families.family import Family, Fields, same
from hf_longctx.checkpoints.families.recurrent import mamba
from hf_longctx.models.config import LongCtxHybridConfig

FIELDS = llama.FIELDS | same("mamba_expand", "mamba_conv_bias")
FIELDS |= {"mamba_conv_kernel": "mamba_d_conv", "mamba_bias": "mamba_proj_bias"}
RENAMES = llama.RENAMES | {".mamba1.": ".mamba.", ".mamba2.": ".mamba.", ".mlp.": ".feed_forward."}
RENAMES |= {".mlp_norm.": ".pre_ff_layernorm.", "model.norm.": "model.final_layernorm."}


def read_layers(theirs: PreTrainedConfig, kind: str) -> Fields:
    return mamba.read_mixers(theirs, kind) | {"head_dim": getattr(theirs, "head_dim", 0) or 0}


def write_head_dim(ours: LongCtxHybridConfig) -> Fields:
    return {} if ours.head_dim == ours.hidden_size // ours.num_attention_heads else {"head_dim": ours.head_dim}


def _read(theirs: PreTrainedConfig) -> Fields:
    routed = [i for i, count in enumerate(theirs.layers_num_experts) if count > 1]
    fields = {"use_rope": False, "mamba1_inner_norms": True}
    if routed:
        fields |= experts.read_layers(theirs.num_experts, routed) | {"router_normalized": False}
        fields |= {"expert_size": theirs.intermediate_size, "num_experts_per_tok": theirs.num_experts_per_tok}
    return read_layers(theirs, "mamba1") | fields


def _write_period(name: str, layers: list[int], total: int) -> Fields:
    first = layers[0] if layers else total
    period = layers[1] - first if len(layers) > 1 else total + 1
    return {f"{name}_layer_offset": first, f"{name}_layer_period": max(period, first + 1)}


def _write(ours: LongCtxHybridConfig) -> Fields:
    fields = _write_period("attn", ours.attention_layers, ours.num_hidden_layers) | write_head_dim(ours)
    if not (routed := experts.routed_layers(ours)):
        return fields | {"num_experts": 1, "num_experts_per_tok": 1} | experts.NO_BALANCING
    fields |= {"num_experts": ours.num_experts, "num_experts_per_tok": ours.num_experts_per_tok}
    return fields | {"intermediate_size": ours.expert_size} | _write_period("expert", routed, ours.num_hidden_layers)


JAMBA = Family(
    "jamba",
    LongCtxHybridConfig,
    FIELDS | experts.BALANCING | {"mamba1_state_size": "mamba_d_state", "mamba1_dt_rank": "mamba_dt_rank"},
    RENAMES | {".norms.0.": ".dt_layernorm.", ".norms.1.": ".b_layernorm.", ".norms.2.": ".c_layernorm."},
    _read,
    _write,
    without_lora=("dt_proj",),
    tidy=experts.stack,
)
