"""What a decoder costs as its stock class. It has no specs, so this reads its modules and its config."""

import re
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.layers.cost import Step
from hf_longctx.layers.norm import is_norm
from hf_longctx.models.stock.config import StockConfig
from hf_longctx.models.stock.tiled_mlp import TILES, dense_mlps, inner_width, is_worth_tiling


def expert_weights(model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The matrices of all experts, which lie stacked in parameters of three axes and not in linear layers."""
    return [(name, p) for name, p in model.named_parameters() if p.ndim == 3 and name.split(".")[-2:-1] == ["experts"]]


def stock_step(model: PreTrainedModel, path: str, name: str, module: nn.Module, length: int) -> Step | None:
    """The step of a linear layer, of attention's scores, or of a layer's experts or their router."""
    config, matrices = model.config, [p for p in module.parameters(recurse=False) if p.ndim > 1]
    if isinstance(module, nn.Linear):
        term = "self-attention projections" if re.search("attn|attention", name) else "MLP"
        term = "output projection" if module is model.get_output_embeddings() else term
        return Step.per_token(name, term, length, module.out_features, module.weight.numel())
    if type(module).__name__.endswith("Attention") and (layer := re.search(r"\.(\d+)\.", path)):
        index = min(int(layer[1]), config.num_hidden_layers - 1)
        heads, reach = config.of_layer(index).num_attention_heads, config.window_of(index) or length
        scores = Step.scores("self", heads, config.head_size(index), length, length, reach)
        return replace(scores, name=f"{name}.scores")
    if name.endswith("experts") and matrices:
        used = _experts_per_token(model) * sum(p[0].numel() for p in matrices if p.ndim == 3)
        return Step.per_token(name, "MLP", length, config.hidden_size, used)
    if "Router" in type(module).__name__ and matrices:
        return Step.per_token(name, "MLP", length, len(matrices[0]), matrices[0].numel())
    return None


def cached_numbers(config: StockConfig, length: int) -> int:
    """How many numbers the keys and values of one row hold."""
    total = 0
    for index in filter(config.keeps_keys, config.attention_layers):
        layer, window = config.of_layer(index), config.window_of(index)
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        total += 2 * heads * config.head_size(index) * (min(length, window - 1) if window else length)
    return total


def tiled_widths(layer: nn.Module, tokens: int, itemsize: int, on_cpu: bool) -> int:
    """The inner widths of those MLPs in a layer, or in a whole model, that checkpointing runs in tiles."""
    return sum(
        width for width in map(inner_width, dense_mlps(layer)) if is_worth_tiling(width, tokens, itemsize, on_cpu)
    )


def layer_bytes(model: PreTrainedModel, itemsize: int, tiled_tokens: int, on_cpu: bool) -> list[int]:
    """For each layer, the bytes that a token takes from forward to the peak of backward.

    A linear layer's output and what is made of it count twice its width. A norm keeps three tensors in float32.
    `tiled_tokens` are those of a checkpointed pass, or else 0.
    """
    found = []
    for layer in (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)):
        widths = sum(module.out_features for module in layer.modules() if isinstance(module, nn.Linear))
        widths += sum(_experts_per_token(model) * sum(p.shape[1:]) for _, p in expert_weights(layer))
        widths -= tiled_widths(layer, tiled_tokens, itemsize, on_cpu) * (TILES - 1) // TILES
        norms = sum(map(is_norm, layer.modules()))
        found.append(2 * widths * itemsize + 12 * norms * model.config.hidden_size)
    return found


def _experts_per_token(model: PreTrainedModel) -> int:
    stated = getattr(model.config, "num_experts_per_tok", None)
    return stated or next((module.top_k for module in model.modules() if hasattr(module, "top_k")), 1)
