"""Decides which tokens go in which row, from the documents' lengths alone."""

import bisect
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from hf_longctx.messages import InputError, unknown

Overflow = Literal["split", "truncate", "drop"]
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


def plan_rows(lengths: Ints, length: int, overflow: Overflow) -> PackingPlan:
    if overflow not in get_args(Overflow):
        raise unknown("overflow policy", overflow, get_args(Overflow))
    if length < 1:
        raise InputError(f"The row length must be positive, not {length}.")
    too_long = lengths > length
    kept = lengths if overflow == "split" else np.where(too_long, length if overflow == "truncate" else 0, lengths)
    counts = -(-kept // length)
    documents = np.repeat(np.arange(len(kept)), counts)
    begins = ramps(counts) * length
    sizes = np.minimum(kept[documents] - begins, length)

    order = np.argsort(-sizes, kind="stable")
    row_of = _best_fit(sizes[order].tolist(), length)
    order = order[np.argsort(row_of, kind="stable")]
    rows = np.concatenate([[0], np.bincount(row_of).cumsum()])
    dropped = int(lengths.sum() - kept.sum())
    return PackingPlan(documents[order], begins[order], sizes[order], rows, int(too_long.sum()), dropped)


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
