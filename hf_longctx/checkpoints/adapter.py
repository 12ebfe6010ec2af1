"""LoRA adapters. peft records only the base model's name, so the context extension is stored beside its files."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from hf_longctx.checkpoints import files
from hf_longctx.hub.folder import CARD, write_card
from hf_longctx.messages import InputError, UnsupportedError, say_once
from hf_longctx.models.config import FORMAT_VERSION, BackboneConfig
from hf_longctx.models.extension import CHANGED_FIELDS
from hf_longctx.models.publishing import facts_of

_FILE = "longctx_adapter.json"


@contextlib.contextmanager
def saving_adapter(model: Any, folder: Path) -> Iterator[None]:
    """Goes around peft's save, which would write its own card, with local paths, into any that is there."""
    card = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    try:
        yield
    finally:
        if folder.is_dir():
            (folder / CARD).write_bytes(card)
    fields = {name: getattr(model.config, name) for name in ("format_version", "extension", "history", *CHANGED_FIELDS)}
    (folder / _FILE).write_text(json.dumps(fields, indent=2), encoding="utf-8")
    write_card(folder, facts_of(model))


def base_of(source: str, hub: dict[str, Any]) -> str | None:
    """The name of the base model, if `source` holds an adapter and no model."""
    files.check_source(source)
    try:
        path = None if files.find(source, "config.json", hub) else files.find(source, "adapter_config.json", hub)
    except OSError:  # reading its config says why
        return None
    if path and not (base := json.loads(Path(path).read_bytes()).get("base_model_name_or_path")):
        raise InputError(
            f"The adapter {source} names no base model. Load it with peft, onto the model it was made for."
        )
    return base if path else None


def restore_extension(config: BackboneConfig, source: str, hub: dict[str, Any]) -> BackboneConfig:
    if not (path := files.find(source, _FILE, hub)):
        say_once(
            f"{source} has no {_FILE}, so the context is its base model's. Repeat any extend_context of its training."
        )
        return config
    fields = json.loads(Path(path).read_bytes())
    if fields.pop("format_version") > FORMAT_VERSION:
        raise InputError(f"The adapter {source} has a newer format than this hf_longctx reads. Upgrade hf_longctx.")
    config.update(fields)
    return config


def weights_of(source: str, hub: dict[str, Any]) -> dict[str, Any]:
    from peft import load_peft_weights

    return load_peft_weights(source, device="cpu", **hub)


def foreign_key(model: Any, weights: dict[str, Any]) -> str | None:
    """One of the adapter's weights that is for no module of this model. peft would pass over it with a warning."""
    modules = {name for name, _ in model.named_modules()}
    for key in weights:
        if ".lora_" in key and key.removeprefix("base_model.model.").partition(".lora_")[0] not in modules:
            return key
    return None


def attached(model: Any, source: str, hub: dict[str, Any]) -> Any:
    from peft import PeftModel

    weights = weights_of(source, hub)
    if key := foreign_key(model, weights):
        raise UnsupportedError(f"The adapter {source} was made for another model: it has {key}. Merge it there first.")
    for key, weight in weights.items():
        is_table = ".embed_tokens." in key and ".lora_" not in key and key.endswith(".weight")
        if is_table and len(weight) != model.config.vocab_size:  # tokens were added for its training
            model.resize_token_embeddings(len(weight), mean_resizing=False)
    return PeftModel.from_pretrained(model, source, **hub)


def untie_adapted_head(adapted: Any) -> None:
    """Before a merge, which would otherwise add the head's update to the embeddings too."""
    head = getattr(adapted.get_output_embeddings(), "base_layer", None)
    if head is not None and head.weight is adapted.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
        adapted.config.tie_word_embeddings = False


def merged(model: Any, source: str, hub: dict[str, Any]) -> Any:
    kind = json.loads(Path(str(files.find(source, "adapter_config.json", hub))).read_bytes()).get("peft_type")
    if kind != "LORA":
        raise UnsupportedError(
            f"The adapter {source} is of the kind {kind}, and only LoRA is merged. Load it with peft."
        )
    adapted = attached(model, source, hub)
    restore_extension(model.config, source, hub)
    untie_adapted_head(adapted)
    return adapted.merge_and_unload().requires_grad_()
