"""Loads a decoder that has no form of ours as its stock class."""

from copy import deepcopy
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.exporting.older_readers import with_older_names
from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.checkpoints.history import history_of
from hf_longctx.checkpoints.quantised import keep_trainable
from hf_longctx.checkpoints.text_model import MULTIMODAL, text_config, text_model
from hf_longctx.compat import without_hub_kernels
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.extension import note_training
from hf_longctx.models.internals import save_as_published
from hf_longctx.models.stock.config import StockConfig, adopt_config, check_family, plain_config, refusal
from hf_longctx.models.stock.probe import adopt_and_probe


def stock_config_of(fields: Fields) -> StockConfig:
    """Read the contents of a config.json, and refuse a family that is no RoPE decoder."""
    config = text_config(_config_of(fields))
    check_family(config)
    return adopt_config(config)


def _config_of(fields: Fields) -> PreTrainedConfig:
    if (name := fields.get("model_type")) not in CONFIG_MAPPING:
        raise refusal(name, "the installed transformers does not know it")
    try:
        return CONFIG_MAPPING[name].from_dict(fields)
    except (StrictDataclassError, ValueError) as error:
        raise InputError(f"This is no valid config of {name}: {' '.join(str(error).split())}") from error


def load_stock(name: str, hub: files.HubOptions, **options: Any) -> PreTrainedModel:
    """Load a checkpoint's files. `options` are those of `from_pretrained`."""
    if (fields := files.read_config(name, hub)).get("model_type") in MULTIMODAL:
        loaded = _load_text_model(name, hub, _config_of(fields), _with_eager(options))
    else:
        loaded = load_complete(AutoModelForCausalLM, name, **hub, **_with_eager(_unpacking(fields, options)))
    model = loaded[0] if options.get("output_loading_info") else loaded
    if _is_in_mxfp4(fields):
        _cast_unpacked(model)
        save_as_published(model)  # transformers 5.17 would try to pack the experts again, and lose them
    model = _adopted(model)
    model.config.history = model.config.history or history_of(name, hub)
    note_training(model)
    return loaded


def _load_text_model(name: str, hub: files.HubOptions, whole: PreTrainedConfig, options: Fields) -> PreTrainedModel:
    config, weights = text_model(whole, files.read_weights(name, hub, options.pop("variant", None)))
    _take_fields(config, options)
    loaded = load_complete(
        MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], None, config=config, state_dict=weights, **options
    )
    model = loaded[0] if options.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = name
    if "generation_config" not in options:
        model.generation_config = files.read_generation_config(name, hub)
    return loaded


def adopt_copy(source: PreTrainedModel, weights: Fields, **options: Any) -> PreTrainedModel:
    """Build a second model around the weights of a loaded one, which stays as it is."""
    config = source.config
    if config.model_type in MULTIMODAL:
        config, weights = text_model(config, weights)
    check_family(config)
    config = plain_config(config)
    _take_fields(config, options)
    model = _adopted(with_weights(config, weights, source, **_with_eager(options)))
    model.config.extension = getattr(source.config, "extension", None)
    model.config.history = getattr(source.config, "history", None) or history_of(source.name_or_path, {})
    note_training(model)
    return model


def with_weights(config: PreTrainedConfig, weights: Fields, source: PreTrainedModel, **options: Any) -> PreTrainedModel:
    """Build the stock model of `config` around the weights of `source`, with its name and its generation settings."""
    model = load_complete(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], None, config=config, state_dict=weights, **options)
    model.name_or_path = model.config.name_or_path = source.name_or_path
    if isinstance(source, type(model)):  # so that it is saved in the layout of its files, which servers read
        model._weight_conversions = getattr(source, "_weight_conversions", None)
    if "generation_config" not in options and hasattr(source, "generation_config"):
        model.generation_config = deepcopy(source.generation_config)
    return model


def load_complete(kind: type[PreTrainedModel], name: str | None, **options: object) -> PreTrainedModel:
    """Call `kind.from_pretrained`, but refuse a checkpoint that lacks weights. It would get random ones."""
    model, loading = kind.from_pretrained(name, **without_hub_kernels(options) | {"output_loading_info": True})
    if missing := sorted(loading["missing_keys"]):
        raise InputError(f"{name or 'The model'} lacks {len(missing)} weights, such as {missing[0]}.")
    return (model, loading) if options.get("output_loading_info") else model


def _take_fields(config: PreTrainedConfig, options: Fields) -> None:
    """Move the options that are config fields into the config. `from_pretrained` does that only to one it reads."""
    config.update({name: options.pop(name) for name in options.keys() & config.to_dict().keys() - {"dtype"}})


def _is_in_mxfp4(fields: Fields) -> bool:
    return (fields.get("quantization_config") or {}).get("quant_method") == "mxfp4"


def _cast_unpacked(model: PreTrainedModel) -> None:
    """Give the unpacked weights the model's type. transformers 5.17 leaves them in bfloat16."""
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.to(model.dtype)


def _unpacking(fields: Fields, options: Fields) -> Fields:
    """Unpack weights that are in MXFP4, as gpt-oss's are. Packed, they cannot train, and need the Hub's kernels."""
    if not _is_in_mxfp4(fields):
        return options
    if options.get("quantization_config") and not isinstance(options["quantization_config"], Mxfp4Config):
        raise InputError("These weights are stored in MXFP4. Run `hf-longctx convert` first, and quantise its result.")
    return options | {"quantization_config": options.get("quantization_config") or Mxfp4Config(dequantize=True)}


def random_model(config: PreTrainedConfig, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """A model with random weights, like the one that `from_checkpoint` gives for this config."""
    if not isinstance(config, StockConfig):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)
    model = _adopted(AutoModelForCausalLM.from_config(plain_config(config), **_with_eager({"dtype": dtype})))
    model.config.update({"extension": config.extension, "history": config.history})
    return model


def _adopted(model: PreTrainedModel) -> PreTrainedModel:
    with_older_names(model.config)
    keep_trainable(model)  # before the probe, which is a pass in evaluation
    return adopt_and_probe(model)


def _with_eager(options: Fields) -> Fields:
    """Eager attention defines what a family computes, so the probe starts from it."""
    if chosen := options.get("attn_implementation"):
        say_once(f"attn_implementation={chosen!r} is ignored: a stock class gets hf_longctx's attention.")
    return options | {"attn_implementation": "eager"}
