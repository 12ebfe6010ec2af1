"""Context extension. A method only rewrites config fields: the model reads them on every pass."""

import contextlib
import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, get_args

from hf_longctx.messages import InputError, say_once, unknown
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.features import supports
from hf_longctx.models.stock.config import FULL, StockConfig, full_attention_rope, needs_our_backbone, rope_as_read

Model = TypeVar("Model")
Fields = dict[str, Any]
# What a method changes: RoPE's base, its frequencies for good or by each input's length, or the keys that are seen.
Effect = Literal["base", "scaling", "by length", "window", "groups"]
LARGEST = 1 << 40  # of a count of tokens, and its square of any other parameter. Much larger ones overflow.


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

    def rope(self, rope_type: str, **parameters: object) -> Fields:
        given: Fields = {name: value for name, value in parameters.items() if value is not None}
        if rope_type in ("yarn", "llama3", "longrope"):
            given["original_max_position_embeddings"] = self.length
        if rope_type != "default":
            given["factor"] = float(given.get("factor", self.factor))
        return {"rope_parameters": {"rope_type": rope_type, "rope_theta": self.theta, **given}}


@dataclass
class Method(ABC):
    """A way of extending. Its fields are the parameters that users may give, and are checked by their types."""

    effect: ClassVar[Effect]

    @abstractmethod
    def changes(self, plan: Plan) -> Fields:
        """The config fields that it sets."""


@dataclass
class ABF(Method):
    effect = "base"
    rope_theta: float | None = None

    def changes(self, plan: Plan) -> Fields:
        # The default passes through the published choice: 10,000 → 500,000 for four times the length.
        theta = self.rope_theta or round(plan.theta * plan.factor ** math.log(50, 4))
        return plan.rope("default", rope_theta=float(theta))


@dataclass
class Linear(Method):
    effect: ClassVar[Effect] = "scaling"
    factor: float | None = None

    def changes(self, plan: Plan) -> Fields:
        return plan.rope("linear", factor=self.factor)


class NTK(Linear):
    effect = "base"

    def changes(self, plan: Plan) -> Fields:
        growth = (self.factor or plan.factor) ** (plan.dim / max(plan.dim - 2, 1))
        return plan.rope("default", rope_theta=plan.theta * growth)


class Dynamic(Linear):
    effect = "by length"

    def changes(self, plan: Plan) -> Fields:
        # As in transformers, the scaling begins at max_position_embeddings.
        return plan.rope("dynamic", factor=self.factor) | {"max_position_embeddings": plan.length}


@dataclass
class YaRN(Linear):
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None

    def changes(self, plan: Plan) -> Fields:
        if (self.beta_fast or 32) < (self.beta_slow or 1):
            raise InputError("beta_fast must be at least beta_slow.")
        return plan.rope("yarn", **vars(self))


@dataclass
class Llama3(Linear):
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def changes(self, plan: Plan) -> Fields:
        if self.high_freq_factor <= self.low_freq_factor:
            raise InputError("high_freq_factor must exceed low_freq_factor.")
        return plan.rope("llama3", **vars(self))


@dataclass
class LongRoPE(Method):
    effect = "by length"
    short_factor: Sequence[float] | None = None
    long_factor: Sequence[float] | None = None
    factor: float | None = None
    attention_factor: float | None = None

    def changes(self, plan: Plan) -> Fields:
        pairs = plan.dim // 2
        short = [1.0] * pairs if self.short_factor is None else [float(f) for f in self.short_factor]
        long = ramp_factors(plan) if self.long_factor is None else [float(f) for f in self.long_factor]
        if len(short) != pairs or len(long) != pairs:
            raise InputError(f"short_factor and long_factor each need {pairs} numbers: one per rotated pair of a head.")
        return plan.rope("longrope", **vars(self) | {"short_factor": short, "long_factor": long})


