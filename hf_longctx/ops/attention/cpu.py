"""Attention for one new token a row on a CPU, at close to the speed of reading the cache.

Each block of keys and values is read once, for all the query heads that share it. Threads share the keys of each head,
so that one row uses them all, and their softmaxes are merged at the end.
"""

import numpy as np
from numba import prange
from torch import Tensor

from hf_longctx.ops.cpu.arrays import Array, as_stored, step_array, tensor
from hf_longctx.ops.cpu.launch import FLUSH_TO_ZERO, ParallelKernel, spreading, threads_for
from hf_longctx.ops.cpu.maths import LOG2E, allocating, exp2, helper, scratch
from hf_longctx.ops.cpu.matrices import matmul
from hf_longctx.ops.cpu.simd import (
    LANES,
    at_least,
    item,
    largest,
    load,
    prefetch,
    store,
    swap_float_mode,
    total,
    vector,
)

_KEYS = 64  # of a block
_AHEAD = 16  # keys between the one that is asked for and the one that is used
_NOTHING = -1e30  # the score of a key that is not there


def step(q: Tensor, k: Tensor, v: Tensor, spans: Array, scale: float) -> Tensor:
    """q is (batch, kv_heads, group, sets · d), k is (batch, kv_heads, slots, sets · d), and v ends in d.

    `spans` is (sets, 2, batch): where the keys that each set of features scores begin and end. d is a multiple of 32.
    """
    keys, values = as_stored(k), as_stored(v)
    out = np.empty((*q.shape[:3], v.shape[3]), np.float32)
    _step(threads_for(values.size), step_array(q), spans, scale * LOG2E, out, keys, values)
    return tensor(out, v.dtype)


@helper
def _score(q: Array, k: Array, v: Array, first: int, begin: int, count: int, scores: Array) -> None:
    """Fill in the scores of `count` keys, by their features from `first` on. Later keys are asked for meanwhile."""
    width = v.shape[1]
    for t in range(count):
        for c in range(0, width, 64 // k.itemsize):  # a cache line
            prefetch(k, (begin + t + _AHEAD, first + c))
            prefetch(v, (begin + t + _AHEAD, c))
        for g in range(0, len(q), 4):
            s0 = s1 = s2 = s3 = vector(0.0)
            for c in range(0, width, LANES):
                key = load(k, (begin + t, first + c), LANES)
                s0, s1 = s0 + key * load(q, (g, c), LANES), s1 + key * load(q, (g + 1, c), LANES)
                s2, s3 = s2 + key * load(q, (g + 2, c), LANES), s3 + key * load(q, (g + 3, c), LANES)
            scores[g, t], scores[g + 1, t] = total(s0), total(s1)
            scores[g + 2, t], scores[g + 3, t] = total(s2), total(s3)


@helper
def _weigh(scores: Array, g: int, count: int, top: Array, mass: Array, out: Array) -> None:
    """Turn a head's scores into weights, relative to the highest so far. If that rises, the earlier sums shrink."""
    scores[g, count:], lanes = _NOTHING, item(top, (0, g))
    for t in range(0, _KEYS, LANES):
        lanes = at_least(lanes, load(scores, (g, t), LANES))
    highest = largest(lanes)
    if highest > top[0, g]:
        shrink = np.exp2(top[0, g] - highest)
        top[0, g], mass[0, g] = highest, mass[0, g] * shrink
        for c in range(out.shape[1]):
            out[g, c] *= shrink
    added = vector(0.0)
    for t in range(0, _KEYS, LANES):
        weights = exp2(load(scores, (g, t), LANES) - item(top, (0, g)))
        store(scores, (g, t), LANES, weights)
        added += weights
    mass[0, g] += total(added)


@allocating
def _share(worker: int, workers: int, q: Array, spans: Array, scale: float, sums: Array, k: Array, v: Array) -> None:
    """Fill `sums` with each head's weighted values, its highest score and the sum of its weights, for this share."""
    (batch, heads, group, _), width, mode = q.shape, v.shape[3], swap_float_mode(FLUSH_TO_ZERO)
    rows = group + -group % 4  # as `matmul` takes them
    queries, scores, out = scratch(rows, width, sums), scratch(rows, _KEYS, sums), scratch(rows, width, sums)
    top, mass = scratch(1, rows, sums), scratch(1, rows, sums)
    for b, h in np.ndindex(batch, heads):
        out[:], top[:], mass[:] = 0, _NOTHING, 0
        for half in range(len(spans)):
            for g, c in np.ndindex(group, width):
                queries[g, c] = q[b, h, g, half * width + c] * scale
            first, size = spans[half, 0, b], spans[half, 1, b] - spans[half, 0, b]
            end = first + size * (worker + 1) // workers
            for begin in range(first + size * worker // workers, end, _KEYS):
                count = min(_KEYS, end - begin)
                _score(queries, k[b, h], v[b, h], half * width, begin, count, scores)
                for g in range(group):
                    _weigh(scores, g, count, top, mass, out)
                matmul(out, 1.0, scores, v[b, h, begin : begin + count])
        for g in range(group):
            sums[worker, b, h, g, width], sums[worker, b, h, g, width + 1] = top[0, g], mass[0, g]
            for c in range(width):
                sums[worker, b, h, g, c] = out[g, c]
    swap_float_mode(mode)


@helper
def _merge(sums: Array, out: Array) -> None:
    width = out.shape[3]
    for b, h, g in np.ndindex(out.shape[:3]):
        shares, merged = sums[:, b, h, g], out[b, h, g]
        highest, mass, merged[:] = shares[0, width], 0.0, 0
        for share in shares:
            highest = max(highest, share[width])
        for share in shares:
            weight = np.exp2(share[width] - highest)
            mass += weight * share[width + 1]
            for c in range(width):
                merged[c] += weight * share[c]
        for c in range(width):
            merged[c] /= mass


@spreading
def _spread(workers: int, q: Array, spans: Array, scale: float, sums: Array, k: Array, v: Array) -> None:
    if workers == 1:
        _share(np.intp(0), workers, q, spans, scale, sums, k, v)
    else:
        for worker in prange(workers):
            _share(np.intp(worker), workers, q, spans, scale, sums, k, v)


@allocating
def attend(workers: int, q: Array, spans: Array, scale: float, out: Array, k: Array, v: Array) -> None:
    """`step`, for compiled code. The scale includes log₂ e."""
    sums = np.empty((workers, *out.shape[:3], out.shape[3] + 2), np.float32)
    _spread(workers, q, spans, scale, sums, k, v)
    _merge(sums, out)


@ParallelKernel
def _step(workers: int, q: Array, spans: Array, scale: float, out: Array, k: Array, v: Array) -> None:
    attend(workers, q, spans, scale, out, k, v)
