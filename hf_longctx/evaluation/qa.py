"""Compares a tuned model with its original on the user's own questions, and gives one verdict."""

import contextlib
import gc
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

from hf_longctx.evaluation.intervals import ratio
from hf_longctx.evaluation.quiz.items import Item
from hf_longctx.evaluation.quiz.scoring import METRICS, Metric
from hf_longctx.inference.baselines import Question, answer_together
from hf_longctx.inference.reader import LONGEST, DataNames, Reader, Report, UnreadError
from hf_longctx.messages import progress

Outcome = Literal["better", "worse", "unclear", "too_few"]
TUNED = "tuned"
BASELINES = {"original": "whole", "original, truncate": "truncate", "original, compress": "compress"}
FEWEST_PAIRS = 10  # fewer may all agree by chance, and then their interval has no width
SHORT_PROMPTS = (
    "What is the capital of Portugal?",
    "Name three things that float on water.",
    "What is twelve plus thirty?",
    "Write one sentence about a lighthouse.",
    "How do I boil an egg?",
    "Give a word that means the opposite of narrow.",
    "Write a Python function that doubles a number.",
    "Why do we have seasons?",
)
_SHORT_TOKENS = 32


class Result(TypedDict):
    where: str
    question: str
    answers: list[str]
    given: dict[str, str | None]  # by the tuned model and each baseline. None if it could not read the text
    scores: dict[str, float | None]


class Gain(TypedDict):
    pairs: int
    mean: float | None
    interval: list[float] | None


class QaReport(Report):
    original: str
    metric: Metric
    window: int
    outcome: Outcome
    sentence: str
    scores: dict[str, float | None]
    gains: dict[str, Gain]  # of the tuned model over each baseline
    short_prompts: list[dict[str, str | None]]
    results: list[Result]


def measure_qa(
    original: Callable[[], Reader],
    tuned: Callable[[], Reader],
    items: Sequence[Item],
    *,
    metric: Metric = "words",
    window: int | None = None,
    max_new_tokens: int = 64,
    data: DataNames = None,
) -> QaReport:
    """Ask both models every question, and compare their scores question by question. One model is loaded at a time.

    The original also answers from a text that is truncated or compressed to `window`, by default its stated length.
    """
    reader = original()
    window, source = window or reader.context_length or LONGEST, reader.source
    given = _baseline_answers(reader, items, window, max_new_tokens)
    short = [Item("", "", prompt, []) for prompt in SHORT_PROMPTS]
    before = _answers(reader, short, "whole", window, _SHORT_TOKENS)
    del reader
    gc.collect()
    reader = tuned()
    given[TUNED] = _answers(reader, items, "whole", window, max_new_tokens)
    after = _answers(reader, short, "whole", window, _SHORT_TOKENS)

    results: list[Result] = []
    for index, item in enumerate(items):
        texts = {name: answers[index] for name, answers in given.items()}
        scores = {name: None if text is None else _score(text, item.answers, metric) for name, text in texts.items()}
        scores[TUNED] = scores[TUNED] or 0.0  # a model is not judged only on the texts that it can read
        results.append(
            Result(where=item.where, question=item.question, answers=item.answers, given=texts, scores=scores)
        )
    units = _units(items)
    gains = {name: _gain(results, units, name) for name in BASELINES}
    outcome, sentence = _judge(gains)
    return {
        **reader.describe("qa", data),
        "original": source,
        "metric": metric,
        "window": window,
        "outcome": outcome,
        "sentence": sentence,
        "scores": {name: _mean([result["scores"][name] for result in results]) for name in given},
        "gains": gains,
        "short_prompts": [{"prompt": p, "original": a, TUNED: b} for p, a, b in zip(SHORT_PROMPTS, before, after)],
        "results": results,
    }


def _baseline_answers(reader: Reader, items: Sequence[Item], window: int, most: int) -> dict[str, list[str | None]]:
    """Answer by each baseline. A text that fits the window is the same for them all, so it is asked only once."""
    whole = _answers(reader, items, "whole", window, most)
    questions = (Question.as_generate_asks(item.context, item.question, most, reader.chat) for item in items)
    long = {index: items[index] for index, asked in enumerate(questions) if len(asked.tokens(reader)) + most > window}
    given = {}
    for name, strategy in BASELINES.items():
        differs = long and strategy != "whole"
        shortened = _answers(reader, list(long.values()), strategy, window, most) if differs else []
        own = dict(zip(long, shortened))
        given[name] = [own.get(index, answer) for index, answer in enumerate(whole)]
    return given


def _answers(reader: Reader, items: Sequence[Item], strategy: str, window: int, most: int) -> list[str | None]:
    by_text: dict[str, list[int]] = defaultdict(list)
    for index, item in enumerate(items):
        by_text[item.context].append(index)
    answers: list[str | None] = [None] * len(items)
    with progress(by_text.items(), f"{reader.name}, {strategy}", unit="text", leave=False) as texts:
        for text, indices in texts:
            asked = [Question.as_generate_asks(text, items[index].question, most, reader.chat) for index in indices]
            with contextlib.suppress(UnreadError):
                for index, answer in zip(indices, answer_together(reader, asked, strategy, window)):
                    # Without a chat template, a model writes on past its answer.
                    answers[index] = answer.strip() if reader.chat else answer.strip().partition("\n")[0]
    return answers


def _score(text: str, answers: list[str], metric: Metric) -> float:
    return 100 * max(METRICS[metric](text, answer) for answer in answers)


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _units(items: Sequence[Item]) -> list[int]:
    """Number the independent unit of each question. That is its document, unless all are about the same one."""
    documents = {text: number for number, text in enumerate(dict.fromkeys(item.context for item in items))}
    return [documents[item.context] for item in items] if len(documents) > 1 else list(range(len(items)))


def _gain(results: list[Result], units: list[int], baseline: str) -> Gain:
    """Return the mean difference in score, with its 95% interval."""
    pairs = ((unit, result["scores"][TUNED], result["scores"][baseline]) for unit, result in zip(units, results))
    terms = [(unit, ours - theirs, 1) for unit, ours, theirs in pairs if ours is not None and theirs is not None]
    interval = ratio(terms)["interval"] if len(terms) >= FEWEST_PAIRS else None
    return {"pairs": len(terms), "mean": _mean([gain for _, gain, _ in terms]), "interval": interval}


def _judge(gains: dict[str, Gain]) -> tuple[Outcome, str]:
    """Judge by the baselines that answered enough questions. The tuned model must beat them all to be better."""
    intervals = {name: gain["interval"] for name, gain in gains.items() if gain["interval"]}
    if not intervals:
        return "too_few", f"There is no verdict: it takes at least {FEWEST_PAIRS} questions that the original can read."
    losses = [name for name, (_, high) in intervals.items() if high < 0]
    name = min(losses or intervals, key=lambda name: intervals[name][0])
    (low, high), rival = intervals[name], name.replace(", ", " with ")
    gain = f"against the {rival}, it scores {gains[name]['mean']:+.1f} points ({low:+.1f} to {high:+.1f})"
    if losses:
        return "worse", f"The tuned model is worse: {gain}."
    if low > 0:
        return "better", f"The tuned model is better than every baseline: even {gain}."
    return "unclear", f"The tuned model is not clearly better or worse: {gain}."
