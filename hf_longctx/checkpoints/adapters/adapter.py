"""Reads a saved peft adapter, puts it on a model and merges it."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.adapters.saving import OUR_FILE
from hf_longctx.checkpoints.adapters.stock_adapter import CONFIG, PREFIX, WEIGHTS, key_mapping, stock_modules
from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.checkpoints.files import HubOptions
from hf_longctx.checkpoints.quantised import is_quantised
from hf_longctx.hub.folder import read_json
from hf_longctx.messages import InputError, UnsupportedError
from hf_longctx.models.config import FORMAT_VERSION, BackboneConfig
from hf_longctx.models.extension import note_training, set_fields
from hf_longctx.models.internals import save_as_published

if TYPE_CHECKING:
    from peft import PeftModel


def base_of(source: str, hub: HubOptions) -> str | None:
    """The name of the base, if `source` holds an adapter and no model. That base may be an adapter too."""
    files.check_source(source)
    try:
        if files.find(source, "config.json", hub) or not files.find(source, CONFIG, hub):
            return None
    except OSError:  # reading its config says why
        return None
    if not (base := _peft_config(source, hub).get("base_model_name_or_path")):
        raise InputError(f"The adapter {source} names no base model. Load it with peft, onto the model it is for.")
    return base


def base_options(source: str, hub: HubOptions) -> Fields:
    """The Hub's options for an adapter's base: those of the call, with the revision that the adapter states."""
    options = {name: value for name, value in hub.items() if name not in ("revision", "subfolder")}
    revision = _peft_config(source, hub).get("revision")
    return options | ({"revision": revision} if revision else {})


def bases_of(source: str, hub: HubOptions) -> list[str]:
    """The checkpoints that `source` rests on, the nearest first. The last is a model, and any others are adapters."""
    names = [source]
    while base := base_of(names[-1], hub):
        if base in names:
            raise InputError(f"The adapter {base} is its own base. Name the model in its {CONFIG}.")
        hub = base_options(names[-1], hub)
        names.append(base)
    return names[1:]


def stored_fields(source: str, hub: HubOptions) -> Fields:
    """The contents of our file beside the adapter. They are empty if it was not made on one of our models."""
    fields = read_json(Path(path)) if (path := files.find(source, OUR_FILE, hub)) else {}
    if fields.pop("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"The adapter {source} has a newer format than this hf_longctx reads. Upgrade hf_longctx.")
    return fields


def restore_extension(config: BackboneConfig, source: str, hub: HubOptions) -> BackboneConfig:
    """Extend the base model's config as it was extended when the adapter was saved."""
    fields = stored_fields(source, hub)
    set_fields(config, {name: value for name, value in fields.items() if name != "quantization_config"})
    return config


def adapted_modules(source: str, hub: HubOptions) -> set[str]:
    """The names of the modules that the adapter has weights for, as its file states them."""
    return _modules_of(list(_read_weights(source, hub)), _peft_config(source, hub))


