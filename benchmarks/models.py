"""Whole models: ours, stock transformers', and their linear layers alone. All three have the same weights."""

import functools

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import hf_longctx as lc
from benchmarks.measure import Work

SHAPES = {
    "mamba": {"hidden_size": 768, "state_size": 16},
    "mamba2": {"hidden_size": 768, "state_size": 128, "num_heads": 24, "head_dim": 64, "n_groups": 1},
    "llama": {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
}
DECODED = 4  # tokens in one measurement


@functools.lru_cache(maxsize=1)
def _models(
    family: str, layers: int, vocabulary: int, device: torch.device, dtype: torch.dtype
) -> dict[str, nn.Module]:
    sizes = {"num_hidden_layers": layers, "vocab_size": vocabulary, "tie_word_embeddings": True}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPES[family], **sizes), dtype=dtype)
    return {"stock": stock.to(device), "ours": lc.from_checkpoint(stock, copy=False)}


def _linears(model: nn.Module, length: int, like: Tensor) -> list[tuple[nn.Module, Tensor]]:
    found = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [(linear, like.new_empty(1, length, linear.in_features).normal_()) for linear in found]


def step(family: str, name: str, length: int, like: Tensor, documents: int = 1) -> Work:
    """Forward and backward on 2 layers and 256 tokens of vocabulary."""
    model = _models(family, 2, 256, like.device, like.dtype)["stock" if name == "stock" else "ours"].train()
    if name == "linear layers":
        parts = [(f, x.requires_grad_(), torch.randn_like(f(x))) for f, x in _linears(model, length, like)]
        return lambda: [len(torch.autograd.grad(f(x), [x, *f.parameters()], d_y)) for f, x, d_y in parts]
    ids = torch.randint(256, (1, length), device=like.device)
    batch = lc.PackingCollator()([{"input_ids": part} for part in ids[0].cpu().chunk(documents)])
    batch = {key: t.to(like.device) for key, t in batch.items() if documents > 1 or key != "position_ids"}
    # Without use_cache=False, stock transformers lets packed documents see each other.
    return lambda: torch.autograd.grad(model(**batch, use_cache=False).loss, list(model.parameters()))


def decode(family: str, name: str, length: int, like: Tensor) -> Work:
    """Forward passes of one token through 24 layers, after a prompt of `length`."""
    model = _models(family, 24, 50280, like.device, like.dtype)["stock" if name == "stock" else "ours"].eval()
    if name == "linear layers":
        parts = _linears(model, 1, like)
        return torch.no_grad()(lambda: [f(x) for _ in range(DECODED) for f, x in parts])
    ids = torch.randint(256, (1, length), device=like.device)
    with torch.no_grad():
        cache = {key: value for key, value in model(ids, use_cache=True).items() if key != "logits"}
    return torch.no_grad()(lambda: [model(ids[:, :1], **cache, use_cache=True).logits for _ in range(DECODED)])
