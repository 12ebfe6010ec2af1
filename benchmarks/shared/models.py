"""Whole models: ours and stock transformers' with the same weights, their linear layers alone, and mamba_ssm's."""

import functools
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import hf_longctx as lc
from benchmarks.shared.measure import Work, now
from hf_longctx.ops.linear import project

# The layers of Mamba-130m, Mamba2-130m and SmolLM2-135M, a hybrid of the last two kinds, and Qwen3.5-0.8B's
# Gated DeltaNet layers with next to no MLP. SmolLM2's shape also serves with experts, and as OLMo 2.
SHAPES: dict[str, dict[str, Any]] = {
    "mamba": {"hidden_size": 768, "state_size": 16, "use_mambapy": bool(find_spec("mambapy"))},
    "mamba2": {"hidden_size": 768, "state_size": 128, "num_heads": 24, "head_dim": 64, "n_groups": 1},
    "llama": {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3},
    "bamba": {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 4}
    | {"mamba_n_heads": 24, "mamba_d_state": 128, "mamba_n_groups": 1},
    "qwen3_5_text": {"hidden_size": 1024, "intermediate_size": 8, "linear_num_value_heads": 16},
}
SHAPES["qwen3_moe"] = SHAPES["llama"] | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
SHAPES["olmo2"] = SHAPES["llama"]
_TINY_ATTENTION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
_TINY_SHAPES: dict[str, dict[str, Any]] = {
    "mamba": {"hidden_size": 16, "state_size": 4},
    "mamba2": {"hidden_size": 16, "state_size": 16, "num_heads": 2, "head_dim": 16, "n_groups": 1, "chunk_size": 16},
    "llama": _TINY_ATTENTION,
    "olmo2": _TINY_ATTENTION,
    "qwen3_moe": _TINY_ATTENTION | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "qwen3_5_text": _TINY_ATTENTION
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4},
    "bamba": _TINY_ATTENTION | {"mamba_n_heads": 1, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_chunk_size": 16},
}
DECODED = 4  # tokens in one measurement


class Model(NamedTuple):
    family: str
    layers: int
    vocabulary: int
    tiny: bool = False  # narrow enough for Triton's interpreter

    @property
    def shape(self) -> dict[str, Any]:
        return (_TINY_SHAPES if self.tiny else SHAPES)[self.family]

    def stock(self, dtype: torch.dtype, **fields: Any) -> Any:
        """With random weights, on the CPU. Every sixth layer of the hybrid is attention."""
        fields |= {"num_hidden_layers": self.layers, "vocab_size": self.vocabulary, "tie_word_embeddings": True}
        if self.family == "bamba":
            fields["attn_layer_indices"] = list(range(1, self.layers, 6))
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(self.family, **self.shape | fields), dtype=dtype)


