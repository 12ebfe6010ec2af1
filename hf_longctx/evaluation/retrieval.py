"""Measures retrieval over a grid of lengths and depths, and finds the effective length from it."""

import itertools
import random
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict

from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.intervals import Score, mean_score
from hf_longctx.evaluation.quiz.rows import Row, put
from hf_longctx.evaluation.quiz.texts import STAND_IN, stand_in_texts
from hf_longctx.evaluation.tasks.ruler import TASKS, Haystack, Puzzle, noise
from hf_longctx.inference.reader import DEFAULT_LENGTH, LONGEST, DataNames, Reader, Report, UnreadError
from hf_longctx.messages import InputError, check_known, progress, say_once

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
THRESHOLD = 85.6  # RULER's: the score of Llama-2-7B-chat at 4,096 tokens
_TRIAL_ENTRIES = 256  # of a haystack, from which the tokens of an entry are estimated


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

    The default lengths halve down from the one that the model states. Needles lie in `texts` if there are any.
    """
    top = reader.context_length or DEFAULT_LENGTH
    lengths = sorted(set(lengths or [top >> n for n in range(5) if n == 0 or top >> n >= 1024]))
    depths, tasks = sorted(set(map(float, depths))), task_names(tasks)
    check_grid(lengths, samples, depths)
    prose = _Prose(texts, reader.encoder)

    def run(length: int, name: str, depth: float, number: int) -> Sample:
        task, rng = TASKS[name], random.Random(f"{seed} {name} {length} {depth} {number}")
        puzzle, placed = task.make(rng), depth if task.has_depth else None
        sample = Sample(task=name, length=length, depth=placed, answers=puzzle.answers, score=None)
        try:
            reader.check(length)
            depths = [rng.random() for _ in puzzle.needles]
            row = Row([], instruction=f"{puzzle.instruction}\n\n")
            problem = puzzle.problem(task.max_new_tokens)
            row.add(name, problem, sorted(depths) if placed is None else [placed, *depths[1:]], reader.encoder)
            row.text = _text_for(puzzle, row.room(length, reader.encoder, reader.chat), prose, rng)
            (result,) = put(reader, row, length).results
        except UnreadError as error:
            return sample | {"unread": error.reason}
        return sample | {
            "prompt_tokens": length - task.max_new_tokens,
            "output": result["given"],
            "score": result["score"],
        }

    grid = list(itertools.product(lengths, tasks, depths, range(samples)))
    with progress(grid, f"Retrieval, {reader.name}", unit="sample") as points:  # closed before any error is printed
        results = [run(*point) for point in points]
    by_length = _grouped(results, "length")
    # For each length that was read in full: its score, and the two ends of its interval.
    scores = {row["length"]: [row["score"] or 0, *(row["interval"] or ())] for row in by_length if not row["unread"]}
    effective, *interval = (max((n for n in scores if scores[n][i] >= threshold), default=None) for i in range(3))
    return {
        **reader.describe("retrieval", data or ("texts" if texts else STAND_IN), seed),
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


class _Prose:
    """The user's texts, or else the stand-in, tokenised when a task first needs them."""

    def __init__(self, texts: Sequence[str], encoder: Encoder) -> None:
        if texts and not any(text.strip() for text in texts):
            raise InputError("There is no text to hide needles in.")
        self.encoder = encoder
        self.is_given = bool(texts)
        self._texts = iter([f"{text}\n\n" for text in texts] or stand_in_texts())
        self._tokens: list[int] = []

    def draw(self, count: int, rng: random.Random) -> list[int]:
        """A stretch of `count` tokens, from among the first four times as many."""
        while len(self._tokens) < 4 * count and (text := next(self._texts, None)) is not None:
            self._tokens += self.encoder.plain(text)
        if len(self._tokens) < count:
            say_once("The text is shorter than some prompts, so it is repeated.")
        begin = rng.randint(0, min(max(len(self._tokens) - count, 0), 3 * count))
        return list(itertools.islice(itertools.cycle(self._tokens), begin, begin + count))


def _text_for(puzzle: Puzzle, room: int, prose: _Prose, rng: random.Random) -> list[int]:
    if room < 1:
        raise InputError("The prompt is too short for this task. Choose a greater length.")
    if callable(puzzle.haystack):
        return _fitted(puzzle.haystack, room, prose.encoder)
    if puzzle.haystack == "prose" or prose.is_given:
        return prose.draw(room, rng)
    return list(itertools.islice(itertools.cycle(prose.encoder.plain(noise(1))), room))


def _fitted(haystack: Haystack, room: int, encoder: Encoder) -> list[int]:
    """The haystack with as many entries as fit. It is never cut, which would change its counts, and dots fill it up."""
    count = _TRIAL_ENTRIES * room // len(encoder.plain(haystack(_TRIAL_ENTRIES)))
    while len(ids := encoder.plain(haystack(count))) > room:
        if count == 0:
            raise InputError("The prompt is too short for this task. Choose a greater length.")
        count = min(count - 1, count * room // len(ids))
    return list(itertools.islice(itertools.cycle(encoder.plain(" ...")), room - len(ids))) + ids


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