def attach(model: PreTrainedModel, source: str, hub: HubOptions) -> "PeftModel":
    """Put the adapter on the model, unmerged. Refuse one with a weight that finds no place, which peft would drop."""
    from peft import PeftModel, set_peft_model_state_dict

    mapping = key_mapping(model)
    weights = _read_weights(source, hub, mapping)
    copies = stock_modules(model) if stored_fields(source, hub) else {}
    _fit_tables(model, weights)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(unexpected adapter keys|(rank|alpha)_pattern keys)")
            adapted = PeftModel.from_pretrained(model, source, key_mapping=mapping or None, **hub)
            # Only peft knows where a weight goes: it joins the LoRAs of single experts, for one.
            left_over = set_peft_model_state_dict(adapted, weights).unexpected_keys
    except (ValueError, RuntimeError, KeyError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(f"The adapter {source} does not fit its base: {' '.join(str(error).split())[:300]}") from error
    if unknown := sorted(_modules_of(left_over, _peft_config(source, hub)) - copies.keys()):
        raise InputError(f"The adapter {source} was made for another model: it adapts {unknown[0]}.")
    return adapted


def merge(model: PreTrainedModel, source: str, hub: HubOptions) -> PreTrainedModel:
    """Add an adapter's update to the model's weights, in the type that they have."""
    adapted = attach(model, source, hub)
    try:
        merged = separate_weights(adapted).merge_and_unload()
    except (NotImplementedError, AttributeError) as error:  # such as a tuned prompt
        kind = _peft_config(source, hub).get("peft_type")
        raise UnsupportedError(f"peft cannot merge the adapter {source} ({kind}). Load it with peft.") from error
    head, table = merged.get_output_embeddings(), merged.get_input_embeddings()
    if head is not None and not _is_same(head.weight, table.weight):  # one of them was trained in full
        merged.config.tie_word_embeddings = False
    return merged.requires_grad_()


def ready_to_merge(adapted: "PeftModel") -> "PeftModel":
    """Prepare a model so that merging its adapter changes no logit. This may change the model that is given.

    Half-precision weights become float32. An update is often smaller than their spacing, and would round away.
    """
    adapted = separate_weights(adapted)
    if adapted.dtype.itemsize < 4:
        adapted.float()
        adapted.config.dtype = torch.float32
    return adapted


def separate_weights(adapted: "PeftModel") -> "PeftModel":
    """Give each adapted layer a plain weight of its own: dequantise the base, and untie an adapted head or table."""
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    note_training(adapted.get_base_model())  # while its weights still have the form that it knows them in
    if is_quantised(adapted):  # rounding the merged weights to 4 or 8 bits would lose most of the update
        config, name = adapted.active_peft_config, adapted.active_adapter
        weights = get_peft_model_state_dict(adapted, adapter_name=name, save_embedding_layers=False)
        plain = adapted.unload().dequantize()
        save_as_published(plain)  # transformers 5.17 would try to undo its reading of the packed weights
        adapted = get_peft_model(plain, config, name)
        set_peft_model_state_dict(adapted, weights, name)
    ends = adapted.get_output_embeddings(), adapted.get_input_embeddings()
    if ends[0] is not None and any(hasattr(end, "base_layer") for end in ends):
        head, table = (getattr(end, "base_layer", end) for end in ends)
        if head.weight is table.weight:  # or merging into the one would change the other
            _untie(adapted, head)
    return adapted


@contextlib.contextmanager
def ignoring_stock_copies(is_ours: bool) -> Iterator[None]:
    """Silence peft's warning about the weights that one of our adapters holds only for the stock model."""
    with warnings.catch_warnings():
        if is_ours:
            warnings.filterwarnings("ignore", "Found unexpected adapter keys|The following (rank|alpha)_pattern keys")
        yield


def _peft_config(source: str, hub: HubOptions) -> Fields:
    return read_json(Path(str(files.find(source, CONFIG, hub))))


def _read_weights(source: str, hub: HubOptions, mapping: dict[str, str] | None = None) -> dict[str, Tensor]:
    from peft import load_peft_weights

    if Path(source).is_dir() and not any(files.find(source, name, hub) for name in (WEIGHTS, "adapter_model.bin")):
        raise InputError(f"The adapter {source} has no {WEIGHTS}.")  # peft would look for it on the Hub
    try:
        return load_peft_weights(source, device="cpu", key_mapping=mapping, **hub)
    except SafetensorError as error:
        raise InputError(f"The weights of the adapter {source} are damaged or incomplete: {error}") from error


def _modules_of(keys: list[str], config: Fields) -> set[str]:
    """The modules that these keys of an adapter's weights belong to."""
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    mark = f".{PEFT_TYPE_TO_PREFIX_MAPPING.get(config.get('peft_type'), 'lora_')}"
    names = {key.removeprefix(PREFIX).partition(mark)[0] for key in keys if mark in key}
    return {name.replace(".base_layer", "") for name in names}  # peft wraps experts once for each of their weights


def _fit_tables(model: PreTrainedModel, weights: dict[str, Tensor]) -> None:
    """Resize the embeddings, and untie the head, if the adapter brings its own that need it."""
    names = {module: name for name, module in model.named_modules()}

    def stored(module: nn.Module | None) -> Tensor | None:
        keys = [f"{PREFIX}{names.get(module)}.{key}" for key in ("weight", "base_layer.weight")]
        return next((weights[key] for key in keys if key in weights), None)

    table, head = stored(model.get_input_embeddings()), stored(model.get_output_embeddings())
    if table is not None and len(table) != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(table), mean_resizing=False)
    own_table, own_head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = own_head is not None and own_head.weight is own_table.weight
    if is_tied and head is not None and not _is_same(head, own_table.weight if table is None else table):
        _untie(model, own_head)


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one is other or torch.equal(one, other.to(one))


def _untie(model: PreTrainedModel, head: nn.Linear) -> None:
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    model.config.tie_word_embeddings = False