def ramp_factors(plan: Plan, turns: tuple[float, float] = (32, 1)) -> list[float]:
    """YaRN as a divisor per pair: 1 for pairs that turn 32 times in the trained length, the factor from once."""
    fast, slow = (plan.dim * math.log(plan.length / (2 * math.pi * n), plan.theta) / 2 for n in turns)
    low, high = max(math.floor(fast), 0), min(math.ceil(slow), plan.dim - 1)
    ramps = [min(max((pair - low) / max(high - low, 1e-3), 0), 1) for pair in range(plan.dim // 2)]
    return [1 / (1 - ramp + ramp / plan.factor) for ramp in ramps]


@dataclass
class SlidingWindow(Method):
    effect = "window"
    sliding_window: int | None = None

    def changes(self, plan: Plan) -> Fields:
        return vars(self) | {"window_layers": None}


@dataclass
class LMInfinite(SlidingWindow):
    sink_tokens: int = 10


@dataclass
class SelfExtend(Method):
    effect = "groups"
    neighbor_window: int | None = None
    group_size: int | None = None

    def changes(self, plan: Plan) -> Fields:
        near = self.neighbor_window or max(plan.length // 4, 1)
        if near >= plan.length:
            raise InputError(f"neighbor_window must be below the trained length, {plan.length:,}.")
        # By default far keys take two thirds of the distances beyond the neighbours. The longest were seldom trained.
        group = self.group_size or max(math.ceil(1.5 * (plan.max_length - near) / (plan.length - near)), 1)
        if (reach := (plan.length - near) * group + near) < plan.max_length:
            raise InputError(f"With these settings self_extend reaches only {reach:,} tokens. Raise group_size.")
        return {"self_extend": {"neighbor_window": near, "group_size": group, "trained_length": plan.length}}


METHODS: dict[str, type[Method]] = {
    "abf": ABF,
    "linear": Linear,
    "ntk": NTK,
    "dynamic": Dynamic,
    "yarn": YaRN,
    "llama3": Llama3,
    "longrope": LongRoPE,
    "sliding_window": SlidingWindow,
    "lm_infinite": LMInfinite,
    "self_extend": SelfExtend,
}
_WINDOW_FIELDS = ("sliding_window", "window_layers", "sink_tokens", "window_rope")
CHANGED_FIELDS = ("max_position_embeddings", "rope_parameters", *_WINDOW_FIELDS, "self_extend")
TRAINED_LENGTH = "original_max_position_embeddings"
# What `rope_parameters` holds of a scaling. A stock family may keep settings of its own beside these.
_SCALING = {"type", "rope_type", "rope_theta", "mscale", "mscale_all_dim", "truncate", "max_position_embeddings"}
_SCALING |= {TRAINED_LENGTH, *(field.name for kind in (YaRN, Llama3, LongRoPE) for field in dataclasses.fields(kind))}


def _methods(*effects: Effect) -> list[str]:
    return [name for name, method in METHODS.items() if method.effect in effects]


def extend_context(model: Model, max_length: int, method: str = "yarn", **params: object) -> Model:
    """Let `model` read `max_length` tokens. Changes the model and its config in place, and returns the model.

    `model` may also be a config, or a PEFT model around one of ours. The extension starts from the RoPE and
    the length that the weights were last trained with, and replaces one that was never trained.
    docs/guides/extending.md lists the methods and their parameters. Every method also takes
    `original_max_position_embeddings`, for a checkpoint whose config misstates its trained length.
    """
    set_extension(model, max_length, method, **params)
    if not isinstance(model, BackboneConfig | StockConfig):
        say_once(
            "Until it is trained, an extended model may lose much of its recall, even where its perplexity looks "
            "sound. Measure it with `hf-longctx eval recall`, and mend it with `train --objective recall`."
        )
    return model


def set_extension(model: Model, max_length: int, method: str = "yarn", **params: object) -> Model:
    """`extend_context` without its notice, for callers that go on to train or to measure the model."""
    config = model if isinstance(model, BackboneConfig | StockConfig) else getattr(model, "config", None)
    if not isinstance(config, BackboneConfig | StockConfig):
        raise InputError(f"extend_context cannot change a {type(model).__name__}. Convert it with from_checkpoint.")
    if method not in METHODS:
        raise unknown("extension method", method, METHODS)
    if isinstance(config, StockConfig) and method in _methods("window", "groups"):
        raise needs_our_backbone(method, config)
    if isinstance(config, StockConfig) and not config.use_rope:
        raise InputError("This model's full attention has no RoPE, so no length limit. Train it on longer rows.")
    if not config.attention_layers:
        raise InputError("This model has no attention layer, so no length limit to extend. Train it on longer rows.")
    if not config.use_rope and method not in _methods("window"):
        raise InputError(f"This model's attention has no RoPE to scale. Use {' or '.join(_methods('window'))}.")
    params = {name: value for name, value in params.items() if value is not None}
    _check_parameters(method, params)

    start = copy.deepcopy(config)
    if _is_trained_as_it_is(config):
        start.extension = None  # only an extension that was never trained is replaced
    original = original_fields(start)
    changes: Fields = {"max_position_embeddings": max_length} | _changes(start, max_length, method, params)
    if isinstance(config, StockConfig):
        changes = _for_stock_class(config, changes)
    elif "rope_parameters" in changes and "partial_rotary_factor" in config.rope:
        changes["rope_parameters"]["partial_rotary_factor"] = config.rope["partial_rotary_factor"]

    set_fields(config, copy.deepcopy(original) | changes)
    config.extension = {"method": method, "max_length": max_length, "original": original}
    return model


def untrained_method(config: BackboneConfig, stock: bool = False) -> str:
    """The method that keeps most recall if nothing is trained afterwards. With `stock`, it is one that servers read."""
    if not config.uses_rope:
        return "yarn"  # `extend_context` says why this model takes none
    original = original_fields(config)
    if full_attention_rope(original["rope_parameters"])["rope_type"] == "longrope":
        return "abf"  # any other would replace the factors that the weights have learnt
    groups = supports(config, "self_extend") and not stock and original["rope_parameters"]["rope_type"] != "dynamic"
    return (
        "self_extend" if groups and not (original["sliding_window"] and original["window_layers"] is None) else "yarn"
    )


def extension_fields(config: BackboneConfig) -> Fields:
    """A copy of all that an extension changes, to put back later."""
    return copy.deepcopy({name: getattr(config, name) for name in ("extension", *CHANGED_FIELDS)})


def set_fields(config: BackboneConfig, fields: Fields) -> None:
    """Set those of the fields that differ. A stock config so stores none that its family does not have."""
    config.update({name: value for name, value in fields.items() if getattr(config, name, None) != value})


def _for_stock_class(config: StockConfig, changes: Fields) -> Fields:
    """Put the new RoPE where the family keeps that of its full attention, in a form that the family reads back."""
    rope = {name: value for name, value in config.rope.items() if name not in _SCALING} | changes["rope_parameters"]
    for form in (rope, _as_longrope(rope, config.rotary_dim)) if rope["rope_type"] == "yarn" else (rope,):
        stored = changes | {
            "rope_parameters": config.rope_parameters | {FULL: form} if FULL in config.rope_parameters else form
        }
        if hasattr(config, TRAINED_LENGTH) and TRAINED_LENGTH in form:  # Phi's configs state it apart, and that wins
            stored[TRAINED_LENGTH] = form[TRAINED_LENGTH]
        with contextlib.suppress(InputError):
            if form.items() <= full_attention_rope(rope_as_read(config.to_dict() | stored)).items():
                return stored
    raise InputError(f"The config of {config.model_type} takes no {rope['rope_type']} scaling. Try another method.")


def _as_longrope(yarn: Fields, dim: int) -> Fields:
    """YaRN's frequencies as a divisor for each pair, at every length. Phi-3 takes no other kind of scaling."""
    factor, length = yarn["factor"], yarn[TRAINED_LENGTH]
    turns = yarn.get("beta_fast", 32), yarn.get("beta_slow", 1)
    divisors = ramp_factors(Plan(length, round(length * factor), yarn["rope_theta"], dim), turns)
    rest = {name: value for name, value in yarn.items() if not name.startswith("beta_")}
    rest |= {"rope_type": "longrope", "short_factor": divisors, "long_factor": list(divisors)}
    return {"attention_factor": 1 + 0.1 * math.log(factor)} | rest


def _is_trained_as_it_is(config: BackboneConfig) -> bool:
    """Whether the last training ran under the present extension, and that has rescaled the frequencies for good."""
    runs = (config.history or {}).get("runs", [])
    trained = runs[-1]["extension"] if runs else None
    if not (trained and config.extension and config.extension["method"] in _methods("base", "scaling")):
        return False
    return all(trained["parameters"].get(name) == value for name, value in config.rope.items())


def _changes(config: BackboneConfig, max_length: int, method: str, params: Fields) -> Fields:
    original = original_fields(config)
    rope, reach = full_attention_rope(original["rope_parameters"]), original["max_position_embeddings"]
    if rope["rope_type"] == "yarn":  # Qwen's users add YaRN to a config and leave its length
        reach = max(reach, round(rope["factor"] * rope.get("original_max_position_embeddings", 0)))
    stated = params.pop("original_max_position_embeddings", None)
    plan = make_plan(config, max_length, stated or reach)

    if METHODS[method].effect == "groups":
        _check_groupable(original)
    elif METHODS[method].effect == "window":  # no layer is to see further than it was taught
        params.setdefault("sliding_window", min(original["sliding_window"] or plan.length, plan.length))
    elif rope["rope_type"] == "proportional":  # it also says which features turn, so nothing may take its place
        return {"rope_parameters": _scaled_further({"factor": 1.0} | rope, plan, method, params, like="linear")}
    elif stated or params.keys() & {"factor", "long_factor"}:  # these count from the RoPE before any scaling
        plan = make_plan(config, max_length, stated)
    elif rope["rope_type"] not in ("default", "dynamic"):
        return {"rope_parameters": _scaled_further(rope, plan, method, params)}
    return METHODS[method](**params).changes(plan)


def _scaled_further(rope: Fields, plan: Plan, method: str, params: Fields, like: str | None = None) -> Fields:
    """Extend a RoPE that was scaled in training. Another scaling in its place would undo what the weights learnt.

    `like` names the method whose factor works as this RoPE's does, if its type is no method.
    """
    kind = like or rope["rope_type"]
    if METHODS[method].effect == "base":
        return rope | {"rope_theta": METHODS[method](**params).changes(plan)["rope_parameters"]["rope_theta"]}
    if not {kind, method} <= set(_methods("scaling")) or (params and method != kind):
        raise InputError(
            f"This model was trained with {rope['rope_type']} scaling, which {method} would replace. Use abf, "
            "or give original_max_position_embeddings to start again from its unscaled RoPE."
        )
    if method != kind:
        say_once(
            f"This model was trained with {rope['rope_type']} scaling, so that is taken further, in place of {method}."
        )
    return rope | {"factor": rope["factor"] * plan.factor} | params


def original_fields(config: BackboneConfig) -> Fields:
    """The fields that an extension changes, as they were before the present one."""
    fields = config.extension["original"] if config.extension else {n: getattr(config, n) for n in CHANGED_FIELDS}
    return {"self_extend": None, "window_rope": None} | copy.deepcopy(fields)  # older records lack these


def as_trained(config: BackboneConfig) -> BackboneConfig:
    """A copy of the config without its extension, unless the weights were trained under a rescaled RoPE."""
    config = copy.deepcopy(config)
    methods = [run["extension"]["method"] for run in (config.history or {}).get("runs", []) if run["extension"]]
    if config.extension and set(methods) <= set(_methods("window", "groups")):
        set_fields(config, original_fields(config) | {"extension": None})
    return config


def _check_groupable(original: Fields) -> None:
    if (kind := original["rope_parameters"]["rope_type"]) in ("dynamic", "longrope"):
        raise InputError(f"self_extend needs fixed RoPE frequencies, and this model's {kind} changes them with length.")
    if original["sliding_window"] and original["window_layers"] is None:
        raise InputError("This model attends within a sliding window, so self_extend has no far keys to group.")


def unscaled_length(config: BackboneConfig) -> int:
    """The length that the model was trained to before any scaling that its checkpoint arrived with."""
    original = original_fields(config)
    rope, limit = full_attention_rope(original["rope_parameters"]), original["max_position_embeddings"]
    if rope["rope_type"] == "linear":
        limit = round(limit / rope["factor"])
    return rope.get("original_max_position_embeddings") or limit


def make_plan(config: BackboneConfig, max_length: int, length: int | None = None) -> Plan:
    """Plan an extension from `length`, or else from the unscaled length."""
    _check_number("max_length", max_length, whole=True)
    length = length or unscaled_length(config)
    if max_length < length:
        raise InputError(f"max_length is {max_length:,}, but the model was trained to {length:,} tokens already.")
    theta = full_attention_rope(original_fields(config)["rope_parameters"])["rope_theta"]
    return Plan(length, max_length, theta, config.rotary_dim)


def method_parameters(method: str) -> dict[str, object]:
    """The names and types of the parameters that a method takes."""
    return {f.name: f.type for f in dataclasses.fields(METHODS[method])} | {"original_max_position_embeddings": int}


def _check_parameters(method: str, params: Fields) -> None:
    known = method_parameters(method)
    for name, value in params.items():
        if name not in known:
            raise unknown(f"{method} parameter", name, known)
        types = get_args(known[name]) or [known[name]]
        if Sequence[float] in types and not isinstance(value, Sequence):
            raise InputError(f"{name} must be a list of numbers, not {value!r}.")
        for number in value if Sequence[float] in types else [value]:
            _check_number(name, number, whole=int in types)


def _check_number(name: str, number: float, whole: bool) -> None:
    least = {"factor": 1, "rope_theta": 1, "sink_tokens": 0}.get(name)
    is_number = isinstance(number, int if whole else (int, float)) and not isinstance(number, bool)
    if not (is_number and (number > 0 if least is None else number >= least)):
        bound = "above 0" if least is None else f"of at least {least}"
        raise InputError(f"{name} takes {'a whole number' if whole else 'a number'} {bound}, not {number!r}.")
    if number > (LARGEST if whole else LARGEST**2):
        raise InputError(f"{name} is too large. It may be at most {LARGEST if whole else LARGEST**2:.1e}.")
