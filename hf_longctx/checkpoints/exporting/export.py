"""Turns one of our models into a plain transformers model."""

import dataclasses
import math
from copy import deepcopy

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from hf_longctx.checkpoints.exporting.equal_forms import fold_attention_factor
from hf_longctx.checkpoints.exporting.older_readers import with_older_names
from hf_longctx.checkpoints.families import FAMILIES
from hf_longctx.checkpoints.families.experts import routed_layers
from hf_longctx.checkpoints.families.family import Family, Fields
from hf_longctx.checkpoints.families.mistral import MINISTRAL
from hf_longctx.checkpoints.load import weights_of
from hf_longctx.checkpoints.stock import with_weights
from hf_longctx.layers.block import FEED_FORWARDS, MIXERS
from hf_longctx.messages import InputError
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.internals import save_as_published
from hf_longctx.models.stock.causal_lm import StockCausalLM
from hf_longctx.models.stock.config import plain_config

_BOOKKEEPING = {"extension", "source_family", "history", "format_version"}
_BOOKKEEPING |= {field.name for field in dataclasses.fields(PreTrainedConfig)}
_ONLY_WITH_ATTENTION = {"max_position_embeddings", "use_rope", "attention_scale", "sliding_window", "sink_tokens"}
_WINDOWS_IN_STOCK = "Stock windows have neither sinks nor a RoPE of their own. A hybrid stage trains such windows."


def to_stock(model: CausalLM, *, copy: bool = True) -> PreTrainedModel:
    """Return the plain transformers model of the family that `model` came from, with the same logits.

    A model that came from no stock family takes the first that fits. If a feature has no stock form, the error
    names it. The weights are copied; `copy=False` shares them. Its `save_pretrained` writes a config that
    transformers 4 and servers read too.
    """
    if hasattr(model, "peft_config"):
        raise InputError("This model has an adapter. Merge it first, with merge_and_unload().")
    if not isinstance(model, CausalLM | StockCausalLM):
        raise InputError(f"to_stock takes one of hf_longctx's causal language models, not a {type(model).__name__}.")
    if getattr(model.config, "quantization_config", None):
        raise InputError("A quantised model has no stock form. Load it without a quantization_config.")
    options = {"dtype": model.dtype} | ({} if model.device.type == "cpu" else {"device_map": model.device})
    if isinstance(model, StockCausalLM):
        config, weights = plain_config(model.config), weights_of(model, copy)
        fold_attention_factor(config, weights)
        return with_weights(with_older_names(config), weights, model, **options)
    family, config = stock_config(model.config)
    ours, theirs = weights_of(model, copy), {}
    for name, parts in family.weights(model.config).items():
        if tensors := [ours.pop(part) for part in parts if part in ours]:  # a tied head is absent
            theirs[name] = tensors[0] if len(tensors) == 1 else torch.cat(tensors)
    stock = with_weights(with_older_names(config), theirs, model, **options)
    save_as_published(stock)
    return stock


def stock_config(ours: BackboneConfig) -> tuple[Family, PreTrainedConfig]:
    """Find a stock family that fits, and its config. It fits if that config, read back, describes the same model."""
    if ours.self_extend:
        raise InputError(
            "self_extend has no stock form. `extend --stock` gives one without training, but with less recall. "
            "To get stock weights that recall, train the model first: "
            "hf-longctx train --model MODEL --objective recall --data YOUR_TEXT --output_dir OUTPUT"
        )
    if ours.source_family in FAMILIES:
        candidates = [FAMILIES[ours.source_family]]
    else:
        candidates = [family for family in FAMILIES.values() if isinstance(ours, family.config_class)]
    if ours.window_layers is not None and ours.source_family in ("llama", "mistral"):
        candidates.append(MINISTRAL)
    misfits = []
    for family in candidates:
        try:
            theirs = CONFIG_MAPPING[family.name](**deepcopy(family.their_fields(ours)))
            wanted, kept = _meaning(ours), _meaning(family.our_config(theirs))
        except (StrictDataclassError, InputError) as error:
            misfits.append((math.inf, family.name, " ".join(str(error).split())))
            continue
        lost = [f"{name}={value!r}" for name, value in wanted.items() if name in kept and not _same(value, kept[name])]
        if not lost:
            return family, theirs
        misfits.append((len(lost) + len(wanted.keys() ^ kept.keys()), family.name, ", ".join(lost)))
    _, name, features = min(misfits)
    windowed = "sliding_window" in features or "sink_tokens" in features
    in_some_layers = ours.window_layers is not None and (windowed or "window_rope" in features)
    method = f" (set by {ours.extension['method']})" if ours.extension and windowed and not in_some_layers else ""
    reason = f" {_WINDOWS_IN_STOCK}" if in_some_layers else ""
    raise InputError(
        f"Stock {name} has no form for {features}{method}.{reason} Save the model as it is with save_pretrained."
    )


def _meaning(config: BackboneConfig) -> Fields:
    """The fields that bear on the logits of this model."""
    layers = config.layer_specs()
    parts = [part for layer in layers for part in (layer, layer.mixer, layer.feed_forward) if part]
    unused = _field_names(*MIXERS.values(), *FEED_FORWARDS.values()) - _field_names(*map(type, parts))
    unused |= {"window_layers", "mlp_layers", "expert_layers"}  # each has several spellings, so they go by layer below
    if not (attending := [i for i, layer in enumerate(layers) if layer.mixer.attends]):
        unused |= _ONLY_WITH_ATTENTION
    if config.dtype in (None, torch.float32):
        unused.add("residual_in_fp32")
    fields = {name: getattr(config, name) for name in _field_names(type(config))}
    fields["attention_scale"] = config.attention_pattern(0).scale
    fields["layers with an MLP"] = [i for i, layer in enumerate(layers) if layer.feed_forward]
    fields["layers with experts"] = routed_layers(config)
    fields["sliding_window layers"] = [i for i in attending if config.attention_pattern(i).window]
    fields["rope_parameters"] = {"partial_rotary_factor": 1.0} | config.rope if config.uses_rope else None
    if not config.uses_rope or config.window_rope == config.rope:
        fields["window_rope"] = None
    return {name: fields[name] for name in sorted(fields.keys() - unused - _BOOKKEEPING)}


def _field_names(*kinds: type) -> set[str]:
    return {field.name for kind in kinds for field in dataclasses.fields(kind)}


def _same(a: object, b: object) -> bool:
    return math.isclose(a, b, rel_tol=1e-12) if isinstance(a, float) and isinstance(b, float) else a == b
