"""What `config.extension` records: the method, the fields that it replaced, and whether it has been trained since."""

import contextlib
import copy
from collections.abc import Iterator

from transformers import PreTrainedConfig, PreTrainedModel

from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension.fingerprint import fingerprint, has_changed
from hf_longctx.models.extension.methods import Fields, methods_with

CHANGED_FIELDS = (
    "max_position_embeddings",
    "rope_parameters",
    "sliding_window",
    "window_layers",
    "sink_tokens",
    "window_rope",
    "self_extend",
)


def extension_fields(config: BackboneConfig) -> Fields:
    """A copy of all that an extension changes, to put back later."""
    return copy.deepcopy({name: getattr(config, name) for name in ("extension", *CHANGED_FIELDS)})


def set_fields(config: BackboneConfig, fields: Fields) -> None:
    """Set those of the fields that differ. A stock config so stores none that its family does not have."""
    config.update({name: value for name, value in fields.items() if getattr(config, name, None) != value})


@contextlib.contextmanager
def fields_set(config: BackboneConfig, fields: Fields) -> Iterator[None]:
    """Give the config other fields of extension for a block."""
    present = extension_fields(config)
    set_fields(config, fields)
    try:
        yield
    finally:
        set_fields(config, present)


def original_fields(config: BackboneConfig) -> Fields:
    """The fields that an extension changes, as they were before the present one."""
    fields = config.extension["original"] if config.extension else {n: getattr(config, n) for n in CHANGED_FIELDS}
    return {"self_extend": None, "window_rope": None} | copy.deepcopy(fields)  # older records lack these


def note_training(model: PreTrainedModel) -> None:
    """Mark the model's extension as trained if its weights have changed since it was made, by whatever trainer."""
    record = getattr(model.config, "extension", None)
    if not record or record.get("trained"):
        return
    then, now = record.get("weights"), fingerprint(model)
    if then is None:
        model.config.extension = record | {"weights": now}
    elif has_changed(then, now):
        model.config.extension = {name: record[name] for name in record if name != "weights"} | {"trained": True}


def is_trained(config: BackboneConfig) -> bool:
    """Whether the weights were trained under the config's extension.

    The history answers for weights that `note_training` cannot read, and for a stage that is only planned.
    """
    if not config.extension:
        return False
    runs = (config.history or {}).get("runs", [])
    last = runs[-1]["extension"] if runs else None
    in_last_run = last is not None and all(last["parameters"].get(name) == value for name, value in config.rope.items())
    return bool(config.extension.get("trained")) or in_last_run


def has_learnt_rope(config: BackboneConfig) -> bool:
    """Whether the extension changed RoPE's frequencies, and the weights were trained under them."""
    return _changes_rope(config) and is_trained(config)


def awaits_training(config: BackboneConfig) -> bool:
    """Whether the extension changed RoPE's frequencies, and the weights have yet to be trained under them."""
    return _changes_rope(config) and not is_trained(config)


def _changes_rope(config: BackboneConfig) -> bool:
    return config.extension is not None and config.extension["method"] not in methods_with("window", "groups")


def as_trained(model: PreTrainedModel | BackboneConfig) -> BackboneConfig:
    """A copy of a model's config, or of a config, without an extension whose RoPE the weights have not learnt."""
    if not isinstance(model, PreTrainedConfig):
        note_training(model)
        return as_trained(model.config)
    config = copy.deepcopy(model)
    if config.extension and not has_learnt_rope(config):
        set_fields(config, original_fields(config) | {"extension": None})
    return config
