"""The forms that a hybrid takes. Each is that of a stock family, so that servers run the result."""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hf_longctx.checkpoints.load import weights_of
from hf_longctx.checkpoints.stock import with_weights
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError
from hf_longctx.models import features
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.extension import awaits_training
from hf_longctx.models.windows import set_windows

_STATE_SIZE = 128  # llama.cpp's CUDA scan takes no smaller one


def check_decoder(config: BackboneConfig) -> None:
    """Refuse a model that no hybrid can be made of."""
    features.require(config, "layers", "Making a hybrid")
    if not isinstance(config, LongCtxConfig) or config.sliding_window or config.self_extend:
        raise InputError("A hybrid is made of a decoder with plain, full attention in every layer.")
    if awaits_training(config):
        raise InputError("This model's extension is untrained, and a hybrid would copy its faults. Train recall first.")
    if getattr(config, "quantization_config", None):
        raise InputError("A hybrid is made of a model that is not quantised.")


def hybrid_config(decoder: BackboneConfig, replaced: Collection[int], window: int | None) -> BackboneConfig:
    """The decoder's config, in which the `replaced` layers have that window, or else are recurrent."""
    if window is None:
        return _with_recurrence(decoder, replaced)
    return set_windows(copy.deepcopy(decoder), replaced, {"sliding_window": window})


def _with_recurrence(decoder: BackboneConfig, replaced: Collection[int]) -> BackboneConfig:
    kind, own = ("deltanet", _as_qwen3_5(decoder)) if decoder.qk_norm else ("mamba2", _as_granite(decoder))
    mixers = [kind if index in replaced else "attention" for index in range(decoder.num_hidden_layers)]
    fields = {field.name: copy.deepcopy(getattr(decoder, field.name)) for field in dataclasses.fields(decoder)}
    return LongCtxHybridConfig(**fields | own | {"mixers": mixers, "architectures": None})


def _as_granite(decoder: BackboneConfig) -> dict[str, Any]:
    """Mamba-2 has one group, since readers disagree about the norm of several."""
    return {
        "source_family": "bamba" if decoder.mlp_bias else "granitemoehybrid",  # more servers know Granite
        "attention_output_bias": decoder.attention_bias,
        "mamba2_head_dim": math.gcd(decoder.head_dim, 2 * decoder.hidden_size),
        "mamba2_state_size": _STATE_SIZE,
    }


def _as_qwen3_5(decoder: BackboneConfig) -> dict[str, Any]:
    return {
        "source_family": "qwen3_5_text",
        "norm_type": "offset_rms",
        "attention_gate": True,
        "delta_key_heads": decoder.num_attention_heads,
        "delta_value_heads": decoder.num_attention_heads,
        "delta_key_dim": decoder.head_dim,
        "delta_value_dim": decoder.head_dim,
    }


@torch.no_grad()
def assemble(decoder: CausalLM, config: BackboneConfig, mixers: Mapping[int, nn.Module]) -> CausalLM:
    """Build the hybrid from its new mixers and the decoder's other weights, which it shares where it can."""
    weights = weights_of(decoder, copy=False)
    if config.norm_type != decoder.config.norm_type:  # such a norm scales by 1 + weight
        norms = [f"{name}.weight" for name, module in decoder.named_modules() if isinstance(module, Norm)]
        weights |= {name: weights[name] - 1 for name in norms}
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}.mixer."
        own = {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}
        own = mixers[index].state_dict() if index in mixers else _kept_attention(own, decoder.config, config)
        weights |= {prefix + name: weight for name, weight in own.items()}
    return with_weights(config, weights, decoder, dtype=decoder.dtype).to(decoder.device)


def _kept_attention(weights: dict[str, Tensor], decoder: BackboneConfig, config: BackboneConfig) -> dict[str, Tensor]:
    """Give attention the further weights of the hybrid's family, with values that change nothing."""
    if config.attention_output_bias:
        weights.setdefault("o_proj.bias", weights["o_proj.weight"].new_zeros(config.hidden_size))
    if config.attention_gate and not decoder.attention_gate:  # a gate of zero lets half through
        for name in weights.keys() & {"q_proj.weight", "q_proj.bias"}:
            heads = weights[name].unflatten(0, (-1, config.head_dim))
            weights[name] = torch.cat([heads, torch.zeros_like(heads)], 1).flatten(0, 1)
        weights["o_proj.weight"] = 2 * weights["o_proj.weight"]
    return weights
