"""Moves and scales the small matrices of a chunk of tokens, for the scans that are matrix products."""

from hf_longctx.ops.cpu.arrays import Array
from hf_longctx.ops.cpu.maths import helper
from hf_longctx.ops.cpu.simd import LANES, item, load, prefetch, store


@helper
def read_chunk(rows: Array, b: int, begin: int, column: int, out: Array) -> None:
    """One head's or group's rows of a chunk, and zeros past the last. The next head's are asked for meanwhile."""
    for t in range(len(out)):
        for p in range(0, rows.shape[3], LANES):
            count = min(LANES, rows.shape[3] - p)
            prefetch(rows, (b, begin + t, column + 1, p))
            store(out, (t, p), count, load(rows, (b, begin + t, column, p), count if begin + t < rows.shape[1] else 0))


@helper
def scale_rows(x: Array, factors: Array, row: int, out: Array) -> None:
    """out[t] ← x[t] · factors[row, t]."""
    for t in range(len(x)):
        for p in range(0, x.shape[1], LANES):
            store(out, (t, p), LANES, load(x, (t, p), LANES) * item(factors, (row, t)))
