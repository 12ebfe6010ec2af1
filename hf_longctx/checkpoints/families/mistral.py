"""Mistral: a Llama with a sliding window."""

from transformers import PreTrainedConfig

from hf_longctx.checkpoints.families import llama, qwen
from hf_longctx.checkpoints.families.family import Family, Fields, same
from hf_longctx.models.config import LongCtxConfig


def _read(theirs: PreTrainedConfig) -> Fields:
    # With `layer_types`, AutoModel loads the checkpoint as a Ministral, whose window is only in some layers.
    return llama.read_rope(theirs) | (qwen.read_windows(theirs) if getattr(theirs, "layer_types", None) else {})


_FIELDS = llama.FIELDS | same("rope_parameters", "head_dim", "sliding_window")
MISTRAL = Family("mistral", LongCtxConfig, _FIELDS, llama.RENAMES, _read)
# The form of a Llama or a Mistral with windows in some layers. It is only written: its checkpoints stay their class.
MINISTRAL = Family("ministral", LongCtxConfig, _FIELDS, llama.RENAMES, _read, qwen.write_layer_types)
