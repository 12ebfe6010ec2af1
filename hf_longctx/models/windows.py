"""Gives some of a model's layers a window. Like an extension, this only rewrites config fields."""

import contextlib
import copy
from collections.abc import Iterable, Iterator

from hf_longctx.messages import InputError
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension import Fields, is_trained, original_fields

SINKS = 10
_CONTEXT_PER_WINDOW = 16
_NO_WINDOWS: Fields = {"sliding_window": None, "window_layers": None, "sink_tokens": 0, "window_rope": None}


def window_fields(config: BackboneConfig, window: int | None, sinks: int | None, original_rope: bool) -> Fields:
    """The config fields that describe the windows. A model has one kind of window, so any that it has are kept."""
    if config.full_attention_layers != config.attention_layers:
        if window not in (None, config.sliding_window) or sinks not in (None, config.sink_tokens):
            raise InputError(
                f"This model has windows of {config.sliding_window:,} tokens with {config.sink_tokens} sinks already, "
                "and further ones must be the same. Leave out window and sinks."
            )
        return {name: getattr(config, name) for name in ("sliding_window", "sink_tokens", "window_rope")}

    rope, trained = _trained_positions(config)
    window = min(max(config.context_length // _CONTEXT_PER_WINDOW, 1), trained) if window is None else window
    if config.use_rope and original_rope and window > trained:
        raise InputError(f"The window must not exceed the {trained:,} tokens that the model was trained to.")
    return {
        "sliding_window": window,
        "sink_tokens": SINKS if sinks is None else sinks,
        "window_rope": rope if config.use_rope and original_rope else None,
    }


def _trained_positions(config: BackboneConfig) -> tuple[Fields, int]:
    """The RoPE and the length that the weights were last trained with."""
    if is_trained(config) and not config.self_extend:
        rope, length = config.rope, config.context_length
    else:
        rope, length = (original_fields(config)[name] for name in ("rope_parameters", "max_position_embeddings"))
    if rope["rope_type"] in ("dynamic", "longrope"):  # a window keeps the frequencies of short inputs
        length = min(length, config.rope_fixed_up_to or length)
    return rope, length


def set_windows(config: BackboneConfig, layers: Iterable[int], fields: Fields) -> BackboneConfig:
    """Let just these layers have the window of `fields`. Changes the config in place, and returns it."""
    _update(config, fields | {"window_layers": sorted(layers)})
    return config


@contextlib.contextmanager
def windows_lifted(config: BackboneConfig) -> Iterator[None]:
    """Give every layer full attention for a training that fits all of them to the config's RoPE.

    The windows then come back, and have that RoPE. Those that a checkpoint was pretrained with stay throughout.
    """
    if config.window_layers is None or not (config.window_rope or config.sink_tokens):
        yield
        return
    fields = {name: getattr(config, name) for name in _NO_WINDOWS}
    _update(config, _NO_WINDOWS)
    try:
        yield
        fields["window_rope"] = fields["window_rope"] and config.rope
    finally:
        _update(config, fields)


def _update(config: BackboneConfig, fields: Fields) -> None:
    config.update(copy.deepcopy(fields))
    if config.extension:  # a later extension starts from these, and so keeps the windows
        config.extension = config.extension | {"original": config.extension["original"] | copy.deepcopy(fields)}
