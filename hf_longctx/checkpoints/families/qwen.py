"""Qwen2, a Llama with biases on q, k and v, and Qwen3, which has norms on q and k instead."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import llama
from hf_longctx.checkpoints.families.family import Family, Fields, same
from hf_longctx.models.config import LongCtxConfig


def read_windows(theirs: PreTrainedConfig) -> Fields:
    windowed = [i for i, kind in enumerate(theirs.layer_types) if kind == "sliding_attention"]
    return {
        "sliding_window": theirs.sliding_window if windowed else None,
        "window_layers": windowed if 0 < len(windowed) < theirs.num_hidden_layers else None,
    }


def _read_qwen2(theirs: PreTrainedConfig) -> Fields:
    fields = {"attention_bias": True, "attention_output_bias": False, "head_dim": getattr(theirs, "head_dim", 0) or 0}
    return llama.read_rope(theirs) | read_windows(theirs) | fields


def _read_qwen3(theirs: PreTrainedConfig) -> Fields:
    return llama.read_rope(theirs) | read_windows(theirs) | {"qk_norm": True, "head_dim": theirs.head_dim}


def write_layer_types(ours: LongCtxConfig) -> Fields:
    windows = map(ours.window_of, range(ours.num_hidden_layers))
    return {"layer_types": ["sliding_attention" if window else "full_attention" for window in windows]}


def _write(ours: LongCtxConfig) -> Fields:
    windowed = [ours.attention_pattern(i).window is not None for i in range(ours.num_hidden_layers)]
    return write_layer_types(ours) | {
        "head_dim": ours.head_dim,
        "use_sliding_window": any(windowed),
        "sliding_window": ours.sliding_window,
        "max_window_layers": windowed.index(True) if any(windowed) else len(windowed),
    }


_FIELDS = llama.FIELDS | same("rope_parameters")
QWEN2 = Family("qwen2", LongCtxConfig, _FIELDS, llama.RENAMES, _read_qwen2, _write)
QWEN3 = Family("qwen3", LongCtxConfig, _FIELDS | same("attention_bias"), llama.RENAMES, _read_qwen3, _write)
