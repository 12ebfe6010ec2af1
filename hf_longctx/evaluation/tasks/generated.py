"""Builds the rows that hold the generated kinds of task."""

import copy
import random
from collections.abc import Iterable, Sequence

from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.quiz.question import Material, Problem
from hf_longctx.evaluation.quiz.rows import Row
from hf_longctx.evaluation.quiz.texts import cut_texts
from hf_longctx.evaluation.tasks import KINDS
from hf_longctx.evaluation.tasks.words import NAMES
from hf_longctx.inference.losses import Document
from hf_longctx.messages import InputError

_MOST_ALIKE = 6  # sources of one kind
_SEQUEL = 256  # tokens
_LEAST_TEXT = 1 / 4  # of the shortest row


def generated_rows(
    documents: Iterable[Document], lengths: Sequence[int], count: int, encoder: Encoder, chat: bool, seed: int
) -> list[Row]:
    """Build `count` rows that can each be laid out at all of `lengths`. Where not every kind fits, they take turns."""
    shortest, rows = min(lengths), []
    alike, sequel = max(2, min(_MOST_ALIKE, shortest // 256)), min(_SEQUEL, shortest // 8)
    for number, ids in enumerate(cut_texts(documents, max(lengths), count)):
        ids = encoder.run_on(ids)
        row = Row(ids[: len(ids) - sequel], sequel=ids[len(ids) - sequel :])
        names = iter(random.Random(f"{seed} {number}").sample(NAMES, len(NAMES)))
        kinds, first = list(KINDS), number % len(KINDS)
        for kind in kinds[first:] + kinds[:first]:
            rng = random.Random(f"{seed} {number} {kind}")
            problem = KINDS[kind](Material(rng, alike, names, ids, encoder))
            grown = _with(row, kind, problem, rng, encoder)
            if grown.room(shortest, encoder, chat) >= _LEAST_TEXT * shortest:
                row = grown
        if not row.asked:
            raise InputError(
                f"A row of {shortest:,} tokens is too short to measure recall on. Choose a greater length."
            )
        rows.append(row)
    return rows


def _with(row: Row, kind: str, problem: Problem, rng: random.Random, encoder: Encoder) -> Row:
    """A copy of the row with the problem's sources spread evenly over it, in a random order."""
    count, grown = len(problem.sources), copy.copy(row)
    depths = [(part + rng.random()) / count for part in rng.sample(range(count), count)]
    grown.sources, grown.asked = list(row.sources), list(row.asked)
    grown.add(kind, problem, depths, encoder)
    return grown
