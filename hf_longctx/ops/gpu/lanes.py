"""Tiles in which each thread of a warp holds one channel, with all of its states in registers.

Triton chooses layouts itself: it gives a thread four neighbours in memory, and lays the other axis along the lanes. So
states are loaded and stored as (N / 4 × channels, 4), and are computed with as (N / 4, channels, 4).
"""

import triton
import triton.language as tl

from hf_longctx.ops.gpu.maths import load_number, store_number
from hf_longctx.ops.gpu.memory import Value

LANES = tl.constexpr(32)


@triton.jit
def lanes() -> Value:
    """The channels of a tile, for a value that has no states."""
    return tl.arange(0, LANES)[None, :, None]


@triton.jit
def state_indices(N: tl.constexpr) -> Value:
    """The channels and the states of a tile as it is loaded. What channels share is loaded by every lane."""
    row = tl.arange(0, N // 4 * LANES)[:, None]
    return row % LANES, row // LANES * 4 + tl.arange(0, 4)[None, :]


@triton.jit
def unfold(number: Value) -> Value:
    """From the shape in which states are loaded to the one in which they are used."""
    return [tl.reshape(part, (part.shape[0] // LANES, LANES, 4)) for part in number]


@triton.jit
def load_states(x: Value, index: Value) -> Value:
    return unfold(load_number(x, index))


@triton.jit
def store_states(x: Value, index: Value, number: Value, mask: Value = True) -> None:
    store_number(x, index, [tl.reshape(part, (part.shape[0] * LANES, 4)) for part in number], mask)


@triton.jit
def sum_states(x: Value) -> Value:
    return tl.sum(tl.sum(x, 2, keep_dims=True), 0, keep_dims=True)


@triton.jit
def store_channel_sum(out: Value, index: Value, number: Value) -> None:
    """Sum a tile of numbers over its channels, and store one for each state at `index`."""
    real, n, writes = _sum_lanes(number[0])
    sums = (real, _sum_lanes(number[1])[0]) if len(number) == 2 else (real,)
    store_number(out, index + (n,), sums, writes)


@triton.jit
def _sum_lanes(tile: Value) -> Value:
    """The sums over the lanes, the state of each, and which lanes are to store them.

    In each round, two lanes divide their states between them and exchange the other halves. That takes one shuffle
    for each state in all, where `tl.sum` takes five.
    """
    lane = tl.arange(0, LANES)[:, None]
    x = tl.reshape(tl.permute(tile, (1, 0, 2)), (LANES, tile.numel // LANES))
    for turn in tl.static_range(5):
        if x.shape[1] > 1:
            even, odd = tl.split(tl.reshape(x, (LANES, x.shape[1] // 2, 2)))
            takes_odd = (lane & (1 << turn)) != 0
            x, sent = tl.where(takes_odd, odd, even), tl.where(takes_odd, even, odd)
        else:
            sent = x
        x += tl.gather(sent, tl.broadcast_to(lane ^ (1 << turn), sent.shape), 0)
    return x, tl.arange(0, x.shape[1])[None, :] * LANES + lane, lane < tile.numel // LANES
