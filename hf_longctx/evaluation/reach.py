"""Finds how far a model really reads, which is often less than the length that it states."""

import itertools
from collections.abc import Iterable

from hf_longctx.evaluation import judging
from hf_longctx.evaluation.quiz.rows import put
from hf_longctx.evaluation.recall import build_rows
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import Reader
from hf_longctx.messages import logger, progress

SHORTEST = 2048  # tokens. A row's sources take most of a shorter one.
_SEED = 1  # not the verdict's, whose questions must not be those that the length was chosen on


def find_reach(reader: Reader, documents: Iterable[Document] | None, stated: int, samples: int) -> int:
    """The greatest of `stated` and its halvings up to which the model keeps most of its recall on short rows."""
    lengths = [stated]
    while lengths[0] // 2 >= SHORTEST:
        lengths.insert(0, lengths[0] // 2)
    if len(lengths) == 1:
        return stated
    rows = [row for (row,) in build_rows(reader, documents, (), lengths, samples, _SEED)]
    asked = [(number, asked) for number, row in enumerate(rows) for asked in row.asked]

    def scores_at(length: int | None) -> list[float]:
        shown = progress(rows, f"Reach at {length:,}" if length else "Floors", unit="row", leave=False)
        marked = [put(reader, row if length else row.without_sources(), length) for row in shown]
        return [result["score"] for row in marked for result in row.results]

    floors, short = scores_at(None), scores_at(lengths[0])
    for reach, length in itertools.pairwise(lengths):
        scores = [
            judging.Paired(number, own.kind, 100 * own.question.chance, floor, at_short, at_short, at_length)
            for (number, own), floor, at_short, at_length in zip(asked, floors, short, scores_at(length))
        ]
        counted = judging.counted_kinds(scores)
        if not counted:  # it can do none of the tasks, so there is nothing to lose
            break
        kept = judging.share([score for score in scores if score.kind in counted], "long")
        logger.info(f"At {length:,} tokens the {reader.name} keeps {judging.in_percent(kept)} of its recall.")
        if kept["value"] < judging.LEAST_SHARE:
            logger.info(f"It states {stated:,} tokens and reads {reach:,}, so the verdict measures it there.")
            return reach
    return stated
