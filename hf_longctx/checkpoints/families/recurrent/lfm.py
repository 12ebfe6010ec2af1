"""LFM2: gated short convolutions, and attention with norms on q and k."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import llama
from hf_longctx.checkpoints.families.family import COMMON, Family, Fields, same
from hf_longctx.checkpoints.families.recurrent import jamba
from hf_longctx.models.config import LongCtxHybridConfig

_FIELDS = COMMON | same("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "intermediate_size")
_FIELDS |= same("norm_eps", "rope_parameters") | {"short_conv_kernel": "conv_L_cache", "short_conv_bias": "conv_bias"}
_RENAMES = {"model.norm.": "model.embedding_norm.", ".mixer_norm.": ".operator_norm.", ".mlp_norm.": ".ffn_norm."}
_RENAMES |= {".attention.": ".self_attn.", ".short_conv.": ".conv.", ".conv1d.": ".conv.", ".mlp.": ".feed_forward."}
_RENAMES |= {".o_proj.": ".out_proj.", ".q_norm.": ".q_layernorm.", ".k_norm.": ".k_layernorm."}
_RENAMES |= {".gate_proj.": ".w1.", ".down_proj.": ".w2.", ".up_proj.": ".w3."}


def _mlp_size(theirs: PreTrainedConfig) -> int:
    """Their config may state the width of an MLP without a gate, from which that of the gated one follows."""
    if not theirs.block_auto_adjust_ff_dim:
        return theirs.intermediate_size
    size = 2 * theirs.intermediate_size // 3
    if theirs.block_ffn_dim_multiplier is None:
        return size
    size = int(theirs.block_ffn_dim_multiplier * size)
    return size + -size % theirs.block_multiple_of


def _read(theirs: PreTrainedConfig) -> Fields:
    return llama.read_rope(theirs) | {
        "mixers": ["short_conv" if kind == "conv" else "attention" for kind in theirs.layer_types],
        "intermediate_size": _mlp_size(theirs),
        "head_dim": getattr(theirs, "head_dim", 0) or 0,
        "qk_norm": True,
    }


def _write(ours: LongCtxHybridConfig) -> Fields:
    layers = ["full_attention" if kind == "attention" else "conv" for kind in ours.mixers]
    fields = {"layer_types": layers, "full_attn_idxs": ours.attention_layers, "block_auto_adjust_ff_dim": False}
    return fields | jamba.write_head_dim(ours)


def _restate(config: Fields) -> None:
    config |= {"block_ff_dim": config["intermediate_size"], "tie_embedding": config["tie_word_embeddings"]}
    config["block_dim"] = config["hidden_size"]


LFM2 = Family("lfm2", LongCtxHybridConfig, _FIELDS, _RENAMES, _read, _write, _restate)
