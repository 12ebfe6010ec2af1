"""A foreign checkpoint as one of our models."""

import os
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_longctx.checkpoints import adapter, files
from hf_longctx.checkpoints.families import FAMILIES
from hf_longctx.checkpoints.family import Family, require
from hf_longctx.checkpoints.origin import history_of
from hf_longctx.checkpoints.original import ORIGINAL, is_original
from hf_longctx.messages import InputError, UnsupportedError
from hf_longctx.models.auto import CONFIGS
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig


def from_checkpoint(source: str | os.PathLike | PreTrainedModel, *, copy: bool = True, **kwargs: Any) -> CausalLM:
    """One of our causal language models, with the logits of `source`: a Hub id, a folder or a loaded model.
    An adapter's folder gives its base model, extended as it was in training, with the adapter merged.

    `kwargs` are those of `from_pretrained`, such as `dtype`, `device_map` and `quantization_config`. Files are
    read without a second copy of the weights. A loaded model's weights are copied, so that training leaves it as
    it is; `copy=False` shares them.
    """
    hub = {name: kwargs.pop(name) for name in files.HUB_OPTIONS if name in kwargs}
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if base := adapter.base_of(name, hub):
            reach = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}
            return _with_adapter(base, name, hub, reach | kwargs)
        family, config = read_config(name, hub)
        if family is None:
            return whole_model(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], name, **hub, **kwargs)
        weights = files.read_weights(name, hub, kwargs.pop("variant", None))
        generation = files.read_generation_config(name, hub)
    elif isinstance(source, PreTrainedModel):
        name, generation = source.name_or_path, deepcopy(getattr(source, "generation_config", None))
        family, config = _convert_config(source.config)
        weights = weights_of(source, copy)
        kwargs.setdefault("dtype", source.dtype)
        if source.device.type != "cpu":
            kwargs.setdefault("device_map", source.device if len(_devices(weights)) == 1 else "auto")
    else:
        raise InputError(
            f"from_checkpoint takes a Hub id, a folder or a transformers model, not a {type(source).__name__}."
        )

    for field in kwargs.keys() & config.to_dict().keys() - {"dtype"}:  # from_pretrained takes config fields too
        setattr(config, field, kwargs.pop(field))
    config.history = config.history or history_of(name, hub)
    config.standardize_rope_params()
    config.check()
    if family is not None:
        weights = _our_weights(family, config, weights)
    model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(None, config=config, state_dict=weights, **kwargs)
    model.name_or_path = model.config.name_or_path = name
    if generation is not None and "generation_config" not in kwargs:
        model.generation_config = generation
    return model


def whole_model(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, which would go on with random weights in place of any that the checkpoint lacks."""
    model, loading = kind.from_pretrained(name, **options | {"output_loading_info": True})
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}.")
    return (model, loading) if options.get("output_loading_info") else model


def _with_adapter(base: str, source: str, hub: dict[str, Any], options: dict[str, Any]) -> CausalLM:
    model = from_checkpoint(base, **options)
    if not adapter.foreign_key(model, adapter.weights_of(source, hub)) or options.get("quantization_config"):
        return adapter.merged(model, source, hub)
    # It has the stock model's names, so it is merged into that, and the result is converted.
    del model
    stock = adapter.merged(whole_model(AutoModelForCausalLM, base, **options), source, hub)
    return from_checkpoint(stock, copy=False)


def read_config(source: str, hub: dict[str, Any] | None = None) -> tuple[Family | None, BackboneConfig]:
    """The checkpoint's family, or None if it is ours, and its config as one of ours. No weights are read."""
    if base := adapter.base_of(source, hub or {}):
        family, config = read_config(base)
        return family, adapter.restore_extension(config, source, hub or {})
    fields = files.read_config(source, hub or {})
    if is_original(fields):
        return ORIGINAL, ORIGINAL.our_config(PreTrainedConfig(**fields))
    _check_supported(fields.get("model_type"))
    return _convert_config(CONFIG_MAPPING[fields["model_type"]].from_dict(fields))


def weights_of(model: PreTrainedModel, copy: bool) -> dict[str, Tensor]:
    weights = model.state_dict()
    if torch.device("meta") in _devices(weights):
        raise InputError("Some of this model's weights are offloaded or not loaded. Load all of it first.")
    head = model.get_output_embeddings()
    if model.config.tie_word_embeddings and head is not None and head.weight is model.get_input_embeddings().weight:
        del weights["lm_head.weight"]
    return {name: tensor.clone() for name, tensor in weights.items()} if copy else weights


def _devices(weights: dict[str, Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in weights.values()}


def _check_supported(model_type: str | None) -> None:
    if model_type not in FAMILIES and model_type not in CONFIGS:
        supported = ", ".join([*FAMILIES, ORIGINAL.name])
        raise UnsupportedError(f"The architecture {model_type!r} is not supported. Supported: {supported}.")


def _convert_config(theirs: PreTrainedConfig) -> tuple[Family | None, BackboneConfig]:
    _check_supported(theirs.model_type)
    if isinstance(theirs, BackboneConfig):
        return None, deepcopy(theirs)
    quantised = getattr(theirs, "quantization_config", None)
    require(not quantised, "stored quantisation (give the unquantised one and a quantization_config)")
    family = FAMILIES[theirs.model_type]
    return family, family.our_config(deepcopy(theirs))


def _our_weights(family: Family, config: BackboneConfig, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and split, as views. Every weight must be there, fit, and be used."""
    expected, ours = family.weights(config), dict[str, Tensor]()
    embedding = next(iter(expected))
    aliases = {name.split(".", 1)[1]: name for name in expected if name != "lm_head.weight"}  # saved without a head
    aliases["backbone.embedding.weight"] = embedding  # early conversions of Mamba
    theirs = {aliases.get(name, name): t for name, t in theirs.items() if not name.endswith("rotary_emb.inv_freq")}
    head = theirs.pop("lm_head.weight", None) if config.tie_word_embeddings else None
    if head is not None and not torch.equal(head, theirs.setdefault(embedding, head)):  # transformers unties these too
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
