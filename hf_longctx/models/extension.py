"""Context extension. A method only rewrites config fields: the layers read them on every pass."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hf_longctx.messages import InputError, say_once, unknown
from hf_longctx.models.config import BackboneConfig

Model = TypeVar("Model")
Fields = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """What a method starts from: the model as it was trained, and the length to reach."""

    length: int
    max_length: int
    theta: float
    dim: int  # rotated features of a head

    @property
    def factor(self) -> float:
        return self.max_length / self.length

    def rope(self, rope_type: str, **parameters: Any) -> Fields:
        given = {name: value for name, value in parameters.items() if value is not None}
        if rope_type in ("yarn", "llama3", "longrope"):
            given["original_max_position_embeddings"] = self.length
        if rope_type != "default":
            given["factor"] = float(given.get("factor", self.factor))
        return {"rope_parameters": {"rope_type": rope_type, "rope_theta": self.theta, **given}}


def _abf(plan: Plan, rope_theta: float | None = None) -> Fields:
    # The default passes through the published choice: 10,000 → 500,000 for four times the length.
    return plan.rope("default", rope_theta=float(rope_theta or round(plan.theta * plan.factor ** math.log(50, 4))))


def _linear(plan: Plan, factor: float | None = None) -> Fields:
    return plan.rope("linear", factor=factor)


def _ntk(plan: Plan, factor: float | None = None) -> Fields:
    return plan.rope("default", rope_theta=plan.theta * (factor or plan.factor) ** (plan.dim / max(plan.dim - 2, 1)))


def _dynamic(plan: Plan, factor: float | None = None) -> Fields:
    # As in transformers, the scaling begins at max_position_embeddings.
    return plan.rope("dynamic", factor=factor) | {"max_position_embeddings": plan.length}


def _yarn(
    plan: Plan,
    factor: float | None = None,
    attention_factor: float | None = None,
    beta_fast: float | None = None,
    beta_slow: float | None = None,
) -> Fields:
    if (beta_fast or 32) < (beta_slow or 1):
        raise InputError("beta_fast must be at least beta_slow.")
    return plan.rope("yarn", factor=factor, attention_factor=attention_factor, beta_fast=beta_fast, beta_slow=beta_slow)


def _llama3(
    plan: Plan, factor: float | None = None, low_freq_factor: float = 1.0, high_freq_factor: float = 4.0
) -> Fields:
    if high_freq_factor <= low_freq_factor:
        raise InputError("high_freq_factor must exceed low_freq_factor.")
    return plan.rope("llama3", factor=factor, low_freq_factor=low_freq_factor, high_freq_factor=high_freq_factor)


def _longrope(
    plan: Plan,
    short_factor: Sequence[float] | None = None,
    long_factor: Sequence[float] | None = None,
    factor: float | None = None,
    attention_factor: float | None = None,
) -> Fields:
    pairs = plan.dim // 2
    short = [1.0] * pairs if short_factor is None else [float(f) for f in short_factor]
    long = ramp_factors(plan) if long_factor is None else [float(f) for f in long_factor]
    if len(short) != pairs or len(long) != pairs:
        raise InputError(f"short_factor and long_factor each need {pairs} numbers: one per rotated pair of a head.")
    return plan.rope("longrope", short_factor=short, long_factor=long, factor=factor, attention_factor=attention_factor)


def ramp_factors(plan: Plan) -> list[float]:
    """YaRN as a divisor per pair: 1 for pairs that turn 32 times in the trained length, the factor from once."""
    fast, slow = (plan.dim * math.log(plan.length / (2 * math.pi * n), plan.theta) / 2 for n in (32, 1))
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), plan.dim - 1)
    ramps = [min(max((pair - low) / max(high - low, 1e-3), 0), 1) for pair in range(plan.dim // 2)]
    return [1 / (1 - ramp + ramp / plan.factor) for ramp in ramps]


def _sliding_window(plan: Plan, sliding_window: int | None = None) -> Fields:
    return {"sliding_window": sliding_window, "window_layers": None}


def _lm_infinite(plan: Plan, sliding_window: int | None = None, sink_tokens: int = 10) -> Fields:
    return _sliding_window(plan, sliding_window) | {"sink_tokens": sink_tokens}


def _self_extend(plan: Plan, neighbor_window: int | None = None, group_size: int | None = None) -> Fields:
    near = neighbor_window or max(plan.length // 4, 1)
    if near >= plan.length:
        raise InputError(f"neighbor_window must be below the trained length, {plan.length:,}.")
    # By default far keys take two thirds of the distances beyond the neighbours. The longest were seldom trained.
    group = group_size or max(math.ceil(1.5 * (plan.max_length - near) / (plan.length - near)), 1)
    if (reach := (plan.length - near) * group + near) < plan.max_length:
        raise InputError(f"With these settings self_extend reaches only {reach:,} tokens. Raise group_size.")
    return {"self_extend": {"neighbor_window": near, "group_size": group, "trained_length": plan.length}}


METHODS: dict[str, Callable[..., Fields]] = {
    "abf": _abf,
    "linear": _linear,
    "ntk": _ntk,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "sliding_window": _sliding_window,
    "lm_infinite": _lm_infinite,
    "self_extend": _self_extend,
}
_BASE_METHODS, _SCALING_METHODS = ("abf", "ntk"), ("linear", "yarn", "llama3")
_WINDOW_METHODS = ("sliding_window", "lm_infinite")
CHANGED_FIELDS = (
    "max_position_embeddings",
    "rope_parameters",
    "sliding_window",
    "window_layers",
    "sink_tokens",
    "self_extend",
)
_WHOLE_NUMBERS = (
    "max_length",
    "original_max_position_embeddings",
    "sliding_window",
    "sink_tokens",
    "neighbor_window",
    "group_size",
)


def extend_context(model: Model, max_length: int, method: str = "yarn", **params: Any) -> Model:
    """Let `model` read `max_length` tokens. Changes the model and its config in place, and returns the model.

    `model` may also be a config, or a PEFT model around one of ours. The extension starts from the RoPE and
    the length that the weights were last trained with, and replaces one that was never trained. docs/extending.md lists
    the methods and their parameters. Every method also takes `original_max_position_embeddings`, for a checkpoint
    whose config misstates its trained length.
    """
    set_extension(model, max_length, method, **params)
    if not isinstance(model, BackboneConfig):
        say_once(
            "Until it is trained, an extended model may lose much of its recall, even where its perplexity looks "
            "sound. Measure it with `hf-longctx eval recall`, and mend it with `train --objective recall`."
        )
    return model


def set_extension(model: Model, max_length: int, method: str = "yarn", **params: Any) -> Model:
    """`extend_context` without its notice, for callers that go on to train or to measure the model."""
    config = model if isinstance(model, BackboneConfig) else getattr(model, "config", None)
    if not isinstance(config, BackboneConfig):
        raise InputError(f"extend_context cannot change a {type(model).__name__}. Convert it with from_checkpoint.")
    if method not in METHODS:
        raise unknown("extension method", method, METHODS)
    if "attention" not in config.mixers:
        raise InputError("This model has no attention layer, so no length limit to extend. Train it on longer rows.")
    if not config.use_rope and method not in _WINDOW_METHODS:
        raise InputError(f"This model's attention has no RoPE to scale. Use {' or '.join(_WINDOW_METHODS)}.")
    params = {name: value for name, value in params.items() if value is not None}
    _check(method, {"max_length": max_length, **params})

    start = copy.deepcopy(config)
    if _is_trained_as_it_is(config):
        start.extension = None  # only an extension that was never trained is replaced
    original = original_fields(start)
    changes: Fields = {"max_position_embeddings": max_length} | _changes(start, max_length, method, params)
    if "rope_parameters" in changes and "partial_rotary_factor" in config.rope:
        changes["rope_parameters"]["partial_rotary_factor"] = config.rope["partial_rotary_factor"]

    for name, value in (copy.deepcopy(original) | changes).items():
        setattr(config, name, value)
    config.extension = {"method": method, "max_length": max_length, "original": original}
    return model


def _is_trained_as_it_is(config: BackboneConfig) -> bool:
    """Whether the last training ran under the present extension, and that has rescaled the frequencies for good."""
    runs = (config.history or {}).get("runs", [])
    trained = runs[-1]["extension"] if runs else None
    if not (trained and config.extension and config.extension["method"] in (*_BASE_METHODS, *_SCALING_METHODS)):
        return False
    return all(trained["parameters"].get(name) == value for name, value in config.rope.items())


def _changes(config: BackboneConfig, max_length: int, method: str, params: Fields) -> Fields:
    original = original_fields(config)
    rope, reach = original["rope_parameters"], original["max_position_embeddings"]
    if rope["rope_type"] == "yarn":  # Qwen's users add YaRN to a config and leave its length
        reach = max(reach, round(rope["factor"] * rope.get("original_max_position_embeddings", 0)))
    stated = params.pop("original_max_position_embeddings", None)
    plan = make_plan(config, max_length, stated or reach)

    if method == "self_extend":
        _check_groupable(original)
    elif method in _WINDOW_METHODS:  # no layer is to see further than it was taught
        params.setdefault("sliding_window", min(original["sliding_window"] or plan.length, plan.length))
    elif stated or params.keys() & {"factor", "long_factor"}:  # these count from the RoPE before any scaling
        plan = make_plan(config, max_length, stated)
    elif rope["rope_type"] not in ("default", "dynamic"):
        return {"rope_parameters": _scaled_further(rope, plan, method, params)}
    return METHODS[method](plan, **params)


def _scaled_further(rope: Fields, plan: Plan, method: str, params: Fields) -> Fields:
    """Extend a RoPE that was scaled in training. Another scaling in its place would undo what the weights learnt."""
    kind = rope["rope_type"]
    if method in _BASE_METHODS:
        return rope | {"rope_theta": METHODS[method](plan, **params)["rope_parameters"]["rope_theta"]}
    if not {kind, method} <= set(_SCALING_METHODS) or (params and method != kind):
        raise InputError(
            f"This model was trained with {kind} scaling, which {method} would replace. Use abf, "
            "or give original_max_position_embeddings to start again from its unscaled RoPE."
        )
    if method != kind:
        say_once(f"This model was trained with {kind} scaling, so that is taken further, in place of {method}.")
    return rope | params | {"factor": rope["factor"] * plan.factor}


def original_fields(config: BackboneConfig) -> Fields:
    """The fields that an extension changes, as they were before the present one."""
    fields = config.extension["original"] if config.extension else {n: getattr(config, n) for n in CHANGED_FIELDS}
    return {"self_extend": None} | copy.deepcopy(fields)  # older records lack that field


def as_trained(config: BackboneConfig) -> BackboneConfig:
    """A copy of the config without its extension, unless the weights were trained under a rescaled RoPE."""
    config = copy.deepcopy(config)
    methods = [run["extension"]["method"] for run in (config.history or {}).get("runs", []) if run["extension"]]
    if config.extension and set(methods) <= {*_WINDOW_METHODS, "self_extend"}:
        config.update(original_fields(config) | {"extension": None})
    return config


def _check_groupable(original: Fields) -> None:
    if (kind := original["rope_parameters"]["rope_type"]) in ("dynamic", "longrope"):
        raise InputError(f"self_extend needs fixed RoPE frequencies, and this model's {kind} changes them with length.")
    if original["sink_tokens"] or (original["sliding_window"] and original["window_layers"] is None):
        raise InputError("This model attends within a sliding window, so self_extend has no far keys to group.")


def make_plan(config: BackboneConfig, max_length: int, length: int | None = None) -> Plan:
    """A checkpoint may arrive already scaled. Its trained length is then the one before that scaling."""
    original = original_fields(config)
    rope, limit = original["rope_parameters"], original["max_position_embeddings"]
    if rope["rope_type"] == "linear":
        limit = round(limit / rope["factor"])
    length = length or rope.get("original_max_position_embeddings", limit)
    if max_length < length:
        raise InputError(f"max_length is {max_length:,}, but the model was trained to {length:,} tokens already.")
    return Plan(length, max_length, rope["rope_theta"], config.rotary_dim)


def method_parameters(method: str) -> list[str]:
    return [*list(inspect.signature(METHODS[method]).parameters)[1:], "original_max_position_embeddings"]


def _check(method: str, params: Fields) -> None:
    known = method_parameters(method)
    for name, value in params.items():
        if name not in ("max_length", *known):
            raise unknown(f"{method} parameter", name, known)
        is_list = name in ("short_factor", "long_factor")
        kind, words = (int, "a whole number") if name in _WHOLE_NUMBERS else ((int, float), "a number")
        least = {"factor": 1, "rope_theta": 1, "sink_tokens": 0}.get(name)
        if is_list and not isinstance(value, Sequence):
            raise InputError(f"{name} must be a list of numbers, not {value!r}.")
        for number in value if is_list else [value]:
            valid = isinstance(number, kind) and not isinstance(number, bool) and math.isfinite(number)
            if not valid or (number <= 0 if least is None else number < least):
                bound = "above 0" if least is None else f"of at least {least}"
                raise InputError(f"{name} takes {words} {bound}, not {number!r}.")
