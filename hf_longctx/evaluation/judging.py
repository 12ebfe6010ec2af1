"""Decides from paired scores whether an extension worked, failed or cannot be told yet, and says so in a sentence."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from hf_longctx.evaluation.intervals import Estimate, ratio
from hf_longctx.evaluation.tasks.own import OWN

Outcome = Literal["worked", "failed", "unclear"]
LEAST_SHARE = 0.8  # of the original's score above the floor
MOST_RISE = 0.05  # in perplexity
LEAST_LEAD = 10  # points by which the original must beat the floor and chance, for a kind to count
FIRST_LOOK, LOOK_GROWTH = 4, 1.5  # the rows at the first judgement, and how they grow to the next one


class Standard(NamedTuple):
    """What is judged, and its limits."""

    subject: str
    least_share: float
    most_rise: float


EXTENSION = Standard("extension", LEAST_SHARE, MOST_RISE)
CONVERSION = Standard("conversion", 0.7, 0.15)  # a hybrid gives up some quality for a smaller cache


class Paired(NamedTuple):
    """One question's scores, as percentages."""

    row: int
    kind: str
    chance: float
    floor: float  # the original's, without the sources
    original: float
    short: float  # the final model's, on the original's row
    long: float


class Losses(NamedTuple):
    """The mean loss of both models on the same tokens of one row."""

    row: int
    original: float
    final: float


class Check(Estimate):
    outcome: Outcome


class Judgement(NamedTuple):
    outcome: Outcome
    counted: list[str]  # the kinds that the original can do
    checks: dict[str, Check]  # shares that are kept, and rises in perplexity


def looks(budget: int) -> list[int]:
    """The numbers of rows after which the outcome is judged."""
    found = [min(FIRST_LOOK, budget)]
    while found[-1] < budget:
        found.append(min(math.ceil(found[-1] * LOOK_GROWTH), budget))
    return found


def judge(
    scores: Sequence[Paired],
    short_losses: Sequence[Losses],
    far_losses: Sequence[Losses],
    standard: Standard = EXTENSION,
) -> Judgement:
    """It has failed if any check is clearly missed, and worked if all are clearly met.

    The user's questions are checked apart, so that the generated kinds cannot make up for them.
    """
    counted = counted_kinds(scores)
    checks = {}
    for prefix, kinds in {"": set(counted) - {OWN}, "own_": set(counted) & {OWN}}.items():
        if own := [score for score in scores if score.kind in kinds]:
            checks[f"{prefix}long"] = _at_least(share(own, "long"), standard.least_share)
            checks[f"{prefix}short"] = _at_least(share(own, "short"), standard.least_share)
    checks["short_perplexity"] = _rise(short_losses, standard.most_rise)
    needed = [check["outcome"] for check in checks.values()]
    # This has too few tokens to clear a model, but enough to fail one.
    checks["far_perplexity"] = _rise(far_losses, standard.most_rise)
    if any(check["outcome"] == "failed" for check in checks.values()):
        return Judgement("failed", counted, checks)
    return Judgement("worked" if counted and set(needed) == {"worked"} else "unclear", counted, checks)


def share(scores: Sequence[Paired], side: Literal["short", "long"]) -> Estimate:
    """The share of the original's score above the floor that the final model keeps."""
    return ratio((s.row, getattr(s, side) - s.floor, s.original - s.floor) for s in scores)


def counted_kinds(scores: Sequence[Paired]) -> list[str]:
    """The kinds that the original can do."""
    return [kind for kind in dict.fromkeys(score.kind for score in scores) if _can_do(scores, kind)]


def _can_do(scores: Sequence[Paired], kind: str) -> bool:
    own = [score for score in scores if score.kind == kind]
    floor, chance = statistics.fmean(s.floor for s in own), statistics.fmean(s.chance for s in own)
    return statistics.fmean(s.original for s in own) >= max(floor, chance) + LEAST_LEAD


def _at_least(kept: Estimate, least: float) -> Check:
    low, high = kept["interval"] or (-math.inf, math.inf)
    return {**kept, "outcome": "worked" if low >= least else "failed" if high < least else "unclear"}


def _rise(losses: Sequence[Losses], most: float) -> Check:
    gap = ratio((loss.row, loss.final - loss.original, 1) for loss in losses)
    interval = gap["interval"] and [math.expm1(min(end, 100)) for end in gap["interval"]]
    low, high = interval or (-math.inf, math.inf)
    outcome: Outcome = "worked" if high <= most else "failed" if low > most else "unclear"
    return {"value": math.expm1(gap["value"]), "interval": interval, "outcome": outcome}


def sentence(judgement: Judgement, own: int, new: int, rows: int, subject: str, advice: str) -> str:
    """Say the outcome, and the checks that decided it. `own` and `new` are the two lengths."""
    outcome, counted, checks = judgement
    phrases = {
        "long": f"at {new:,} tokens the model keeps {{}} of the original's recall",
        "own_long": f"on your questions at {new:,} tokens it keeps {{}}",
        "short": f"at {own:,} tokens it keeps {{}}",
        "own_short": f"on your questions at {own:,} tokens it keeps {{}}",
        "short_perplexity": "perplexity on short text changes by {}",
        "far_perplexity": f"perplexity at the end of {new:,} tokens changes by {{}}",
    }
    if own == new:  # the short rows are the long ones
        checks = {name: check for name, check in checks.items() if not name.endswith("short")}
    shown = [name for name in phrases if name in checks and name.endswith("long")]
    if outcome != "worked":
        deciding = [name for name, check in checks.items() if check["outcome"] == outcome and name not in shown]
        shown += [name for name in deciding if outcome == "failed" or name != "far_perplexity"]
    found = ", and ".join(phrases[name].format(in_percent(checks[name], "perplexity" in name)) for name in shown)
    if outcome == "failed":
        return f"The {subject} failed: {found}; {advice}."
    if not counted:
        return f"There is no telling whether the {subject} worked: the original can do none of the tasks."
    if outcome == "unclear":
        return f"It is unclear whether the {subject} worked: {found}; more than {rows} rows may tell."
    return f"The {subject} worked: {found}; short text holds up too."


def in_percent(estimate: Estimate, signed: bool = False) -> str:
    form = "+.1%" if signed else ".0%"
    ends = " to ".join(format(end, form) for end in estimate["interval"] or [])
    return format(estimate["value"], form) + (f" ({ends})" if ends else "")
