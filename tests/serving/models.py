"""Small random models that keep their families' published structure, since servers assume it."""

import functools
import io
import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

import hf_longctx as lc
from hf_longctx.data.corpus import texts_of
from hf_longctx.data.reading.sources import REFERENCE_CORPUS, as_source
from hf_longctx.evaluation.served.probes import build_probes
from hf_longctx.evaluation.served.reference import Reference
from tests.helpers import SMOL, jitter
from tests.serving.programs import CONVERTER

TRAINED, EXTENDED = 64, 256
_SIZES = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": TRAINED}
_SIZES |= {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"vocab_size": 151936, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"norm_topk_prob": True},
    "qwen3_5_text": _DELTA
    | {"linear_value_head_dim": 32, "head_dim": 64, "num_hidden_layers": 4}
    | {"vocab_size": 248320, "tie_word_embeddings": True},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 24, "num_hidden_layers": 6},
    "phi3": {"original_max_position_embeddings": TRAINED},
    "olmo3": {"sliding_window": 24, "num_hidden_layers": 4},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 8},
    "falcon_h1": _MAMBA
    | {"mamba_d_ssm": 128, "key_multiplier": 0.7, "lm_head_multiplier": 0.8, "attention_in_multiplier": 1.2}
    | {"tie_word_embeddings": True},
}
_QWEN = {"qwen2": ("qwen2", Qwen2Tokenizer), "qwen3_5_text": ("qwen35", Qwen3_5Tokenizer)}
HYBRID = "mamba2_hybrid"  # of our own design, and so of no family until it is exported


def save_small(family, folder, **fields):
    """Save the model with a real tokenizer, since llama.cpp's converter takes only those that it knows."""
    torch.manual_seed(0)
    if family == HYBRID:
        layers = {"mixers": ["mamba2", "attention"], "mamba2_head_dim": 16, "mamba2_state_size": 16}
        config = lc.LongCtxHybridConfig(**_SIZES | layers | fields)
    else:
        config = AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | fields)
    jitter(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    (_qwen_tokenizer(*_QWEN[family]) if family in _QWEN else _tokenizer()).save_pretrained(folder)
    if family == "phi3":  # as Phi-4 states it
        settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "GPT2Tokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def reference_of(folder, length=None, chat=False):
    model, words = lc.from_checkpoint(folder, dtype="float32"), AutoTokenizer.from_pretrained(folder)
    return Reference(model, words, build_probes(words, _texts(), length or model.config.context_length, chat))


@functools.cache
def _tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def _qwen_tokenizer(name, kind):
    """transformers splits text in Qwen's way for these families, which needs Qwen's vocabulary. llama.cpp has it."""
    content = (CONVERTER / "models" / f"ggml-vocab-{name}.gguf").read_bytes()
    tokens, merges = (_strings(content, key) for key in (b"tokenizer.ggml.tokens", b"tokenizer.ggml.merges"))
    return kind({token: index for index, token in enumerate(tokens)}, [tuple(pair.split(" ")) for pair in merges])


def _strings(content, key):
    """Read an array of strings from a GGUF file, for which the gguf package takes twenty seconds."""
    stream = io.BytesIO(content)
    stream.seek(content.index(key) + len(key) + 8)  # past the two fields that give its type
    count = int.from_bytes(stream.read(8), "little")
    return [stream.read(int.from_bytes(stream.read(8), "little")).decode() for _ in range(count)]


@functools.cache
def _texts():
    return texts_of(as_source(REFERENCE_CORPUS).open())
