"""Retrieval over a grid of lengths and depths, and the effective length that follows from it."""

import itertools
import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from hf_longctx.evaluation.haystack import build_prompt, sentences_of
from hf_longctx.evaluation.needles import TASKS
from hf_longctx.evaluation.perplexity import DEFAULT_LENGTH
from hf_longctx.evaluation.reader import LONGEST, Reader, Report, UnreadError
from hf_longctx.messages import InputError, unknown

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
THRESHOLD = 85.6  # RULER's: the score of Llama-2-7B-chat at 4,096 tokens
Sample = dict[str, Any]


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
    data: Any = None,
) -> Report:
    """`samples` for each task, length and depth. A length counts the prompt and the room for its answer, exactly.

    The default lengths halve down from the one that the model states. Needles lie in `texts`, or else in filler.
    """
    top = reader.context_length or DEFAULT_LENGTH
    lengths = sorted(set(lengths or [top >> n for n in range(5) if n == 0 or top >> n >= 1024]))
    depths, tasks = sorted(set(map(float, depths))), task_names(tasks)
    check_grid(lengths, depths, samples)
    text = sentences_of(texts) if texts else []

    def run(length: int, name: str, depth: float, number: int) -> Sample:
        task, rng = TASKS[name], random.Random(f"{seed} {name} {length} {depth} {number}")
        puzzle, placed = task.make(rng), depth if task.has_depth else None
        sample = {"task": name, "length": length, "depth": placed, "answers": puzzle.answers}
        try:
            reader.check(length)
            prompt = build_prompt(puzzle, reader.encoder, reader.chat, length - task.max_new_tokens, placed, text, rng)
            output = reader.complete(prompt, task.max_new_tokens)
        except UnreadError as error:
            return sample | {"score": None, "unread": error.reason}
        return sample | {"prompt_tokens": len(prompt), "output": output, "score": found_share(output, puzzle.answers)}

    grid = list(itertools.product(lengths, tasks, depths, range(samples)))
    with tqdm(grid, f"Retrieval, {reader.name}", unit="sample") as points:
        results = [run(*point) for point in points]
    by_length = _grouped(results, "length")
    return reader.describe("retrieval", data or ("texts" if texts else "filler"), seed) | {
        "chat": reader.chat,
        "threshold": threshold,
        "effective_length": _longest(by_length, threshold, lambda row: row["score"]),
        "effective_length_interval": [_longest(by_length, threshold, lambda r, i=i: r["interval"][i]) for i in (0, 1)],
        "lengths": by_length,
        "tasks": _grouped(results, "task", "length"),
        "grid": _grouped([sample for sample in results if sample["depth"] is not None], "length", "depth"),
        "results": results,
    }


def task_names(tasks: Sequence[str]) -> list[str]:
    """`ruler` stands for all but passkey."""
    names = [name for task in tasks for name in (list(TASKS)[1:] if task.lower() == "ruler" else [task.lower()])]
    for name in set(names) - TASKS.keys():
        raise unknown("task", name, [*TASKS, "ruler"])
    if not names:
        raise InputError("Give at least one task.")
    return list(dict.fromkeys(names))


def check_grid(lengths: Sequence[int], depths: Sequence[float], samples: int) -> None:
    if not all(0 < length <= LONGEST for length in lengths):
        raise InputError(f"A length must lie between 1 and {LONGEST:,} tokens.")
    if not depths or not all(0 <= depth <= 1 for depth in depths):
        raise InputError("A depth is a number from 0, the beginning of the text, to 1, its end.")
    if samples < 1:
        raise InputError(f"samples must be positive, not {samples}.")


def found_share(output: str, answers: Sequence[str]) -> float:
    return 100 * statistics.fmean(answer.lower() in output.lower() for answer in answers)


def wilson(score: float, count: int) -> list[float]:
    """The 95% interval of a percentage. Partial scores vary less than all-or-nothing ones, so for them it errs wide."""
    share, spread = score / 100, statistics.NormalDist().inv_cdf(0.975) ** 2 / count
    half = math.sqrt(spread * (share * (1 - share) + spread / 4))
    return [100 * min(max((share + spread / 2 + sign * half) / (1 + spread), 0), 1) for sign in (-1, 1)]


def _grouped(results: list[Sample], *names: str) -> list[dict[str, Any]]:
    groups: dict[tuple[Any, ...], list[Sample]] = {}
    for sample in results:
        groups.setdefault(tuple(sample[name] for name in names), []).append(sample)
    rows = []
    for key, group in groups.items():
        scores = [sample["score"] for sample in group if sample["score"] is not None]
        mean = statistics.fmean(scores) if scores else None
        interval = None if mean is None else wilson(mean, len(scores))
        unread = dict(Counter(sample["unread"] for sample in group if sample["score"] is None))
        rows.append(
            dict(zip(names, key)) | {"score": mean, "samples": len(scores), "interval": interval, "unread": unread}
        )
    return rows


def _longest(rows: list[dict[str, Any]], threshold: float, score: Any) -> int | None:
    return max((row["length"] for row in rows if not row["unread"] and score(row) >= threshold), default=None)
