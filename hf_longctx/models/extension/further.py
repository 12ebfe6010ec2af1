"""Extends a RoPE that was scaled in training. Another scaling in its place would undo what the weights learnt."""

import math
from dataclasses import replace

from hf_longctx.messages import InputError, say_once
from hf_longctx.models.extension.methods import METHODS, TRAINED_LENGTH, Fields, Plan, methods_with, ramp_factors

# The parameters that place each kind's ramp, with their defaults. Each counts a pair's turns in the unscaled length.
_RAMPS = {"llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, "yarn": {"beta_fast": 32.0, "beta_slow": 1.0}}


def scaled_further(rope: Fields, plan: Plan, method: str, params: Fields, like: str | None = None) -> Fields:
    """Return `rope`, taken from the plan's length to its `max_length`.

    `like` names the method whose factor works as this RoPE's does, if its type is no method.
    """
    kind = like or rope["rope_type"]
    if METHODS[method].effect == "base":
        base = METHODS[method](**params).changes(plan)["rope_parameters"]["rope_theta"]
        return rope | {"rope_theta": base} | ({} if "rope_theta" in params else _same_ramp(rope, plan, base))
    scalings = methods_with("scaling")
    is_alike = method == kind or (method in scalings and kind in (*scalings, "longrope") and not params)
    if not is_alike:
        raise InputError(
            f"This model was trained with {rope['rope_type']} scaling, which {method} would replace. Use abf, "
            "or give original_max_position_embeddings to start again from its unscaled RoPE."
        )
    if method != kind:
        say_once(
            f"This model was trained with {rope['rope_type']} scaling, so that is taken further, in place of {method}."
        )
    further = _longrope_further(rope, plan) if kind == "longrope" else {"factor": rope["factor"] * plan.factor}
    return rope | further | params


def _same_ramp(rope: Fields, plan: Plan, base: float) -> Fields:
    """Keep the ramp on the same pairs under a new base. Pairs would else slide into it, and be slowed twice."""
    length, power = rope.get(TRAINED_LENGTH, plan.length), math.log(base) / math.log(plan.theta)
    ramp = {}
    for name, default in _RAMPS.get(rope["rope_type"], {}).items():
        frequency = 2 * math.pi * (rope.get(name) or default) / length  # of the pair at this end of the ramp
        ramp[name] = frequency**power * length / (2 * math.pi)
    return ramp


def _longrope_further(rope: Fields, plan: Plan) -> Fields:
    """Slow each pair by as much more as YaRN would between the two lengths."""
    unscaled = rope.get(TRAINED_LENGTH, plan.length)
    before, after = (ramp_factors(replace(plan, length=unscaled, max_length=n)) for n in (plan.length, plan.max_length))
    long = [factor * new / old for factor, old, new in zip(rope["long_factor"], before, after)]
    short = list(long) if rope["short_factor"] == rope["long_factor"] else rope["short_factor"]
    further: Fields = {"short_factor": short, "long_factor": long}
    return further | ({"factor": rope["factor"] * plan.factor} if rope.get("factor") else {})
