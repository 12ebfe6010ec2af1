"""Compares an answer with the right one, word by word and in any script. Each metric gives a score from 0 to 1."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Literal

from hf_longctx.data.words import words

Metric = Literal["words", "f1", "contains"]
_ARTICLES = {"a", "an", "the"}


def _comparable(given: str, right: str) -> tuple[list[str], list[str]]:
    """The words of both, without English articles, unless the right answer is nothing else."""
    given_words, right_words = words(given), words(right)
    if not right_words:  # the answer is a sign, such as "+"
        return given.split(), right.split()
    if right_words == ["a"] and given_words != ["a"]:  # the choice A, which the article in a sentence does not name
        return words(re.sub(r"\ba\b", "", given)), right_words
    dropped = set() if set(right_words) <= _ARTICLES else _ARTICLES
    return [w for w in given_words if w not in dropped], [w for w in right_words if w not in dropped]


def _shared(given: list[str], right: list[str]) -> int:
    return (Counter(given) & Counter(right)).total()


def share_of_words(given: str, right: str) -> float:
    """The share of the right answer's words that were given. Other words cost nothing, so brevity gains nothing."""
    given_words, right_words = _comparable(given, right)
    return _shared(given_words, right_words) / len(right_words)


def f1(given: str, right: str) -> float:
    given_words, right_words = _comparable(given, right)
    return 2 * _shared(given_words, right_words) / (len(given_words) + len(right_words))


def contains(given: str, right: str) -> float:
    """Whether the right answer's words were given in a row."""
    given_words, right_words = _comparable(given, right)
    return float(any(given_words[at : at + len(right_words)] == right_words for at in range(len(given_words))))


METRICS: dict[Metric, Callable[[str, str], float]] = {"words": share_of_words, "f1": f1, "contains": contains}
