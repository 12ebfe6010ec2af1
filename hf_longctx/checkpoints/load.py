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
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.adapters import adapter
from hf_longctx.checkpoints.adapters.origin import note_origin, origin_of, pass_on_origin
from hf_longctx.checkpoints.adapters.stock_adapter import key_mapping
from hf_longctx.checkpoints.families import convert_config, reads
from hf_longctx.checkpoints.families.family import Family, Fields
from hf_longctx.checkpoints.families.recurrent import mamba_ssm
from hf_longctx.checkpoints.history import history_of
from hf_longctx.checkpoints.quantised import convert_packed, four_bits, keep_trainable, stored_bits
from hf_longctx.checkpoints.stock import adopt_copy, load_complete, load_stock, stock_config_of
from hf_longctx.messages import InputError, say_once
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import CONFIGS, BackboneConfig
from hf_longctx.models.extension import note_training
from hf_longctx.models.internals import set_key_mapping
from hf_longctx.models.stock.config import StockConfig


def from_checkpoint(source: str | os.PathLike | PreTrainedModel, *, copy: bool = True, **kwargs: Any) -> CausalLM:
    """Return one of our causal language models with the logits of `source`: a Hub id, a folder or a loaded model.

    A RoPE decoder that has no form of ours stays its stock class, with our attention and our loss.

    `kwargs` are those of `from_pretrained`, such as `dtype`, `device_map` and `quantization_config`. Files open in
    float32, since small updates round away in half precision. `dtype="auto"` keeps their own type, and reads them
    without a second copy of the weights. Quantised weights and a loaded model keep their type. A loaded model's
    weights are copied, so that training leaves it as it is; `copy=False` shares them.

    An adapter's folder gives its base model, extended as it was in training, with the adapter merged in float32 unless
    you name a type. With a `quantization_config` it gives a peft model, since merging would round the update away.

    `load_in_4bit=True` stands for QLoRA's `quantization_config`. With `False`, an adapter that was trained on quantised
    weights is merged into the plain ones.
    """
    if not isinstance(source, str | os.PathLike | PreTrainedModel):
        raise InputError(
            f"from_checkpoint takes a Hub id, a folder or a transformers model, not a {type(source).__name__}."
        )
    hub = {name: kwargs.pop(name) for name in files.HUB_OPTIONS if name in kwargs}
    if "torch_dtype" in kwargs:  # transformers' older name
        kwargs.setdefault("dtype", kwargs.pop("torch_dtype"))
    if in_4_bits := kwargs.pop("load_in_4bit", None):
        if kwargs.get("quantization_config"):
            raise InputError("Give either load_in_4bit or a quantization_config.")
        kwargs["quantization_config"] = four_bits(_dtype_of(source, hub, kwargs.get("dtype")))

    if isinstance(source, PreTrainedModel):
        loaded = _from_model(source, copy, kwargs)
        pass_on_origin(source, _model_in(loaded))
    elif bases := adapter.bases_of(name := os.fspath(source), hub):
        loaded = _with_adapter(bases[0], name, hub, kwargs, as_trained=in_4_bits is None)
    else:
        loaded = _from_files(name, hub, kwargs)
        note_origin(_model_in(loaded), name, hub.get("revision"))
    return loaded


def open_as_base(source: str, **options: Any) -> CausalLM:
    """Open a checkpoint for an adapter to go on. If it is an adapter itself, that is merged before any quantising."""
    hub = {name: options[name] for name in files.HUB_OPTIONS if name in options}
    if not (options.get("quantization_config") or options.get("load_in_4bit")) or not adapter.base_of(source, hub):
        return from_checkpoint(source, **options)
    dtype = _dtype_of(source, hub, options.get("dtype"))
    return from_checkpoint(from_checkpoint(source, **hub), copy=False, **options | {"dtype": dtype})