@functools.lru_cache(maxsize=1)
def _models(model: Model, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    stock = model.stock(dtype)
    ours = lc.from_checkpoint(stock, copy=False)  # from the CPU, which needs no accelerate
    return {"stock": stock.to(device), "ours": ours.to(device)}


def _load(model: Model, name: str, like: Tensor) -> Any:
    return _models(model, like.device, like.dtype)["stock" if name == "stock" else "ours"]


def _linears(model: nn.Module, length: int, like: Tensor) -> list[tuple[nn.Module, Tensor]]:
    found = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return [(linear, like.new_empty(1, length, linear.in_features).normal_()) for linear in found]


def step(family: str, name: str, length: int, like: Tensor, documents: int = 1) -> Work:
    """Forward and backward on 2 layers and 256 tokens of vocabulary."""
    model = _load(Model(family, 2, 256), name, like).train()
    if name == "linear layers":
        parts = [(f, x.requires_grad_(), torch.randn_like(f(x))) for f, x in _linears(model, length, like)]
        return lambda: [len(torch.autograd.grad(f(x), [x, *f.parameters()], d_y)) for f, x, d_y in parts]
    ids = torch.randint(256, (1, length), device=like.device)
    batch = lc.PackingCollator()([{"input_ids": part} for part in ids[0].cpu().chunk(documents)])
    batch = {key: t.to(like.device) for key, t in batch.items() if documents > 1 or key != "position_ids"}
    return _step(model, batch)


def read(name: str, length: int, like: Tensor) -> Work:
    """One pass over a prompt, on the decoder of `step`. The floor takes as many FLOPs in large products."""
    model = _load(Model("llama", 2, 256), name, like).eval()
    if name == "FLOP floor":
        config, square = model.config, like.new_empty(2048, 2048).normal_()
        weights = sum(linear.weight.numel() for linear in model.model.modules() if isinstance(linear, nn.Linear))
        flops = 2 * length * (weights + config.num_hidden_layers * config.hidden_size * length)
        whole, rest = divmod(flops // (2 * square.numel()), len(square))  # rows to multiply
        return lambda: [len(rows @ square) for rows in [square] * whole + [square[:rest]]]
    ids = torch.randint(256, (1, length), device=like.device)
    return torch.no_grad()(lambda: model(ids, use_cache=True, logits_to_keep=1).logits)


def whole_step(model: Model, name: str, batch: int, length: int, like: Tensor) -> Work:
    """Forward, loss and backward, without checkpointing."""
    ids = torch.randint(model.vocabulary, (batch, length), device=like.device)
    if name != "mamba_ssm":
        return _step(_load(model, name, like).train(), {"input_ids": ids, "labels": ids})
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    layer = {"layer": "Mamba1" if model.family == "mamba" else "Mamba2", "d_state": model.shape["state_size"]}
    config = MambaConfig(model.shape["hidden_size"], n_layer=model.layers, vocab_size=model.vocabulary, ssm_cfg=layer)
    peer = MambaLMHeadModel(config, device=like.device, dtype=like.dtype)
    weights, targets = list(peer.parameters()), ids.roll(-1, 1).flatten()
    # It has no loss of its own, so it gets torch's cheapest: on the logits as they are, with no float32 copy.
    return lambda: torch.autograd.grad(F.cross_entropy(peer(ids).logits.flatten(0, 1), targets), weights)


def _step(model: nn.Module, batch: dict[str, Tensor]) -> Work:
    # Without use_cache=False, stock transformers lets packed documents see each other.
    return lambda: torch.autograd.grad(model(**batch, use_cache=False).loss, list(model.parameters()))


def decode(family: str, name: str, length: int, like: Tensor) -> Work:
    """Forward passes of one token through 24 layers, after a prompt of `length`."""
    model = _load(Model(family, 24, 50280), name, like).eval()
    if name.startswith("linear layers"):
        parts = _linears(model, 1, like)
        apply = project if name == "linear layers, on our kernel" else lambda x, linear: linear(x)
        return torch.no_grad()(lambda: [apply(x, f) for _ in range(DECODED) for f, x in parts])
    ids = torch.randint(256, (1, length), device=like.device)
    with torch.no_grad():
        cache = {key: value for key, value in model(ids, use_cache=True).items() if key != "logits"}
    return torch.no_grad()(lambda: [model(ids[:, :1], **cache, use_cache=True).logits for _ in range(DECODED)])


class Clock:
    """A streamer that notes when the prompt, and then each new token, reaches the host."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.moments.append(now())

    def end(self) -> None:
        pass


def generation(model: Model, name: str, length: int, tokens: int, like: Tensor) -> Work:
    """A greedy `generate` after a prompt of `length`. The work returns the moment at which each token arrived."""
    loaded, ids = _load(model, name, like).eval(), torch.randint(3, model.vocabulary, (1, length), device=like.device)
    options = {"cache_implementation": "static"} if name.endswith("static cache") else {}

    def generate() -> list[float]:
        clock = Clock()
        loaded.generate(ids, max_new_tokens=tokens, do_sample=False, eos_token_id=None, streamer=clock, **options)
        return clock.moments[1:]

    return generate
