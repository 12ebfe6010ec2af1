"""The documents of a batch, listed on the host."""

from typing import NamedTuple

from torch import Tensor

from hf_longctx.segments import Segments


class Document(NamedTuple):
    row: int
    begin: int  # the column of its first query
    end: int
    earlier: int  # how many of the row's cached keys are its own


def documents(batch: int, length: int, cached: int, starts: Tensor | None, past: Tensor | None) -> tuple[Document, ...]:
    earlier = [cached] * batch if past is None else past.clamp(max=cached).tolist()
    fresh = [False] * batch if starts is None else starts[:, 0].tolist()
    found, offset = [], 0
    for size in Segments(batch, length, starts).sizes():
        row, begin = divmod(offset, length)
        found.append(Document(row, begin, begin + size, 0 if begin or fresh[row] else earlier[row]))
        offset += size
    return tuple(found)
