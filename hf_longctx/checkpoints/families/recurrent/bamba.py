"""Bamba: Mamba-2 layers, and attention with partial RoPE in the layers that the config lists."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families.family import Family, Fields, same
from hf_longctx.checkpoints.families.recurrent import jamba, mamba2
from hf_longctx.models.config import LongCtxHybridConfig

FIELDS = jamba.FIELDS | same("rope_parameters", "attention_bias")
FIELDS |= {"mamba2_state_size": "mamba_d_state", "mamba2_head_dim": "mamba_d_head", "mamba2_groups": "mamba_n_groups"}


def read_layers(theirs: PreTrainedConfig) -> Fields:
    return jamba.read_layers(theirs, "mamba2") | mamba2.read_step_limits(theirs.time_step_limit)


def write_sizes(ours: LongCtxHybridConfig) -> Fields:
    heads = {"mamba_n_heads": ours.mamba_channels // ours.mamba2_head_dim}
    return heads | mamba2.write_step_limits(ours) | jamba.write_head_dim(ours)


def _write(ours: LongCtxHybridConfig) -> Fields:
    attention = [i for i, kind in enumerate(ours.mixers) if kind == "attention"]
    # Servers read the rotated width from attn_rotary_emb, which transformers ignores.
    fields: Fields = {"attn_layer_indices": attention, "attn_rotary_emb": ours.rotary_dim}
    if ours.source_family == "bamba":  # theirs is a half by default. Any other such model is better off as a Granite.
        fields["rope_parameters"] = {"partial_rotary_factor": 1.0} | ours.rope
    return write_sizes(ours) | fields


_FIELDS = FIELDS | same("mlp_bias")
BAMBA = Family("bamba", LongCtxHybridConfig, _FIELDS, jamba.RENAMES, read_layers, _write, mamba2.restate_step_limits)
