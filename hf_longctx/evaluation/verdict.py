"""Judges an extension, by comparing the original model at its own length with the final one at both lengths."""

import gc
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NotRequired

from hf_longctx.evaluation import judging
from hf_longctx.evaluation.intervals import Estimate
from hf_longctx.evaluation.judging import Check, Judgement, Losses, Outcome, Paired, Standard
from hf_longctx.evaluation.quiz.items import Item
from hf_longctx.evaluation.quiz.rows import Marked, Row, put
from hf_longctx.evaluation.quiz.texts import STAND_IN
from hf_longctx.evaluation.recall import Recall, build_rows, summed_up
from hf_longctx.evaluation.retrieval import check_grid
from hf_longctx.evaluation.running import Running, measure_running
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import DataNames, Reader, Report
from hf_longctx.messages import logger, progress

MOST_ROWS = 8
SHORT_TEXT = 1024  # tokens of each row on which the perplexity of short text is measured
Numbered = tuple[int, Row]


class Side(Recall):
    short_perplexity: float


class VerdictReport(Report):
    outcome: Outcome
    worked: bool | None  # None if the outcome is unclear
    sentence: str
    samples: int  # the rows that were read
    short_length: int
    counted: list[str]
    checks: dict[str, Check]
    shares: dict[str, Estimate]  # that the final model keeps at the new length, of each counted kind
    floors: dict[str, float]
    original: Side
    final: Side
    final_short: NotRequired[Recall]
    running: NotRequired[dict[str, Running]]  # of the original and the final model, after a conversion


@dataclass
class _Readings:
    """What has been measured so far, row by row."""

    rows: list[Numbered] = field(default_factory=list)
    floor: list[Marked] = field(default_factory=list)
    original: list[Marked] = field(default_factory=list)
    short: list[Marked] = field(default_factory=list)
    long: list[Marked] = field(default_factory=list)
    short_losses: list[Losses] = field(default_factory=list)

    def paired(self) -> list[Paired]:
        scores = []
        for (number, row), *marked in zip(self.rows, self.floor, self.original, self.short, self.long):
            for asked, *results in zip(row.asked, *(side.results for side in marked)):
                scores.append(Paired(number, asked.kind, 100 * asked.question.chance, *(r["score"] for r in results)))
        return scores

    def judged(self, standard: Standard) -> Judgement:
        far = [
            Losses(number, statistics.fmean(original.sequel_losses), statistics.fmean(final.sequel_losses))
            for (number, row), original, final in zip(self.rows, self.original, self.long)
            if row.sequel
        ]
        return judging.judge(self.paired(), self.short_losses, far, standard)


def measure_verdict(
    original: Callable[[], Reader],
    final: Callable[[], Reader],
    documents: Iterable[Document] | None,
    lengths: tuple[int, int],
    *,
    questions: Sequence[Item] = (),
    samples: int = MOST_ROWS,
    read_all: bool = False,
    seed: int = 0,
    data: DataNames = None,
) -> VerdictReport:
    """Ask both models the same questions, and judge the extension. `lengths` are the original's and the new one.

    It reads more rows while the outcome is open, up to `samples`, or with `read_all` always that many. One model is
    loaded at a time.
    """
    check_grid(lengths, samples)
    (own, new), short_text = lengths, min(SHORT_TEXT, lengths[0] // 2)
    reader, found = original(), _Readings()
    was_hybrid = _has_had(reader, "hybrid")
    planned = build_rows(reader, documents, questions, lengths, samples, seed)
    for count in [samples] if read_all else judging.looks(samples):
        numbers = range(len(found.short_losses), count)
        rows = [(number, row) for number in numbers for row in planned[number]]
        texts = [reader.encoder.prompt("", chat=False) + planned[number][0].text[-short_text:] for number in numbers]
        if found.rows:
            logger.info(f"The outcome is still open, so the verdict goes on to {count} rows.")
            del reader
            reader = _load(original)
        found.rows += rows
        found.floor += _put_all(reader, [(number, row.without_sources()) for number, row in rows], None)
        found.original += _put_all(reader, rows, own)
        before = _mean_losses(reader, texts)
        del reader
        reader = _load(final)
        short = _put_all(reader, rows, own)
        found.short += short
        found.long += short if new == own else _put_all(reader, rows, new)
        found.short_losses += map(Losses, numbers, before, _mean_losses(reader, texts))
        standard = judging.CONVERSION if _has_had(reader, "hybrid") and not was_hybrid else judging.EXTENSION
        judgement = found.judged(standard)
        if judgement.outcome != "unclear" or not judgement.counted:
            break

    scores, losses = found.paired(), found.short_losses
    floors = summed_up(found.floor, 0)["kinds"]
    report: VerdictReport = {
        **reader.describe("verdict", data or (STAND_IN if documents is None else None), seed),
        "outcome": judgement.outcome,
        "worked": {"worked": True, "failed": False}.get(judgement.outcome),
        "sentence": judging.sentence(judgement, own, new, count, standard.subject, _advice(reader, standard)),
        "samples": count,
        "short_length": short_text,
        "counted": judgement.counted,
        "checks": judgement.checks,
        "shares": {kind: judging.share([s for s in scores if s.kind == kind], "long") for kind in judgement.counted},
        "floors": {kind: floor["score"] or 0 for kind, floor in floors.items()},
        "original": _side(found.original, own, [loss.original for loss in losses]),
        "final": _side(found.long, new, [loss.final for loss in losses]),
        "final_short": summed_up(found.short, own),
    }
    if standard is judging.CONVERSION:
        prompt = planned[0][0].text + planned[0][0].sequel
        running = measure_running(reader.model, prompt)
        del reader
        report["running"] = {"original": measure_running(_load(original).model, prompt), "final": running}
    return report


def _load(load: Callable[[], Reader]) -> Reader:
    gc.collect()  # frees the other model, whose modules may refer to each other
    return load()


def _put_all(reader: Reader, rows: Sequence[Numbered], length: int | None) -> list[Marked]:
    title = f"{reader.name} at {length:,}" if length else f"{reader.name} without the sources"
    return [put(reader, row, length, number) for number, row in progress(rows, title, unit="row", leave=False)]


def _mean_losses(reader: Reader, texts: Sequence[list[int]]) -> list[float]:
    return [statistics.fmean(reader.losses({"input_ids": text})) for text in texts]


def _side(marked: Sequence[Marked], length: int, short_losses: Sequence[float]) -> Side:
    return {**summed_up(marked, length), "short_perplexity": math.exp(statistics.fmean(short_losses))}


def _has_had(reader: Reader, objective: str) -> bool:
    """Whether a stage of this kind has trained the model."""
    runs = (getattr(reader.model.config, "history", None) or {}).get("runs", [])
    return any(run["settings"].get("objective") == objective for run in runs)


def _advice(reader: Reader, standard: Standard) -> str:
    if standard is judging.CONVERSION:
        return "try more steps, on text like yours, or keep more layers"
    if _has_had(reader, "recall"):
        return "try a longer run of recall training, on text like yours, or a smaller max_length"
    return "try recall training (`train --objective recall`)"
