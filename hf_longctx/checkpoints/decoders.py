"""Adapters for the RoPE decoders: Llama, Mistral, Qwen2 and Qwen3."""

from typing import Any

from hf_longctx.checkpoints.family import COMMON, Family, Fields, same
from hf_longctx.models.config import LongCtxConfig

ATTENTION_AND_MLP = {
    "norm_eps": "rms_norm_eps",
    **same("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "intermediate_size", "hidden_act"),
}
_FIELDS = COMMON | ATTENTION_AND_MLP | same("rope_parameters", "head_dim")
RENAMES = {
    ".mixer_norm.": ".input_layernorm.",
    ".attention.": ".self_attn.",
    ".mlp_norm.": ".post_attention_layernorm.",
}


def _read_rope(theirs: Any) -> Fields:
    """These families rotate the whole head, whatever their config says."""
    rope = {name: value for name, value in theirs.rope_parameters.items() if name != "partial_rotary_factor"}
    length = theirs.max_position_embeddings
    if rope["rope_type"] == "linear":  # Vicuna and LongChat state the length that they were tuned to apart
        length = max(length, getattr(theirs, "max_sequence_length", None) or 0)
    return {"rope_parameters": rope, "max_position_embeddings": length}


def _read_windows(theirs: Any) -> Fields:
    windowed = [i for i, kind in enumerate(theirs.layer_types) if kind == "sliding_attention"]
    if not windowed:
        return {}
    return {
        "sliding_window": theirs.sliding_window,
        "window_layers": None if len(windowed) == theirs.num_hidden_layers else windowed,
    }


def _write_qwen(ours: LongCtxConfig) -> Fields:
    windowed = [ours.attention_pattern(i).window is not None for i in range(ours.num_hidden_layers)]
    return {
        "use_sliding_window": any(windowed),
        "sliding_window": ours.sliding_window,
        "max_window_layers": [*windowed, True].index(True),
        "layer_types": ["sliding_attention" if has_window else "full_attention" for has_window in windowed],
    }


def _read_qwen2(theirs: Any) -> Fields:
    biases = {"attention_bias": True, "attention_output_bias": False}
    return _read_rope(theirs) | _read_windows(theirs) | biases | {"head_dim": getattr(theirs, "head_dim", None) or 0}


def _read_mistral(theirs: Any) -> Fields:
    """With `layer_types`, AutoModel loads the checkpoint as a Ministral, whose window is only in some layers."""
    fields = _read_rope(theirs)
    if getattr(theirs, "layer_types", None):
        fields |= {"sliding_window": None} | _read_windows(theirs)
    return fields


LLAMA = Family("llama", LongCtxConfig, _FIELDS | same("attention_bias", "mlp_bias"), RENAMES, read=_read_rope)
MISTRAL = Family("mistral", LongCtxConfig, _FIELDS | same("sliding_window"), RENAMES, read=_read_mistral)
QWEN2 = Family(
    "qwen2",
    LongCtxConfig,
    COMMON | ATTENTION_AND_MLP | same("rope_parameters"),
    RENAMES,
    read=_read_qwen2,
    write=lambda ours: _write_qwen(ours) | {"head_dim": ours.head_dim},
)
QWEN3 = Family(
    "qwen3",
    LongCtxConfig,
    _FIELDS | same("attention_bias"),
    RENAMES,
    read=lambda theirs: _read_rope(theirs) | _read_windows(theirs) | {"qk_norm": True},
    write=_write_qwen,
)
