"""Saves, opens and merges peft adapters. peft records only the base model's name, so we add a file of our own."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_longctx.checkpoints import files
from hf_longctx.checkpoints.adapters.stock_adapter import PREFIX, key_mapping, stock_modules, write_stock_form
from hf_longctx.checkpoints.families.family import Fields
from hf_longctx.checkpoints.files import HubOptions
from hf_longctx.hub.folder import CARD, read_json, write_card
from hf_longctx.messages import InputError, UnsupportedError, say_once
from hf_longctx.models.config import FORMAT_VERSION, BackboneConfig
from hf_longctx.models.extension import CHANGED_FIELDS, TRAINED_LENGTH, set_fields
from hf_longctx.models.internals import save_as_published
from hf_longctx.models.publishing import Pushing, facts_of
from hf_longctx.outputs.whole import write_json

if TYPE_CHECKING:
    from peft import PeftModel

OUR_FILE = "longctx_adapter.json"  # the config fields of the extension, the history, and the base's quantisation


@contextlib.contextmanager
def saving_adapter(model: "PeftModel", folder: Path) -> Iterator[None]:
    """Wrap peft's save, and add our file and our card. peft would write local paths into any card that is there."""
    card = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    try:
        yield
    finally:
        if folder.is_dir():
            (folder / CARD).write_bytes(card)
    if not isinstance(model, Pushing):  # a plain peft model, which resumes only from weights under our names
        write_stock_form(model, folder, keep_ours=True)
    fields = {name: getattr(model.config, name) for name in ("format_version", "extension", "history", *CHANGED_FIELDS)}
    if hasattr(model.config, TRAINED_LENGTH):
        fields[TRAINED_LENGTH] = getattr(model.config, TRAINED_LENGTH)
    if _is_quantised(model):
        fields["quantization_config"] = model.config.to_dict()["quantization_config"]
    write_json(folder / OUR_FILE, fields)
    write_card(folder, facts_of(model))


def base_of(source: str, hub: HubOptions) -> str | None:
    """The name of the base model, if `source` holds an adapter and no model."""
    files.check_source(source)
    try:
        path = None if files.find(source, "config.json", hub) else files.find(source, "adapter_config.json", hub)
    except OSError:  # reading its config says why
        return None
    if path and not (base := read_json(Path(path)).get("base_model_name_or_path")):
        raise InputError(f"The adapter {source} names no base model. Load it with peft, onto the model it is for.")
    return base if path else None


def stored_fields(source: str, hub: HubOptions) -> Fields:
    """The contents of our file beside the adapter. They are empty if peft alone saved it."""
    fields = read_json(Path(path)) if (path := files.find(source, OUR_FILE, hub)) else {}
    if fields.pop("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"The adapter {source} has a newer format than this hf_longctx reads. Upgrade hf_longctx.")
    return fields


def restore_extension(config: BackboneConfig, source: str, hub: HubOptions) -> BackboneConfig:
    """Extend the base model's config as it was extended when the adapter was saved."""
    if not (fields := stored_fields(source, hub)):
        say_once(f"{source} has no {OUR_FILE}, so the context is its base model's. Repeat any extend_context.")
    set_fields(config, {name: value for name, value in fields.items() if name != "quantization_config"})
    return config


def read_weights(source: str, hub: HubOptions, mapping: dict[str, str] | None = None) -> dict[str, Tensor]:
    from peft import load_peft_weights

    return load_peft_weights(source, device="cpu", key_mapping=mapping, **hub)


def unknown_modules(model: PreTrainedModel, weights: dict[str, Tensor]) -> set[str]:
    """The modules that the weights adapt and that the model does not have. peft would only warn of them."""
    adapted = {key.removeprefix(PREFIX).partition(".lora_")[0] for key in weights if ".lora_" in key}
    adapted = {name.replace(".base_layer", "") for name in adapted}  # peft wraps experts once for each of their weights
    return adapted - {name for name, _ in model.named_modules()}


@contextlib.contextmanager
def ignoring_stock_copies(is_ours: bool) -> Iterator[None]:
    """Silence peft's warning about the weights that one of our adapters holds only for the stock model."""
    with warnings.catch_warnings():
        if is_ours:
            warnings.filterwarnings("ignore", "Found unexpected adapter keys|The following (rank|alpha)_pattern keys")
        yield


def attach(model: PreTrainedModel, source: str, hub: HubOptions) -> "PeftModel":
    """Put the adapter on the model, unmerged. The embeddings grow first if tokens were added for its training."""
    from peft import PeftModel

    mapping = key_mapping(model)
    weights = read_weights(source, hub, mapping)
    copies = stock_modules(model) if stored_fields(source, hub) else {}
    if unknown := sorted(unknown_modules(model, weights) - copies.keys()):
        raise UnsupportedError(f"The adapter {source} was made for another model: it adapts {unknown[0]}.")
    table = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for key, weight in weights.items():
        is_table = f"{table}." in key and ".lora_" not in key and key.endswith(".weight")
        if is_table and len(weight) != model.config.vocab_size:
            model.resize_token_embeddings(len(weight), mean_resizing=False)
    with ignoring_stock_copies(bool(copies)):
        return PeftModel.from_pretrained(model, source, key_mapping=mapping or None, **hub)


def ready_to_merge(adapted: "PeftModel") -> "PeftModel":
    """Prepare a model so that merging its adapter changes no logit. This may change the model that is given."""
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    if _is_quantised(adapted):  # rounding the merged weights to 4 or 8 bits would lose most of the update
        config, name = adapted.active_peft_config, adapted.active_adapter
        weights = get_peft_model_state_dict(adapted, adapter_name=name, save_embedding_layers=False)
        plain = adapted.unload().dequantize()
        save_as_published(plain)  # transformers 5.17 would try to undo its reading of the packed weights
        adapted = get_peft_model(plain, config, name)
        set_peft_model_state_dict(adapted, weights, name)
    head = getattr(adapted.get_output_embeddings(), "base_layer", None)
    if head is not None and head.weight is adapted.get_input_embeddings().weight:  # or the embeddings would change too
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        adapted.config.tie_word_embeddings = False
    return adapted


def merge(model: PreTrainedModel, source: str, hub: HubOptions) -> PreTrainedModel:
    """Add a LoRA adapter's update to the model's weights."""
    kind = read_json(Path(str(files.find(source, "adapter_config.json", hub)))).get("peft_type")
    if kind != "LORA":
        raise UnsupportedError(f"The adapter {source} is {kind}, and only LoRA can be merged. Load it with peft.")
    return ready_to_merge(attach(model, source, hub)).merge_and_unload().requires_grad_()


def _is_quantised(model: "PeftModel") -> bool:
    return getattr(model, "quantization_method", None) == "bitsandbytes"
