"""Adds to a saved adapter what peft leaves out: the extension, an earlier adapter, and changed weights of the base."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.checkpoints.adapters.origin import Origin, changed_weights, is_plain, origin_of
from hf_longctx.checkpoints.adapters.stock_adapter import CONFIG, PREFIX, WEIGHTS, write_stock_form
from hf_longctx.checkpoints.quantised import is_quantised
from hf_longctx.hub.folder import CARD, read_json, write_card
from hf_longctx.integrations.peft import AFTER_ADAPTER_SAVE
from hf_longctx.messages import InputError
from hf_longctx.models.extension import CHANGED_FIELDS, TRAINED_LENGTH
from hf_longctx.models.publishing import Pushing, facts_of
from hf_longctx.outputs.whole import whole_file, write_bytes, write_json

if TYPE_CHECKING:
    from peft import PeftModel

OUR_FILE = "longctx_adapter.json"  # the config fields of the extension, the history, and the base's quantisation
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of peft's init_lora_weights
_writes_stock_form = ContextVar("writes_stock_form", default=False)  # whether the model that is being saved does


@contextlib.contextmanager
def saving_adapter(model: "PeftModel", folder: Path) -> Iterator[None]:
    """Wrap peft's save, and add our card. peft would write local paths into any card that is there."""
    card = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    token = _writes_stock_form.set(isinstance(model, Pushing))
    try:
        yield
    finally:
        _writes_stock_form.reset(token)
        if folder.is_dir():
            write_bytes(folder / CARD, card)
    write_card(folder, facts_of(model))


def complete_adapter(model: PreTrainedModel, folder: Path) -> None:
    """Run after every save of an adapter on one of our models, by peft, TRL or us. `model` is the one inside peft's."""
    fields = {name: getattr(model.config, name) for name in ("format_version", "extension", "history", *CHANGED_FIELDS)}
    if hasattr(model.config, TRAINED_LENGTH):
        fields[TRAINED_LENGTH] = getattr(model.config, TRAINED_LENGTH)
    if is_quantised(model):
        fields["quantization_config"] = model.config.to_dict()["quantization_config"]
    write_json(folder / OUR_FILE, fields)
    if origin := origin_of(model):
        _state_base(model, origin, folder)
    if not _writes_stock_form.get() and list(model.peft_config) == ["default"]:
        write_stock_form(model, folder, keep_ours=True)  # a plain peft model resumes only from weights under our names


AFTER_ADAPTER_SAVE.append(complete_adapter)


def _state_base(model: PreTrainedModel, opened_from: Origin, folder: Path) -> None:
    """Name the checkpoint that the adapter goes on, and store the weights in which the model differs from that."""
    origin, config = opened_from.apart_from(folder), read_json(folder / CONFIG)
    if opened_from.base:  # peft has named the base of the earlier adapter
        config["base_model_name_or_path"] = origin.name
    if origin.revision and config["base_model_name_or_path"] == origin.name:
        config["revision"] = origin.revision
    write_json(folder / CONFIG, config)

    if not (changed := _to_store(model, origin)):
        return
    if not (folder / WEIGHTS).is_file() or not all(map(is_plain, changed.values())):
        raise InputError(
            f"This adapter's base is no longer {origin.name or 'a saved model'}, and cannot be stored with it. Save "
            "the base with save_pretrained, and open that folder before you add an adapter."
        )
    # peft loads any weight of the base that it finds among an adapter's.
    weights = {f"{PREFIX}{name}": weight.detach().to("cpu", copy=True).contiguous() for name, weight in changed.items()}
    with whole_file(folder / WEIGHTS) as part:
        save_file(weights | load_file(folder / WEIGHTS), part, {"format": "pt"})


def _to_store(model: PreTrainedModel, origin: Origin) -> dict[str, Tensor]:
    """The changed weights, without those that peft has replaced with a copy or has changed itself."""
    moves_weights = any(
        getattr(c, "init_lora_weights", True) not in _LEAVE_THE_BASE for c in model.peft_config.values()
    )
    changed_by_peft = tuple(
        f"{name}.base_layer."
        for name, module in model.named_modules()
        if hasattr(module, "merged_adapters") and (module.merged_adapters or moves_weights)
    )
    return {
        name: weight
        for name, weight in changed_weights(model, origin).items()
        if ".original_module." not in name and not name.startswith(changed_by_peft)
    }
