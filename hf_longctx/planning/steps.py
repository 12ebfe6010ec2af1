"""A forward pass as a list of steps, read off a model that has no weights."""

import re
from copy import deepcopy
from dataclasses import replace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, BartConfig, PreTrainedConfig
from transformers.modeling_utils import PreTrainedModel

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.adapters import adapter
from hf_longctx.checkpoints.load import read_config
from hf_longctx.layers.contract import Part, Spec
from hf_longctx.layers.cost import Step
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.models.features import supports
from hf_longctx.planning.stock import stock_step

PRESET = "transformer"
HEAD, SCORES = "output projection", "self-attention scores"  # two of the terms
_TERMS = {  # of linear layers that have no spec, by a piece of their name. The first match counts.
    r"lm_head": HEAD,
    r"encoder_attn\.|EncDecAttention": "cross-attention projections",
    r"self_attn\.|SelfAttention": "self-attention projections",
    r"fc\d|DenseReluDense": "MLP",
}
_OTHER = "embeddings and norms"
_HEAD_SIZES = {"T5Attention": ("n_heads", "key_value_proj_dim"), "BartAttention": ("num_heads", "head_dim")}


def load_config(source: str) -> PreTrainedConfig:
    """Read a config as `from_checkpoint` does, or as an encoder-decoder's."""
    if source == PRESET:  # Vaswani et al.'s base model, in BART's layout
        sides = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()}
        return BartConfig(vocab_size=37000, d_model=512, name_or_path=PRESET, **sizes)
    if not adapter.base_of(source, {}) and files.read_config(source, {}).get("model_type") in ("t5", "bart"):
        return AutoConfig.from_pretrained(source)
    return read_config(source)[1]


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model without its weights."""
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(deepcopy(config))
    if config.name_or_path == PRESET:  # its positions are sinusoids, and its embeddings have no norm
        for side in (model.model.encoder, model.model.decoder):
            del side.embed_positions, side.layernorm_embedding
    return model


def forward_steps(model: PreTrainedModel, length: int, source_length: int = 0) -> list[Step]:
    """List what each module computes for one row. Equal steps of different layers are joined."""
    joined: dict[tuple[str, tuple[int, ...]], Step] = {}
    counted: set[int] = set()  # a tied weight counts once
    layers = model.config.layer_specs() if supports(model.config, "layers") else []
    for path, module in model.named_modules():
        own = [p for p in module.parameters(recurse=False) if id(p) not in counted]
        counted |= set(map(id, own))
        name, spec = re.sub(r"^model\.|(layers|block)\.\d+\.(layer\.)?", "", path), None
        if layers and (part := re.match(r"model\.layers\.(\d+)\.(mixer|mlp)\b\.?(\w*)", path)):
            name, layer = name.replace("mixer", model.config.mixers[int(part[1])]), layers[int(part[1])]
            whole = layer.mixer if part[2] == "mixer" else layer.feed_forward
            spec = whole.inner().get(part[3], whole) if whole else None
        stated = None if layers or model.config.is_encoder_decoder else stock_step(model, path, name, module, length)
        if step := stated or _step(name, module, spec, length, source_length):
            step = replace(step, parameters=sum(p.numel() for p in own))
            if seen := joined.get((step.name, step.shape)):
                sums = ("parameters", "flops", "needed_flops", "count")
                step = replace(step, **{field: getattr(step, field) + getattr(seen, field) for field in sums})
            joined[step.name, step.shape] = step
    return [step for step in joined.values() if step.parameters or step.term != _OTHER]


def _step(name: str, module: nn.Module, spec: Spec | None, length: int, source_length: int) -> Step | None:
    """What a module computes itself, apart from the modules inside it. `spec` is of the part that it belongs to."""
    reads_source = re.search(r"(^|\.)encoder\.|(encoder_attn|EncDecAttention)\.[kv]", name)
    tokens, work = source_length if reads_source else length, None
    if isinstance(module, nn.Linear):
        term = spec.term if spec else next(term for piece, term in _TERMS.items() if re.search(piece, name))
        return Step.per_token(name, term, tokens, module.out_features, module.weight.numel())
    if isinstance(module, CausalConv):
        return Step.per_token(name, "convolution", tokens, len(module.weight), module.weight.numel())
    if isinstance(module, Part) and spec:
        work = spec.work(length)
    elif sizes := _HEAD_SIZES.get(type(module).__name__):
        heads, width = (getattr(module, size) for size in sizes)
        if re.search("encoder_attn|EncDec", name):
            work = Step.scores("cross", heads, width, length, source_length, None)
        else:
            work = Step.scores("self", heads, width, tokens, tokens, None if reads_source else tokens)
    if work:
        return replace(work, name=f"{name}.{work.name}")
    weight = next(module.parameters(recurse=False), None)
    return None if weight is None else Step.per_token(name, _OTHER, tokens, weight.shape[-1] if weight.ndim else 1, 0)
