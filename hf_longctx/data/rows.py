"""Decides which tokens go in which row, from the documents' lengths alone."""

import bisect
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from hf_longctx.messages import InputError, unknown

Overflow = Literal["split", "split_texts", "truncate", "drop"]
Strategy = Literal["best_fit", "concatenate"]
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class PackingPlan:
    """Pieces of documents, row by row. Row r holds the pieces `rows[r]` to `rows[r + 1]`."""

    documents: Ints
    begins: Ints
    sizes: Ints
    rows: Ints
    too_long: int  # documents
    dropped_tokens: int


def plan_rows(
    lengths: Ints,
    length: int,
    overflow: Overflow,
    strategy: Strategy = "best_fit",
    chats: Mapping[int, Ints] | None = None,
) -> PackingPlan:
    """`chats` has the documents that stay in one piece. For one that is too long, it says where its answers end."""
    for what, value, kind in (("overflow policy", overflow, Overflow), ("packing strategy", strategy, Strategy)):
        if value not in get_args(kind):
            raise unknown(what, value, get_args(kind))
    if length < 1:
        raise InputError(f"The row length must be positive, not {length}.")
    chats, too_long = chats or {}, lengths > length
    longest = {"truncate": length, "drop": 0}.get(overflow, lengths)
    kept = np.where(too_long, longest, lengths)
    long_chats = {document: chats[document] for document in np.flatnonzero(too_long).tolist() if document in chats}
    if overflow == "split":
        _check_answers_fit(long_chats.values(), length)
    for document, ends in long_chats.items():
        kept[document] = ends[ends <= min(length, kept[document])].max(initial=0)
    counts = -(-kept // length) if strategy == "best_fit" else np.sign(kept)
    documents, begins = np.repeat(np.arange(len(kept)), counts), ramps(counts) * length
    sizes = np.minimum(kept[documents] - begins, length) if strategy == "best_fit" else kept[documents]

    if strategy == "best_fit":
        order = np.argsort(-sizes, kind="stable")
        row_of = _best_fit(sizes[order].tolist(), length)
        order = order[np.argsort(row_of, kind="stable")]
        documents, begins, sizes = documents[order], begins[order], sizes[order]
    else:
        documents, begins, sizes, row_of = _concatenate(
            zip(documents.tolist(), begins.tolist(), sizes.tolist()), length, chats
        )
    rows = np.concatenate([[0], np.bincount(row_of).cumsum()])
    return PackingPlan(documents, begins, sizes, rows, int(too_long.sum()), int(lengths.sum() - sizes.sum()))


def _check_answers_fit(chats: Iterable[Ints], length: int) -> None:
    if needed := [int(ends[-1]) for ends in chats if len(ends) and ends[-1] > length]:
        raise InputError(
            f"{len(needed):,} chats have answers beyond a row of {length:,} tokens, and a split would teach those "
            f"without what they answer. Use rows of {max(needed):,} tokens, or set overflow to split_texts, which "
            "keeps each chat up to the last answer that fits."
        )


def _concatenate(pieces: Iterable[tuple[int, int, int]], length: int, whole: Container[int]) -> Ints:
    """In order, cut at the rows' ends. Returns each piece's document, beginning, size and row."""
    placed, filled = [], 0
    for document, begin, size in pieces:
        if document in whole and filled % length + size > length:
            filled += -filled % length
        while size:
            part = min(size, length - filled % length)
            placed.append((document, begin, part, filled // length))
            begin, size, filled = begin + part, size - part, filled + part
    return np.array(placed, dtype=np.int64).reshape(-1, 4).T


def ramps(sizes: Ints) -> Ints:
    """0 … size − 1 for each size, end to end."""
    return np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)


def _best_fit(sizes: list[int], length: int) -> Ints:
    """The row of each piece: the fullest that still has room for it."""
    rooms: list[int] = []  # sorted and distinct, so there are at most `length`
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    chosen, opened = [], 0
    for size in sizes:
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            row, room, opened = opened, length, opened + 1
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[at]
        if left := room - size:
            if not rows_with[left]:
                bisect.insort(rooms, left)
            rows_with[left].append(row)
        chosen.append(row)
    return np.array(chosen, dtype=np.int64)