def _model_in(loaded: CausalLM | tuple[CausalLM, Fields]) -> CausalLM:
    """With `output_loading_info`, `from_pretrained` returns a pair."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _from_files(name: str, hub: files.HubOptions, options: Fields) -> CausalLM:
    family, config = read_config(name, hub)
    stays_small = options.get("quantization_config") or getattr(config, "quantization_config", None)
    options["dtype"] = options.get("dtype") or ("auto" if stays_small else torch.float32)
    if isinstance(config, StockConfig):
        return load_stock(name, hub, **options)
    if family is None:
        loaded = load_complete(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], name, **hub, **options)
        _ready_for_adapters(_model_in(loaded))
        return loaded
    weights = files.read_weights(name, hub, options.pop("variant", None))
    config.history = config.history or history_of(name, hub)
    return _build(name, family, config, weights, files.read_generation_config(name, hub), options)


def _from_model(source: PreTrainedModel, copy: bool, options: Fields) -> CausalLM:
    weights = weights_of(source, copy)
    options.setdefault("dtype", source.dtype)
    if source.device.type != "cpu":
        options.setdefault("device_map", source.device if len(_devices(weights)) == 1 else "auto")
    if not _has_form(source.config.model_type):
        return adopt_copy(source, weights, **options)
    family, config = _convert(source.config)
    config.history = config.history or history_of(source.name_or_path, {})
    generation = deepcopy(getattr(source, "generation_config", None))
    return _build(source.name_or_path, family, config, weights, generation, options)


def _build(
    name: str,
    family: Family | None,
    config: BackboneConfig,
    weights: dict[str, Tensor],
    generation: GenerationConfig | None,
    options: Fields,
) -> CausalLM:
    """Build our backbone around weights that have the names of `family`, or else ours."""
    if stored_bits(config):  # these weights are quantised already, and their own settings hold
        options.pop("quantization_config", None)
    for field in options.keys() & config.to_dict().keys() - {"dtype"}:  # from_pretrained takes config fields too
        setattr(config, field, options.pop(field))
    config.standardize_rope_params()
    config.check()
    if family is not None:
        rename = partial(our_weights, family, config)
        weights = convert_packed(family, config, weights, rename) if stored_bits(config) else rename(weights)
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    loaded = kind.from_pretrained(None, config=config, state_dict=weights, **options)
    model = _model_in(loaded)
    model.name_or_path = model.config.name_or_path = name
    if generation is not None and "generation_config" not in options:
        model.generation_config = generation
    _ready_for_adapters(model)
    return loaded


def _ready_for_adapters(model: CausalLM) -> None:
    set_key_mapping(model, key_mapping(model))
    keep_trainable(model)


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
    stored, base_hub = adapter.stored_fields(source, hub), adapter.base_options(source, hub)
    if options.get("quantization_config"):
        model = open_as_base(base, **base_hub, **options)
        adapter.restore_extension(model.config, source, hub)
        return adapter.attach(model, source, hub)

    if options.get("dtype") in (None, "auto"):  # in half precision, most of a small update would round away
        options["dtype"] = torch.float32
    if as_trained and (trained_on := stored.get("quantization_config")):
        if not find_spec("bitsandbytes"):
            raise InputError(
                f'{source} was trained on quantised weights, which need bitsandbytes: pip install ".[qlora]". '
                "from_checkpoint with load_in_4bit=False merges it into the plain ones, which is another model."
            )
        options["quantization_config"] = BitsAndBytesConfig.from_dict(trained_on)
    model = open_as_base(base, **base_hub, **options)
    earlier, adapted = origin_of(model), adapter.adapted_modules(source, hub)
    if stored or adapted <= dict(model.named_modules()).keys() or adapter.base_of(base, base_hub):
        if not stored:
            say_once(f"{source} records no extension, so the context is its base model's.")
        adapter.restore_extension(model.config, source, hub)
        model = adapter.merge(model, source, hub)
    else:  # It was made for the stock model, so it is merged into that, and the result is converted.
        del model
        stock = load_complete(_auto_class_for(adapted, base, base_hub), base, **base_hub, **options)
        model = from_checkpoint(adapter.merge(stock, source, hub), copy=False)
    note_training(model)
    note_origin(model, source, hub.get("revision"), earlier)
    return model


def _auto_class_for(adapted: set[str], base: str, hub: files.HubOptions) -> type:
    """The Auto class whose model has the adapted modules. That of a causal model leaves out any part for images."""
    if any("language_model." in name for name in adapted):
        config = AutoConfig.from_pretrained(base, trust_remote_code=False, **hub)
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    return AutoModelForCausalLM


def read_config(source: str, hub: files.HubOptions | None = None) -> tuple[Family | None, BackboneConfig]:
    """Read the checkpoint's family, which is None if nothing is converted, and its config as the package uses it."""
    hub = hub or {}
    if bases := adapter.bases_of(source, hub):
        family, config = read_config(bases[0], adapter.base_options(source, hub))
        return family, adapter.restore_extension(config, source, hub)
    fields = files.read_config(source, hub)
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
