"""Measures retrieval over a grid of lengths and depths, and finds the effective length from it."""

import itertools
import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from tqdm.auto import tqdm

from hf_longctx.evaluation.haystack import build_prompt, sentences_of
from hf_longctx.evaluation.needles import TASKS
from hf_longctx.inference.reader import DEFAULT_LENGTH, LONGEST, DataNames, Reader, Report, UnreadError
from hf_longctx.messages import InputError, check_known

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
THRESHOLD = 85.6  # RULER's: the score of Llama-2-7B-chat at 4,096 tokens


class Score(TypedDict):
    score: float | None  # a percentage, or None if no sample could be read
    samples: int
    interval: list[float] | None


class Place(TypedDict, total=False):
    task: str
    length: int
    depth: float | None


class Sample(Place):
    answers: list[str]
    score: float | None
    unread: NotRequired[str]
    prompt_tokens: NotRequired[int]
    output: NotRequired[str]


class Cell(Place, Score):
    unread: dict[str, int]


class RetrievalReport(Report):
    chat: bool
    threshold: float
    effective_length: int | None
    effective_length_interval: list[int | None]
    lengths: list[Cell]
    tasks: list[Cell]
    grid: list[Cell]
    results: list[Sample]


def measure_retrieval(
    reader: Reader,
    *,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] = DEPTHS,
    tasks: Sequence[str] = ("passkey",),
    samples: int = 4,
    texts: Sequence[str] = (),
    threshold: float = THRESHOLD,
    seed: int = 0,
    data: DataNames = None,
) -> RetrievalReport:
    """Score `samples` prompts for each task, length and depth. A length counts the prompt and the room for its answer.

    The default lengths halve down from the one that the model states. Needles lie in `texts`, or else in filler.
    """
    top = reader.context_length or DEFAULT_LENGTH
    lengths = sorted(set(lengths or [top >> n for n in range(5) if n == 0 or top >> n >= 1024]))
    depths, tasks = sorted(set(map(float, depths))), task_names(tasks)
    check_grid(lengths, samples, depths)
    text = sentences_of(texts) if texts else []

    def run(length: int, name: str, depth: float, number: int) -> Sample:
        task, rng = TASKS[name], random.Random(f"{seed} {name} {length} {depth} {number}")
        puzzle, placed = task.make(rng), depth if task.has_depth else None
        sample = Sample(task=name, length=length, depth=placed, answers=puzzle.answers, score=None)
        try:
            reader.check(length)
            prompt = build_prompt(puzzle, reader.encoder, reader.chat, length - task.max_new_tokens, placed, text, rng)
            output = reader.complete(prompt, task.max_new_tokens)
        except UnreadError as error:
            return sample | {"unread": error.reason}
        score = 100 * statistics.fmean(answer.lower() in output.lower() for answer in puzzle.answers)
        return sample | {"prompt_tokens": len(prompt), "output": output, "score": score}

    grid = list(itertools.product(lengths, tasks, depths, range(samples)))
    with tqdm(grid, f"Retrieval, {reader.name}", unit="sample") as points:  # closed before any error is printed
        results = [run(*point) for point in points]
    by_length = _grouped(results, "length")
    # For each length that was read in full: its score, and the two ends of its interval.
    scores = {row["length"]: [row["score"] or 0, *(row["interval"] or ())] for row in by_length if not row["unread"]}
    effective, *interval = (max((n for n in scores if scores[n][i] >= threshold), default=None) for i in range(3))
    return {
        **reader.describe("retrieval", data or ("texts" if texts else "filler"), seed),
        "chat": reader.chat,
        "threshold": threshold,
        "effective_length": effective,
        "effective_length_interval": interval,
        "lengths": by_length,
        "tasks": _grouped(results, "task", "length"),
        "grid": _grouped([sample for sample in results if sample["depth"] is not None], "length", "depth"),
        "results": results,
    }


def task_names(tasks: Sequence[str]) -> list[str]:
    """Check the names of tasks, and replace `ruler` with all tasks but passkey."""
    names = [name for task in tasks for name in (list(TASKS)[1:] if task.lower() == "ruler" else [task.lower()])]
    check_known("task", names, [*TASKS, "ruler"])
    if not names:
        raise InputError("Give at least one task.")
    return list(dict.fromkeys(names))


def check_grid(lengths: Sequence[int], samples: int = 1, depths: Sequence[float] = DEPTHS) -> None:
    if not all(0 < length <= LONGEST for length in lengths):
        raise InputError(f"A length must lie between 1 and {LONGEST:,} tokens.")
    if not depths or not all(0 <= depth <= 1 for depth in depths):
        raise InputError("A depth is a number from 0, the beginning of the text, to 1, its end.")
    if samples < 1:
        raise InputError(f"samples must be positive, not {samples}.")


def mean_score(scores: Sequence[float]) -> Score:
    mean = statistics.fmean(scores) if scores else None
    return {"score": mean, "samples": len(scores), "interval": None if mean is None else wilson(mean, len(scores))}


def wilson(score: float, count: int) -> list[float]:
    """Return the 95% interval of a percentage. It errs wide for partial scores, which vary less than all-or-nothing."""
    share, spread = score / 100, statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    half = math.sqrt(spread * (share * (1 - share) + spread / 4))
    return [100 * min(max((share + spread / 2 + sign * half) / (1 + spread), 0), 1) for sign in (-1, 1)]


def _grouped(results: list[Sample], *names: Literal["task", "length", "depth"]) -> list[Cell]:
    """Score each group of samples that agree in the fields `names`."""
    groups: dict[tuple[object, ...], list[Sample]] = {}
    for sample in results:
        groups.setdefault(tuple(sample[name] for name in names), []).append(sample)
    cells: list[Cell] = []
    for group in groups.values():
        scores = [sample["score"] for sample in group if sample["score"] is not None]
        cells.append({**mean_score(scores), "unread": dict(Counter(s["unread"] for s in group if s["score"] is None))})
        for name in names:
            cells[-1][name] = group[0][name]
    return cells
