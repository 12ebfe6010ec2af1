"""Attention for many queries on a CPU, forward and backward, in float32 or on AMX in bfloat16.

The queries of all heads that share a key head are the columns of one matrix: column n is token n // group, in head
n % group. They lie along a vector's lanes, so a softmax needs no sum across lanes. A tile of columns meets a block of
keys at a time, and each block is laid out once for a whole bundle of tiles. Threads take the tiles in turn.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_longctx.ops.cpu import amx
from hf_longctx.ops.cpu.arrays import Array, as_stored
from hf_longctx.ops.cpu.launch import Kernel, threads_for
from hf_longctx.ops.cpu.maths import LOG2E, add_to, allocating, exp2, helper, inline, scratch
from hf_longctx.ops.cpu.matrices import copy, transpose
from hf_longctx.ops.cpu.simd import HAS_AMX, LANES, at_least, load, store, total, vector

TYPES = (torch.float32, torch.bfloat16) if HAS_AMX else (torch.float32,)

_TILE = 64  # columns
_BLOCK = 256  # keys
_BUNDLE = 32  # tiles
_NOTHING = -1e30  # the level of a query that has seen no key
_TOO_HEAVY = 2.0**18  # a tile's sum of weights, from which its levels are raised
_LEVEL, _MASS, _ADDED = range(3)  # of each column: the score whose weight is 1, all its weights, and one block's


class Band(NamedTuple):
    """Query i sees the keys from `first + i` to `last + i`, of which at least one must exist."""

    first: int
    last: int
    group: int
    keys: int
    block: int


def forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, first: int, last: int) -> None:
    """Fill in `out`, which is like q, and the scores' log-sum-exp, (batch, heads, length).

    q is (batch, heads, length, d), k and v are (batch, kv_heads, keys, d), and the scale is positive.
    """
    _forward(*_plan(q, k, first, last), float(scale), *map(as_stored, (lse, out, q, k, v)))


def backward(
    grad: Tensor, saved: tuple[Tensor, ...], sums: tuple[Tensor, ...], scale: float, first: int, last: int
) -> None:
    """Add the gradients of q, k and v to `sums`, in float32. `saved` is q, k, v, the output and the log-sum-exp."""
    workers, band = _plan(saved[0], saved[1], first, last)
    arrays = tuple(map(as_stored, sums)), tuple(map(as_stored, saved)), as_stored(grad)
    for turn in range(workers):  # in a turn, no two workers have the same keys, so the sums need no lock
        _backward(workers, turn, band, float(scale), *arrays)


def _plan(q: Tensor, k: Tensor, first: int, last: int) -> tuple[int, Band]:
    """The number of threads, and the band."""
    keys = k.shape[2]
    block = min(_BLOCK, keys + -keys % amx.SIDE)
    return threads_for(q.shape[:3].numel() * keys), Band(first, last, q.shape[1] // k.shape[1], keys, block)


@allocating
def _bundles(worker: int, workers: int, q: Array, group: int) -> list[tuple[int, int, int, int]]:
    """A worker's bundles: the row, the key head, and the first and last tile. Every `workers`th tile belongs."""
    tiles, heads, found = -(-q.shape[2] * group // _TILE), q.shape[1] // group, []
    for b, h in np.ndindex(len(q), heads):
        for low in range((worker + b * heads + h) % workers, tiles, workers * _BUNDLE):
            found.append((b, h, low, low + min(_BUNDLE - 1, (tiles - 1 - low) // workers) * workers))
    return found


@allocating
def _stack(count: int, rows: int, columns: int, like: Array) -> Array:
    return scratch(count * rows, columns, like).reshape(count, rows, columns)


@inline
def _reach(band: Band, low: int, high: int) -> tuple[int, int]:
    """The first key that the tiles from `low` to `high` see, and the one after the last."""
    begin = max(band.first + low * _TILE // band.group, 0)
    return begin, min(band.last + ((high + 1) * _TILE - 1) // band.group + 1, band.keys)


@inline
def _keys_needed(band: Band, tile: int, first_key: int) -> int:
    """How many of a block's keys a tile has to score. That is 0 if it sees none."""
    begin, end = _reach(band, tile, tile)
    count = min(end - first_key, band.block) if begin < first_key + band.block else 0
    return max(count + -count % amx.SIDE, 0)


@inline
def _place(band: Band, h: int, tile: int, column: int) -> tuple[int, int]:
    """A column's head and token."""
    token, head = divmod(tile * _TILE + column, band.group)
    return h * band.group + head, token


@helper
def _gather(x: Array, band: Band, h: int, tile: int, rows: Array) -> None:
    """Copy each of a tile's columns from x, (heads, length, d), to a row. Zeros stand for what is not there."""
    for c in range(_TILE):
        head, token = _place(band, h, tile, c)
        for f in range(0, rows.shape[1], LANES):
            store(rows, (c, f), LANES, load(x, (head, token, f), x.shape[2] - f if token < x.shape[1] else 0))


@helper
def _score(band: Band, tile: int, begin: int, keys: Array, queries: Array, scores: Array) -> None:
    """Fill in the scores of the keys from `begin` on, a row for each, with -inf where a query does not see a key."""
    amx.matmul(scores, 0.0, keys, queries)
    low = tile * _TILE
    earliest, latest = low // band.group, (low + _TILE - 1) // band.group
    if band.first + latest <= begin and begin + len(scores) <= min(band.last + earliest + 1, band.keys):
        return
    for t in range(len(scores)):
        seeing = (begin + t - band.last) * band.group - low if begin + t < band.keys else _TILE
        for c in range(0, min(seeing, _TILE), LANES):
            store(scores, (t, c), seeing - c, -np.inf)
        for c in range(max((begin + t - band.first + 1) * band.group - low, 0), _TILE):
            scores[t, c] = -np.inf


@helper
def _exponentiate(scores: Array, scale: float, softmax: Array, weights: Array) -> float:
    """Fill in the weights and each column's sum of them. Returns the sum of all that are numbers."""
    softmax[_ADDED] = 0
    for t in range(0, len(scores), 2):
        for c in range(0, _TILE, LANES):
            level = load(softmax, (_LEVEL, c), LANES)
            upper = amx.exp2(load(scores, (t, c), LANES) * scale - level, weights)
            lower = amx.exp2(load(scores, (t + 1, c), LANES) * scale - level, weights)
            amx.put_rows(weights, t, c, upper, lower)
            add_to(softmax, (_ADDED, c), LANES, upper + lower)
    added = vector(0.0)
    for c in range(0, _TILE, LANES):
        added += at_least(0.0, load(softmax, (_ADDED, c), LANES))
    return total(added)


@helper
def _weigh(scores: Array, scale: float, softmax: Array, sums: Array, weights: Array) -> None:
    """Turn scores into weights, relative to each column's level, which is its highest score up to some earlier block.

    The levels are raised only when the weights grow too large, and the earlier sums then shrink.
    """
    if _exponentiate(scores, scale, softmax, weights) > _TOO_HEAVY:
        for c in range(0, _TILE, LANES):
            before = level = load(softmax, (_LEVEL, c), LANES)
            for t in range(len(scores)):
                level = at_least(level, load(scores, (t, c), LANES) * scale)
            shrink = exp2(before - level)
            store(softmax, (_LEVEL, c), LANES, level)
            store(softmax, (_MASS, c), LANES, load(softmax, (_MASS, c), LANES) * shrink)
            for f in range(len(sums)):
                store(sums, (f, c), LANES, load(sums, (f, c), LANES) * shrink)
        _exponentiate(scores, scale, softmax, weights)
    for c in range(0, _TILE, LANES):
        add_to(softmax, (_MASS, c), LANES, load(softmax, (_ADDED, c), LANES))


@Kernel
def _forward(
    worker: int, workers: int, band: Band, scale: float, lse: Array, out: Array, q: Array, k: Array, v: Array
) -> None:
    length, width = q.shape[2:]
    d, block, tiles = width + -width % amx.SIDE, band.block, min(_BUNDLE, -(-length * band.group // _TILE))
    queries, sums = _stack(tiles, d, _TILE, q), _stack(tiles, d, _TILE, lse)
    softmax = _stack(tiles, 3, _TILE, lse)
    keys, values_T, weights = scratch(block, d, q), scratch(d, block, q), scratch(block, _TILE, q)
    rows, columns, scores = scratch(_TILE, d, lse), scratch(d, _TILE, lse), scratch(block, _TILE, lse)
    spare = scratch(block, d, lse), scratch(d, block, lse)
    rate = np.float32(scale * LOG2E)
    amx.start(q)
    for b, h, low, high in _bundles(worker, workers, q, band.group):
        bundle = range(low, high + 1, workers)
        for n, tile in enumerate(bundle):
            _gather(q[b], band, h, tile, rows)
            transpose(rows, columns)
            amx.lay_out(columns, queries[n])
            sums[n], softmax[n, _LEVEL], softmax[n, _MASS] = 0, _NOTHING, 0
        begin, end = _reach(band, low, high)
        for key in range(begin, end, block):
            own = slice(key, key + block)
            copy(k[b, h, own], keys)
            _copy_transposed(v[b, h, own], spare, values_T)
            for n, tile in enumerate(bundle):
                count = _keys_needed(band, tile, key)
                if count:
                    _score(band, tile, key, keys, queries[n], scores[:count])
                    _weigh(scores[:count], rate, softmax[n], sums[n], weights)
                    amx.matmul(sums[n], 1.0, values_T, weights[:count])
        for n, tile in enumerate(bundle):
            transpose(sums[n], rows)
            for c in range(min(_TILE, length * band.group - tile * _TILE)):
                (head, token), mass = _place(band, h, tile, c), softmax[n, _MASS, c]
                # It is rounded only once, since backward's weights are no more exact than it is.
                lse[b, head, token] = (softmax[n, _LEVEL, c] + np.log2(np.float64(mass))) * scale / rate
                for f in range(0, width, LANES):
                    store(out, (b, head, token, f), width - f, load(rows, (c, f), LANES) * (1 / mass))
    amx.stop(q)


@helper
def _copy_transposed(x: Array, spare: tuple[Array, Array], out: Array) -> None:
    copy(x, spare[0])
    transpose(spare[0], spare[1])
    copy(spare[1], out)


@helper
def _through_softmax(scores: Array, d_weights: Array, scale: float, softmax: Array, results: tuple[Array, ...]) -> None:
    """Fill in the weights, and the scores' gradient as a left and as a right operand.

    `softmax` holds each column's log-sum-exp, and the product of its output with that one's gradient.
    """
    weights, d_left, d_right = results
    for t in range(0, len(scores), 2):
        for c in range(0, _TILE, LANES):
            level, mean = load(softmax, (0, c), LANES), load(softmax, (1, c), LANES)
            upper = amx.exp2((load(scores, (t, c), LANES) * scale - level) * LOG2E, weights)
            lower = amx.exp2((load(scores, (t + 1, c), LANES) * scale - level) * LOG2E, weights)
            d_upper = upper * (load(d_weights, (t, c), LANES) - mean)
            d_lower = lower * (load(d_weights, (t + 1, c), LANES) - mean)
            amx.put_plainly(weights, t, c, upper, lower)
            amx.put_plainly(d_left, t, c, d_upper, d_lower)
            amx.put_rows(d_right, t, c, d_upper, d_lower)


@helper
def _add_rows(rows: Array, factor: float, sums: Array) -> None:
    for t in range(len(sums)):
        for f in range(0, sums.shape[1], LANES):
            add_to(sums, (t, f), sums.shape[1] - f, load(rows, (t, f), LANES) * factor)


@Kernel
def _backward(
    worker: int,
    workers: int,
    turn: int,
    band: Band,
    scale: float,
    sums: tuple[Array, ...],
    saved: tuple[Array, ...],
    d_out: Array,
) -> None:
    (q, k, v, out, lse), (d_q, d_k, d_v) = saved, sums
    length, width = q.shape[2:]
    d, block, tiles = width + -width % amx.SIDE, band.block, min(_BUNDLE, -(-length * band.group // _TILE))
    queries, queries_T = _stack(tiles, _TILE, d, q), _stack(tiles, d, _TILE, q)
    d_outputs, d_outputs_T = _stack(tiles, _TILE, d, q), _stack(tiles, d, _TILE, q)
    d_queries_T, softmax = _stack(tiles, d, _TILE, lse), _stack(tiles, 2, _TILE, lse)
    keys, keys_T, values = scratch(block, d, q), scratch(d, block, q), scratch(block, d, q)
    weights, d_left, d_right = scratch(block, _TILE, q), scratch(block, _TILE, q), scratch(block, _TILE, q)
    scores, d_weights = scratch(block, _TILE, lse), scratch(block, _TILE, lse)
    d_keys, d_values = scratch(block, d, lse), scratch(block, d, lse)
    rows, outputs, columns = scratch(_TILE, d, lse), scratch(_TILE, d, lse), scratch(d, _TILE, lse)
    spare = scratch(block, d, lse), scratch(d, block, lse)
    amx.start(q)
    for b, h, low, high in _bundles(worker, workers, q, band.group):
        bundle, (begin, end) = range(low, high + 1, workers), _reach(band, low, high)
        first_block = begin // block + (worker + turn - begin // block) % workers
        if first_block * block >= end:
            continue
        for n, tile in enumerate(bundle):
            for x, plain, transposed in ((q, queries, queries_T), (d_out, d_outputs, d_outputs_T)):
                _gather(x[b], band, h, tile, rows)
                transpose(rows, columns)
                amx.lay_out(rows, plain[n])
                amx.lay_out(columns, transposed[n])
            _gather(out[b], band, h, tile, outputs)
            d_queries_T[n], softmax[n] = 0, 0
            for c in range(min(_TILE, length * band.group - tile * _TILE)):
                (head, token), mean = _place(band, h, tile, c), vector(0.0)
                for f in range(0, d, LANES):
                    mean += load(rows, (c, f), LANES) * load(outputs, (c, f), LANES)
                softmax[n, 0, c], softmax[n, 1, c] = lse[b, head, token], total(mean)
        for key in range(first_block * block, end, workers * block):
            own = slice(key, key + block)
            copy(k[b, h, own], keys)
            copy(v[b, h, own], values)
            _copy_transposed(k[b, h, own], spare, keys_T)
            d_keys[:], d_values[:] = 0, 0
            for n, tile in enumerate(bundle):
                count = _keys_needed(band, tile, key)
                if count:
                    _score(band, tile, key, keys, queries_T[n], scores[:count])
                    amx.matmul(d_weights[:count], 0.0, values, d_outputs_T[n])
                    _through_softmax(scores[:count], d_weights, scale, softmax[n], (weights, d_left, d_right))
                    amx.matmul(d_values[:count], 1.0, weights, d_outputs[n])
                    amx.matmul(d_keys[:count], 1.0, d_left, queries[n])
                    amx.matmul(d_queries_T[n], 1.0, keys_T, d_right[:count])
            _add_rows(d_keys, scale, d_k[b, h, own])
            _add_rows(d_values, 1.0, d_v[b, h, own])
        for n, tile in enumerate(bundle):
            transpose(d_queries_T[n], rows)
            for c in range(min(_TILE, length * band.group - tile * _TILE)):
                head, token = _place(band, h, tile, c)
                _add_rows(rows[c:], scale, d_q[b, head, token : token + 1])
    amx.stop(q)
