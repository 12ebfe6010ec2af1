"""`extend_context`: finds the fields that a method changes in a model's config, and sets them."""

import copy
import dataclasses
from typing import Any, TypeVar

from transformers import PreTrainedConfig

from hf_longctx.messages import InputError, say_once, unknown
from hf_longctx.models import features
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.extension.further import scaled_further
from hf_longctx.models.extension.methods import METHODS, TRAINED_LENGTH, Fields, check_parameters, methods_with
from hf_longctx.models.extension.record import (
    extension_fields,
    has_learnt_rope,
    note_training,
    original_fields,
    set_fields,
)
from hf_longctx.models.extension.start import make_plan, trained_reach, trained_rope, window_everywhere
from hf_longctx.models.extension.stock_form import in_stock_form

Model = TypeVar("Model")
Extension = dict[str, Any]  # the arguments of `extend_context`

_COUNTS_FROM_UNSCALED = {"factor", "long_factor"}


def extend_context(model: Model, max_length: int, method: str = "yarn", **params: object) -> Model:
    """Let `model` read `max_length` tokens. Changes the model and its config in place, and returns the model.

    `model` may also be a config, or a PEFT model around one of ours. The extension starts from the RoPE and the length
    that the weights were last trained with, and replaces one that was never trained. docs/guides/extending.md lists the
    methods and their parameters. Every method also takes `original_max_position_embeddings`, for a checkpoint whose
    config misstates its trained length.
    """
    set_extension(model, max_length, method, **params)
    if not isinstance(model, PreTrainedConfig):
        say_once(
            "Until it is trained, an extended model may lose much of its recall, even where its perplexity looks "
            "sound. Measure it with `hf-longctx eval recall`, and mend it with `train --objective recall`."
        )
    return model


def set_extension(model: Model, max_length: int, method: str = "yarn", **params: object) -> Model:
    """`extend_context` without its notice, for callers that go on to train or to measure the model."""
    loaded: Any = None if isinstance(model, PreTrainedConfig) else model
    config: Any = model if loaded is None else getattr(model, "config", None)
    params = {name: value for name, value in params.items() if value is not None}
    _check_method(config, method, params)
    if loaded is not None:
        note_training(loaded)

    start, is_stock_model = _start(config), hasattr(loaded, "prove_rope")
    if is_stock_model and not params and not loaded.rotates_in_full_attention():
        say_once(
            f"{config.model_type} has RoPE only within its windows, so it needs no {method}. Only its length grows."
        )
        method, params = "abf", {"rope_theta": trained_rope(start)["rope_theta"]}

    original, changes = original_fields(start), _changes(start, max_length, method, dict(params))
    before = extension_fields(config) | {name: getattr(config, name) for name in changes}
    set_fields(config, copy.deepcopy(original) | changes)
    config.extension = {"method": method, "max_length": max_length, "original": original}
    try:
        if is_stock_model:
            loaded.prove_rope(slower_than=None if params else original)
    except InputError:
        set_fields(config, before)
        raise
    if loaded is not None:
        note_training(loaded)
    return model


def untrained_method(config: BackboneConfig, stock: bool = False) -> str:
    """The method that keeps most recall if nothing is trained afterwards. With `stock`, it is one that servers read."""
    if stock or not features.supports(config, "self_extend") or not config.uses_rope:
        return "yarn"
    start = _start(config)
    if window_everywhere(start) and original_fields(start)["sink_tokens"]:
        return "lm_infinite"
    if window_everywhere(start) and len(config.attention_layers) < config.num_hidden_layers:
        return "sliding_window"  # its recurrent layers carry what lies further back
    return "yarn" if trained_rope(start)["rope_type"] in ("dynamic", "longrope") else "self_extend"


def _start(config: BackboneConfig) -> BackboneConfig:
    """A copy of the config, whose `original_fields` are what a new extension builds on."""
    start = copy.deepcopy(config)
    if has_learnt_rope(config) and config.rope["rope_type"] != "dynamic":  # which keeps the earlier frequencies
        start.extension = None
    return start


