"""Loads a foreign checkpoint, an adapter or one of our own checkpoints as one of our models."""

import os
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.adapters import adapter
from hf_longctx.checkpoints.adapters.stock_adapter import key_mapping
from hf_longctx.checkpoints.families import convert_config, mamba_ssm, reads
from hf_longctx.checkpoints.families.family import Family, Fields
from hf_longctx.checkpoints.history import history_of
from hf_longctx.checkpoints.quantised import convert_packed, four_bits, keep_trainable, stored_bits
from hf_longctx.checkpoints.stock import adopt_copy, load_complete, load_stock, stock_config_of
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.auto import CONFIGS
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.internals import set_key_mapping
from hf_longctx.models.stock.config import StockConfig


def from_checkpoint(source: str | os.PathLike | PreTrainedModel, *, copy: bool = True, **kwargs: Any) -> CausalLM:
    """Return one of our causal language models with the logits of `source`: a Hub id, a folder or a loaded model.

    A RoPE decoder that has no form of ours stays its stock class, with our attention and our loss (docs/reference/families.md).

    An adapter's folder gives its base model, extended as it was in training, with the adapter merged. With a
    `quantization_config` it gives a peft model instead, since merging would round the update away.

    `kwargs` are those of `from_pretrained`, such as `dtype`, `device_map` and `quantization_config`. Files are
    read without a second copy of the weights. A loaded model's weights are copied, so that training leaves it as
    it is; `copy=False` shares them.

    `load_in_4bit=True` stands for QLoRA's `quantization_config`. With `False`, an adapter that was trained on quantised
    weights is merged into the plain ones.
    """
    hub = {name: kwargs.pop(name) for name in files.HUB_OPTIONS if name in kwargs}
    if in_4_bits := kwargs.pop("load_in_4bit", None):
        if kwargs.get("quantization_config"):
            raise InputError("Give either load_in_4bit or a quantization_config.")
        kwargs["quantization_config"] = four_bits(_dtype_of(source, hub, kwargs.get("dtype")))
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if base := adapter.base_of(name, hub):
            reach = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
            return _with_adapter(base, name, hub, reach | kwargs, as_trained=in_4_bits is None)
        family, config = read_config(name, hub)
        if isinstance(config, StockConfig):
            return load_stock(name, hub, **kwargs)
        if family is None:
            loaded = load_complete(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], name, **hub, **kwargs)
            model = loaded[0] if kwargs.get("output_loading_info") else loaded
            set_key_mapping(model, key_mapping(model))
            keep_trainable(model)
            return loaded
        weights = files.read_weights(name, hub, kwargs.pop("variant", None))
        generation = files.read_generation_config(name, hub)
    elif isinstance(source, PreTrainedModel):
        name, generation = source.name_or_path, deepcopy(getattr(source, "generation_config", None))
        weights = weights_of(source, copy)
        kwargs.setdefault("dtype", source.dtype)
        if source.device.type != "cpu":
            kwargs.setdefault("device_map", source.device if len(_devices(weights)) == 1 else "auto")
        if not _has_form(source.config.model_type):
            return adopt_copy(source, weights, **kwargs)
        family, config = _convert(source.config)
    else:
        raise InputError(
            f"from_checkpoint takes a Hub id, a folder or a transformers model, not a {type(source).__name__}."
        )

    if stored_bits(config):  # these weights are quantised already, and their own settings hold
        kwargs.pop("quantization_config", None)
    for field in kwargs.keys() & config.to_dict().keys() - {"dtype"}:  # from_pretrained takes config fields too
        setattr(config, field, kwargs.pop(field))
    config.history = config.history or history_of(name, hub)
    config.standardize_rope_params()
    config.check()
    if family is not None:
        rename = partial(our_weights, family, config)
        weights = convert_packed(family, config, weights, rename) if stored_bits(config) else rename(weights)
    model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(None, config=config, state_dict=weights, **kwargs)
    model.name_or_path = model.config.name_or_path = name
    if generation is not None and "generation_config" not in kwargs:
        model.generation_config = generation
    set_key_mapping(model, key_mapping(model))
    keep_trainable(model)
    return model


def _dtype_of(source: object, hub: files.HubOptions, given: str | torch.dtype | None) -> torch.dtype:
    """The type that the model's plain weights will have."""
    if given is not None and given != "auto":
        return getattr(torch, given) if isinstance(given, str) else given
    holder = read_config(os.fspath(source), hub)[1] if isinstance(source, str | os.PathLike) else source
    return getattr(holder, "dtype", None) or torch.float32


