"""A forward pass as a list of steps, read off a model that has no weights."""

import re
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BartConfig, PreTrainedConfig

from hf_longctx.checkpoints import adapter, files
from hf_longctx.checkpoints.load import read_config
from hf_longctx.layers.attention import Attention
from hf_longctx.layers.conv import CausalConv
from hf_longctx.layers.mamba1 import Mamba1
from hf_longctx.layers.mamba2 import Mamba2

PRESET = "transformer"
_TERMS = {  # by a part of a module's name, in order
    r"lm_head": "output projection",
    r"encoder_attn\.|EncDecAttention": "cross-attention projections",
    r"[qkvo]_proj|self_attn\.|SelfAttention": "self-attention projections",
    r"mlp\.|fc\d|DenseReluDense": "MLP",
    r"mixer\.": "Mamba projections",
}
_OTHER = "embeddings and norms"
_HEAD_SIZES = {"T5Attention": ("n_heads", "key_value_proj_dim"), "BartAttention": ("num_heads", "head_dim")}


@dataclass(frozen=True)
class Step:
    name: str
    term: str  # the kind of cost that it counts towards
    shape: tuple[int, ...]  # of its output, for one row
    parameters: int = 0
    flops: int = 0  # two per multiply-add; attention in full
    needed_flops: int = 0  # without the scores that a causal mask or a window hides
    count: int = 1  # layers that have it. The numbers above are their sums.

    def __add__(self, other: "Step") -> "Step":
        names = ("parameters", "flops", "needed_flops", "count")
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in names})


def load_config(source: str) -> PreTrainedConfig:
    """One of ours, or an encoder-decoder's."""
    if source == PRESET:  # Vaswani et al.'s base model, in BART's layout
        sides = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
        return BartConfig(vocab_size=37000, d_model=512, name_or_path=PRESET, **sizes)
    if not adapter.base_of(source, {}) and files.read_config(source, {}).get("model_type") in ("t5", "bart"):
        return AutoConfig.from_pretrained(source)
    return read_config(source)[1]


def skeleton(config: PreTrainedConfig) -> nn.Module:
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(deepcopy(config))
    if config.name_or_path == PRESET:  # its positions are sinusoids, and its embeddings have no norm
        for side in (model.model.encoder, model.model.decoder):
            del side.embed_positions, side.layernorm_embedding
    return model


def forward_steps(model: nn.Module, length: int, source_length: int = 0) -> list[Step]:
    """Equal steps of different layers are joined."""
    joined: dict[tuple[str, tuple[int, ...]], Step] = {}
    counted: set[int] = set()  # a tied weight counts once
    for path, module in model.named_modules():
        own = [p for p in module.parameters(recurse=False) if id(p) not in counted]
        counted |= set(map(id, own))
        if step := _step(model.config, path, module, length, source_length):
            step = replace(step, parameters=sum(p.numel() for p in own))
            seen = joined.get((step.name, step.shape))
            joined[step.name, step.shape] = seen + step if seen else step
    return [step for step in joined.values() if step.parameters or step.term != _OTHER]


def _step(config: Any, path: str, module: Any, length: int, source_length: int) -> Step | None:
    """What a module computes itself, apart from the modules inside it."""
    reads_source = re.search(r"(^|\.)encoder\.|(encoder_attn|EncDecAttention)\.[kv]", path)
    tokens = source_length if reads_source else length
    name = re.sub(r"^model\.|(layers|block)\.\d+\.(layer\.)?", "", path)
    if re.search(r"\.mixer\b", path):
        name = name.replace("mixer", config.mixers[int(path.split(".")[2])])

    def per_token(name: str, term: str, width: int, multiply_adds: int) -> Step:
        return Step(name, term, (tokens, width), 0, 2 * tokens * multiply_adds, 2 * tokens * multiply_adds)

    if isinstance(module, nn.Linear):
        term = next(term for part, term in _TERMS.items() if re.search(part, path))
        return per_token(name, term, module.out_features, module.weight.numel())
    if isinstance(module, CausalConv):
        return per_token(name, "convolution", len(module.weight), module.weight.numel())
    if isinstance(module, Mamba1 | Mamba2):  # an update and a read of each element of the state
        state = config.mamba_channels * getattr(config, f"{name}_state_size")
        return per_token(f"{name}.scan", "scan", config.mamba_channels, 2 * state)
    if isinstance(module, Attention):
        pattern = config.attention_pattern(module.layer_idx)
        reach = pattern.window + pattern.sinks if pattern.window else length
        return _scores(name, "self", config.num_attention_heads, config.head_dim, length, length, reach)
    if sizes := _HEAD_SIZES.get(type(module).__name__):
        heads, width = (getattr(module, size) for size in sizes)
        if re.search("encoder_attn|EncDec", path):
            return _scores(name, "cross", heads, width, length, source_length, None)
        return _scores(name, "self", heads, width, tokens, tokens, None if reads_source else tokens)
    weight = next(module.parameters(recurse=False), None)
    return None if weight is None else per_token(name, _OTHER, weight.shape[-1], 0)


def _scores(name: str, kind: str, heads: int, width: int, queries: int, keys: int, reach: int | None) -> Step:
    """Scores and their product with the values. A causal query sees `reach` keys at most."""
    seen = queries * keys if reach is None else (r := min(reach, keys)) * (r + 1) // 2 + (queries - r) * r
    each = 4 * heads * width
    return Step(
        f"{name}.scores", f"{kind}-attention scores", (heads, queries, keys), 0, each * queries * keys, each * seen
    )
