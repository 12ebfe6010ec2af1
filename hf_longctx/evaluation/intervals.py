"""The 95% intervals of all measures. Their units are rows or documents, whose questions are not independent."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypedDict


class Score(TypedDict):
    score: float | None  # a percentage, or None if no sample could be read
    samples: int
    interval: list[float] | None


class Estimate(TypedDict):
    value: float
    interval: list[float] | None  # None if there are too few units to tell


def ratio(terms: Iterable[tuple[Hashable, float, float]]) -> Estimate:
    """Estimate a ratio of two sums. A term is its unit, and what it adds to the numerator and to the denominator.

    The interval is the jackknife's: it leaves out one unit at a time. With Student's t it holds for a few units too,
    where a bootstrap's is too narrow. A mean is a ratio in which each term adds 1 to the denominator.
    """
    from scipy.stats import t

    above, below = defaultdict[Hashable, float](float), defaultdict[Hashable, float](float)
    for unit, numerator, denominator in terms:
        above[unit] += numerator
        below[unit] += denominator
    top, bottom, units = sum(above.values()), sum(below.values()), len(above)
    if units < 2 or any(bottom - part <= 0 for part in below.values()):
        return {"value": top / bottom, "interval": None}
    without_one = [(top - above[unit]) / (bottom - below[unit]) for unit in above]
    half = float(t.ppf(0.975, units - 1)) * math.sqrt((units - 1) * statistics.pvariance(without_one))
    return {"value": top / bottom, "interval": [top / bottom - half, top / bottom + half]}


def mean_score(scores: Sequence[float], rows: Sequence[int] = ()) -> Score:
    """Average percentages. The interval is Wilson's, or wider if the scores' `rows` differ more than chance allows."""
    if not scores:
        return {"score": None, "samples": 0, "interval": None}
    mean = statistics.fmean(scores)
    low, high = wilson(mean, len(scores))
    if rows and (by_row := ratio((row, score, 1) for row, score in zip(rows, scores))["interval"]):
        low, high = max(min(low, by_row[0]), 0), min(max(high, by_row[1]), 100)
    return {"score": mean, "samples": len(scores), "interval": [low, high]}


def wilson(score: float, count: int) -> list[float]:
    """Return the interval of a percentage. It errs wide for partial scores, which vary less than all-or-nothing."""
    share, spread = score / 100, statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    half = math.sqrt(spread * (share * (1 - share) + spread / 4))
    return [100 * min(max((share + spread / 2 + sign * half) / (1 + spread), 0), 1) for sign in (-1, 1)]
