"""The ways of extending. Each is a small dataclass, and `METHODS` lists them."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from hf_longctx.messages import InputError, unknown

Fields = dict[str, Any]
# What a method changes: RoPE's base, its frequencies for good or by each input's length, or the keys that are seen.
Effect = Literal["base", "scaling", "by length", "window", "groups"]
TRAINED_LENGTH = "original_max_position_embeddings"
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
            given[TRAINED_LENGTH] = self.length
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


def methods_with(*effects: Effect) -> list[str]:
    return [name for name, method in METHODS.items() if method.effect in effects]


def method_parameters(method: str) -> dict[str, object]:
    """The names and types of the parameters that a method takes."""
    return {f.name: f.type for f in dataclasses.fields(METHODS[method])} | {TRAINED_LENGTH: int}


def check_parameters(method: str, params: Fields) -> None:
    known = method_parameters(method)
    for name, value in params.items():
        if name not in known:
            raise unknown(f"{method} parameter", name, known)
        types = get_args(known[name]) or [known[name]]
        if Sequence[float] in types and not isinstance(value, Sequence):
            raise InputError(f"{name} must be a list of numbers, not {value!r}.")
        for number in value if Sequence[float] in types else [value]:
            check_number(name, number, whole=int in types)


def check_number(name: str, number: float, whole: bool) -> None:
    least = {"factor": 1, "rope_theta": 1, "sink_tokens": 0}.get(name)
    is_number = isinstance(number, int if whole else (int, float)) and not isinstance(number, bool)
    if not (is_number and (number > 0 if least is None else number >= least)):
        bound = "above 0" if least is None else f"of at least {least}"
        raise InputError(f"{name} takes {'a whole number' if whole else 'a number'} {bound}, not {number!r}.")
    if number > (LARGEST if whole else LARGEST**2):
        raise InputError(f"{name} is too large. It may be at most {LARGEST if whole else LARGEST**2:.1e}.")
