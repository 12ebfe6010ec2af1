"""Shares rows among ranks, for a stock class. Each rank gives the family's code a stretch, as if it were the row.

Only attention lets tokens see each other, as the probe has shown, and our attention function exchanges the stretches.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from hf_longctx.models.long_rows import Rows
from hf_longctx.parallel.split import Split
from hf_longctx.segments import Layout


class Shared(NamedTuple):
    split: Split
    positions: Tensor  # of the whole rows
    own: slice  # this rank's columns


SHARED: ContextVar[Shared | None] = ContextVar("shared", default=None)  # of the pass that is running


@contextlib.contextmanager
def own_stretch(ids: Tensor, targets: Tensor, layout: Layout, group: dist.ProcessGroup) -> Iterator[Rows]:
    """Yield this rank's stretch of the rows. Meanwhile, masks and rotations are made for the whole ones."""
    padding = layout.segments.padding()
    positions = layout.positions if padding is None else layout.positions.masked_fill(padding, 0)
    rows = Rows(layout.arrange(ids), layout.arrange(targets), positions, layout.segments.starts, None)
    rows = rows.padded(-ids.shape[1] % group.size())
    stretch = rows.ids.shape[1] // group.size()
    own = slice(stretch * group.rank(), stretch * (group.rank() + 1))
    before = SHARED.set(Shared(Split(group, rows.layout().segments), rows.positions, own))
    try:
        yield rows.part(own.start, own.stop)
    finally:
        SHARED.reset(before)
