"""Measures recall: whether a model answers questions about what lies far back, by kind of task and by depth."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypedDict

from hf_longctx.evaluation.intervals import Score, mean_score
from hf_longctx.evaluation.quiz.items import Item
from hf_longctx.evaluation.quiz.rows import Marked, Row, Scored, put
from hf_longctx.evaluation.quiz.texts import STAND_IN, stand_in_documents
from hf_longctx.evaluation.retrieval import check_grid
from hf_longctx.evaluation.tasks import KINDS
from hf_longctx.evaluation.tasks.generated import generated_rows
from hf_longctx.evaluation.tasks.own import OWN, own_rows
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import DEFAULT_LENGTH, DataNames, Reader, Report, UnreadError
from hf_longctx.messages import progress

DEPTH_BINS = 4


class DepthScore(Score):
    begin: float
    end: float


class KindScore(Score):
    depths: list[DepthScore]


class Recall(TypedDict):
    """How one model did at one length."""

    length: int
    kinds: dict[str, KindScore]
    last_tokens: int
    last_perplexity: float | None  # of that many tokens at the end of each row
    unread: dict[str, int]
    results: list[Scored]


class RecallReport(Report):
    samples: int
    floors: dict[str, float]  # each kind's score without its sources
    lengths: list[Recall]


def measure_recall(
    reader: Reader,
    documents: Iterable[Document] | None = None,
    *,
    questions: Sequence[Item] = (),
    lengths: Sequence[int] | None = None,
    samples: int = 4,
    seed: int = 0,
    data: DataNames = None,
) -> RecallReport:
    """Score `samples` rows of each length, cut from `documents`. The default length is the one that the model states.

    Every length is asked the same questions. The user's own `questions` get as many rows again. `data` names the
    documents in the report.
    """
    lengths = sorted(set(lengths or [reader.context_length or DEFAULT_LENGTH]))
    check_grid(lengths, samples)
    rows = [
        (n, row)
        for n, own in enumerate(build_rows(reader, documents, questions, lengths, samples, seed))
        for row in own
    ]
    found = [_recall_at(reader, rows, length) for length in lengths]
    floors = _recall_at(reader, [(number, row.without_sources()) for number, row in rows], None)["kinds"]
    return {
        **reader.describe("recall", data or (STAND_IN if documents is None else None), seed),
        "samples": samples,
        "floors": {kind: floor["score"] or 0 for kind, floor in floors.items()},
        "lengths": found,
    }


def build_rows(
    reader: Reader,
    documents: Iterable[Document] | None,
    questions: Sequence[Item],
    lengths: Sequence[int],
    samples: int,
    seed: int,
) -> list[list[Row]]:
    """For each sample, a row of the generated kinds, and one of the user's questions while any are left."""
    encoder, chat = reader.encoder, reader.chat
    documents = stand_in_documents(encoder) if documents is None else documents
    generated = generated_rows(documents, lengths, samples, encoder, chat, seed)
    padding = generated[0].text + generated[0].sequel
    own = own_rows(questions, padding, lengths, samples, encoder, chat, seed) if questions else []
    return [[row, *own[number : number + 1]] for number, row in enumerate(generated)]


def _recall_at(reader: Reader, rows: Sequence[tuple[int, Row]], length: int | None) -> Recall:
    marked, unread = [], Counter[str]()
    title = f"Recall at {length:,}" if length else "Floors"
    for number, row in progress(rows, f"{title}, {reader.name}", unit="row", leave=False):
        try:
            marked.append(put(reader, row, length, number))
        except UnreadError as error:
            unread[error.reason] += 1
    return summed_up(marked, length or 0) | {"unread": dict(unread)}


def summed_up(marked: Sequence[Marked], length: int) -> Recall:
    results = [result for row in marked for result in row.results]
    by_kind = {kind: [result for result in results if result["kind"] == kind] for kind in (*KINDS, OWN)}
    losses = [loss for row in marked for loss in row.sequel_losses]
    return {
        "length": length,
        "kinds": {kind: by_depth(own) for kind, own in by_kind.items() if own},
        "last_tokens": max((len(row.sequel_losses) for row in marked), default=0),
        "last_perplexity": math.exp(statistics.fmean(losses)) if losses else None,
        "unread": {},
        "results": results,
    }


def by_depth(results: Sequence[Scored]) -> KindScore:
    depths: list[DepthScore] = []
    for part in range(DEPTH_BINS):
        inside = [result for result in results if min(int(result["depth"] * DEPTH_BINS), DEPTH_BINS - 1) == part]
        depths.append({"begin": part / DEPTH_BINS, "end": (part + 1) / DEPTH_BINS, **_mean(inside)})
    return {**_mean(results), "depths": depths}


def _mean(results: Sequence[Scored]) -> Score:
    return mean_score([result["score"] for result in results], [result["row"] for result in results])