def _check_method(config: BackboneConfig, method: str, params: Fields) -> None:
    features.require(config, "extension", "extend_context")
    if method not in METHODS:
        raise unknown("extension method", method, METHODS)
    if method in methods_with("window"):
        features.require(config, "windows", method)
    if method in methods_with("groups"):
        features.require(config, "self_extend", method)
    if not config.attention_layers:
        raise InputError("This model has no attention layer, so no length limit to extend. Train it on longer rows.")
    if not config.use_rope and not features.supports(config, "windows"):
        raise InputError("This model's full attention has no RoPE, so no length limit. Train it on longer rows.")
    if not config.use_rope and method not in methods_with("window"):
        raise InputError(f"This model's attention has no RoPE to scale. Use {' or '.join(methods_with('window'))}.")
    check_parameters(method, params)


def _changes(config: BackboneConfig, max_length: int, method: str, params: Fields) -> Fields:
    """The fields that the method changes, from what they were before the config's extension."""
    stated = params.pop(TRAINED_LENGTH, None)
    plan, effect = make_plan(config, max_length, stated or trained_reach(config)), METHODS[method].effect
    changes: Fields = {"max_position_embeddings": max_length}
    if effect == "window":  # no layer is to see further than it was taught
        params.setdefault("sliding_window", min(original_fields(config)["sliding_window"] or plan.length, plan.length))
        return changes | METHODS[method](**params).changes(plan)

    changes |= _without_narrow_window(config, max_length)
    rope = trained_rope(config)
    if effect == "groups":
        if (kind := rope["rope_type"]) in ("dynamic", "longrope"):
            raise InputError(
                f"self_extend needs fixed RoPE frequencies, and this model's {kind} changes them with length."
            )
        return changes | METHODS[method](**params).changes(plan)

    starts_again = stated or params.keys() & _COUNTS_FROM_UNSCALED
    if rope["rope_type"] == "proportional":  # it also says which features turn, so nothing may take its place
        changes["rope_parameters"] = scaled_further({"factor": 1.0} | rope, plan, method, params, like="linear")
    elif rope["rope_type"] not in ("default", "dynamic") and not starts_again:
        changes["rope_parameters"] = scaled_further(rope, plan, method, params)
    else:
        plan = make_plan(config, max_length, stated) if starts_again else plan
        changes |= METHODS[method](**_trained_parameters(rope, method, params) | params).changes(plan)
        if "rope_parameters" in changes:
            changes["rope_parameters"] = _kept_fields(config, rope, method) | changes["rope_parameters"]
    return changes if features.supports(config, "layers") else in_stock_form(config, changes)


def _without_narrow_window(config: BackboneConfig, max_length: int) -> Fields:
    """Lift a window that every layer has, since no new position would count under it."""
    window, original = window_everywhere(config), original_fields(config)
    if window is None or window >= max_length:
        return {}
    if original["sink_tokens"] or original["window_rope"]:
        raise InputError("Every layer of this model has a window with sinks or its own RoPE. Use lm_infinite.")
    say_once(
        f"Every layer of this model has a window of {window:,} tokens, so the extension starts there and lifts it."
    )
    if features.supports(config, "windows"):
        return {"sliding_window": None, "window_layers": None}
    return {"sliding_window": max_length}  # a stock class chose its kind of mask when it was built


def _trained_parameters(rope: Fields, method: str, params: Fields) -> Fields:
    """If the model was trained under this very method, the parameters that it had, apart from how far it scales."""
    if rope["rope_type"] != method:
        return {}
    names = {field.name for field in dataclasses.fields(METHODS[method])}
    if "factor" not in params or params["factor"] != rope.get("factor"):
        names -= _COUNTS_FROM_UNSCALED
    return {name: rope[name] for name in names if rope.get(name) is not None}


def _kept_fields(config: BackboneConfig, rope: Fields, method: str) -> Fields:
    """The fields of the trained RoPE that no method sets. A stock family's layers may read any of them."""
    replaced = {"type", *(field.name for kind in METHODS.values() for field in dataclasses.fields(kind))}
    kept = {name: value for name, value in rope.items() if name not in replaced}
    if features.supports(config, "layers") and rope["rope_type"] != method:
        return {name: kept[name] for name in kept.keys() & {"partial_rotary_factor"}}
    return kept