def _convert(theirs: PreTrainedConfig | Fields) -> tuple[Family | None, BackboneConfig]:
    """Convert a config, and carry bitsandbytes' settings over. `convert_config` refuses any other quantisation."""
    if not stored_bits(theirs):
        return convert_config(theirs)
    fields = dict(theirs) if isinstance(theirs, dict) else theirs.to_dict()
    quantisation = fields.pop("quantization_config")
    family, config = convert_config(fields)
    config.quantization_config = quantisation
    return family, config


def _has_form(model_type: object) -> bool:
    return reads(model_type) or model_type in CONFIGS


def _with_adapter(base: str, source: str, hub: files.HubOptions, options: Fields, as_trained: bool) -> CausalLM:
    stored, stays_quantised = adapter.stored_fields(source, hub), bool(options.get("quantization_config"))
    if (trained_on := stored.get("quantization_config")) and as_trained and not stays_quantised:
        if find_spec("bitsandbytes"):
            options = options | {"quantization_config": BitsAndBytesConfig.from_dict(trained_on)}
        else:
            say_once(f"{source} was trained on a quantised base. Without bitsandbytes it gets the unquantised one.")
    model = from_checkpoint(base, **options)
    adapter.restore_extension(model.config, source, hub)
    if stays_quantised:
        return adapter.attach(model, source, hub)
    if stored or not adapter.unknown_modules(model, adapter.read_weights(source, hub)):
        return adapter.merge(model, source, hub)
    # It was made for the stock model, so it is merged into that, and the result is converted.
    del model
    return from_checkpoint(adapter.merge(load_complete(AutoModelForCausalLM, base, **options), source, hub), copy=False)


def read_config(source: str, hub: files.HubOptions | None = None) -> tuple[Family | None, BackboneConfig]:
    """Read the checkpoint's family, which is None if nothing is converted, and its config as the package uses it."""
    if base := adapter.base_of(source, hub or {}):
        family, config = read_config(base)
        return family, adapter.restore_extension(config, source, hub or {})
    fields = files.read_config(source, hub or {})
    if _has_form(fields.get("model_type")) or mamba_ssm.wrote(fields):
        return _convert(fields)
    return None, stock_config_of(fields)


def weights_of(model: PreTrainedModel, copy: bool) -> dict[str, Tensor]:
    """A loaded model's weights, without a tied head."""
    weights = model.state_dict()
    if torch.device("meta") in _devices(weights):
        raise InputError("Some of this model's weights are offloaded or not loaded. Load all of it first.")
    head = model.get_output_embeddings()
    if (
        getattr(model.config, "tie_word_embeddings", False)
        and head is not None
        and head.weight is model.get_input_embeddings().weight
    ):
        del weights[next(f"{name}.weight" for name, module in model.named_modules() if module is head)]
    return {name: tensor.clone() for name, tensor in weights.items()} if copy else weights


def _devices(weights: dict[str, Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in weights.values()}


def our_weights(family: Family, config: BackboneConfig, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split their weights, as views. Every weight must be there, have the right shape, and be used."""
    expected, ours = family.weights(config), dict[str, Tensor]()
    theirs = family.tidy(theirs)
    embedding = next(iter(expected))
    aliases = {name.split(".", 1)[1]: name for name in expected if name != "lm_head.weight"}  # saved without a head
    aliases |= family.aliases
    theirs = {aliases.get(name, name): t for name, t in theirs.items() if not name.endswith("rotary_emb.inv_freq")}
    head = theirs.pop("lm_head.weight", None) if config.tie_word_embeddings else None
    table = None if head is None else theirs.setdefault(embedding, head)
    if head is not None and table is not None and not head.is_meta and not torch.equal(head, table):  # as transformers
        config.tie_word_embeddings, theirs["lm_head.weight"] = False, head
    if config.tie_word_embeddings:
        del expected["lm_head.weight"]

    for fault, names in (("lacks", expected.keys() - theirs), ("has left over", theirs.keys() - expected)):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise InputError(f"The checkpoint {fault} the weights {', '.join(sorted(names)[:3])}{more}.")
    for name, parts in expected.items():
        rows = [shape[0] for shape in parts.values()]
        shape = (sum(rows), *next(iter(parts.values()))[1:])
        if theirs[name].shape != shape:
            raise InputError(f"The weight {name} is {tuple(theirs[name].shape)}, but the config implies {shape}.")
        ours.update(zip(parts, theirs[name].split(rows)))
    return ours
