"""Attention for many queries on a CPU, without gradients.

Queries lie along a vector's lanes, and those of all the heads that share a key head make one matrix. So keys and values
are read as they are stored, a softmax needs no sum across lanes, and few queries are as efficient as many.
"""

import numpy as np
from torch import Tensor

from hf_longctx.ops.cpu.arrays import Array, array, empty, tensor
from hf_longctx.ops.cpu.launch import Kernel, threads_for
from hf_longctx.ops.cpu.maths import LOG2E, exp2, helper, matmul, scratch
from hf_longctx.ops.cpu.simd import LANES, at_least, load, store, vector

_QUERIES, _KEYS = 64, 64  # of a tile, whose scores then stay in the first-level cache
_NOTHING = -1e30  # the score of a key that is not seen


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, first: int, last: int) -> tuple[Tensor, Tensor]:
    """Return the output, like q, and the scores' log-sum-exp, (batch, heads, length), both in float32.

    q is (batch, heads, length, d), k and v are (batch, kv_heads, keys, d), and 4 divides d. Query i sees the keys from
    `first + i` to `last + i`, of which at least one must exist.
    """
    batch, heads, length, _ = q.shape
    out, lse = empty((batch, length, heads, v.shape[3])).transpose(0, 2, 1, 3), empty((batch, heads, length))
    workers = threads_for(batch * heads * length * k.shape[2])
    _forward(workers, array(q), array(k), array(v), scale * LOG2E, first, last, out, lse)
    return tensor(out), tensor(lse)


@helper
def _weigh(scores: Array, count: int, top: Array, mass: Array, out: Array) -> None:
    """Turn scores into weights, relative to each query's highest so far. Where that rises, the earlier sums shrink."""
    for c in range(0, scores.shape[1], LANES):
        before = highest = load(top, (0, c), LANES)
        for t in range(count):
            highest = at_least(load(scores, (t, c), LANES), highest)
        added, shrink = vector(0.0), exp2(before - highest)
        for t in range(count):
            weights = exp2(load(scores, (t, c), LANES) - highest)
            store(scores, (t, c), LANES, weights)
            added += weights
        store(top, (0, c), LANES, highest)
        store(mass, (0, c), LANES, load(mass, (0, c), LANES) * shrink + added)
        for feature in range(len(out)):
            store(out, (feature, c), LANES, load(out, (feature, c), LANES) * shrink)


@helper
def _hide(scores: Array, count: int, low: int, group: int, first: int, last: int) -> None:
    """Mask a tile whose first column is number `low`. Query 0 sees its rows from `first` to `last`."""
    for c in range(scores.shape[1]):
        token = (low + c) // group
        for t in range(min(first + token, count)):
            scores[t, c] = -np.inf
        for t in range(max(last + token + 1, 0), count):
            scores[t, c] = -np.inf


@Kernel
def _forward(
    worker: int, workers: int, q: Array, k: Array, v: Array, scale: float, first: int, last: int, out: Array, lse: Array
) -> None:
    (batch, heads, length, width), (_, kv_heads, keys, _) = q.shape, k.shape
    group = heads // kv_heads
    tiles = -(-length * group // _QUERIES)  # column n stands for token n // group, in head n % group of its group
    queries, sums = scratch(width, _QUERIES, lse), scratch(v.shape[3], _QUERIES, lse)
    scores, edge = scratch(_KEYS, _QUERIES, lse), scratch(_KEYS, width, lse)
    top, mass = scratch(1, _QUERIES, lse), scratch(1, _QUERIES, lse)
    for job in range(worker, batch * kv_heads * tiles, workers):
        b, h, low = job // (kv_heads * tiles), job // tiles % kv_heads, job % tiles * _QUERIES
        columns = min(_QUERIES, length * group - low)
        for c in range(columns):
            for feature in range(width):
                queries[feature, c] = q[b, h * group + (low + c) % group, (low + c) // group, feature] * scale
        sums[:], top[:], mass[:] = 0, _NOTHING, 0
        earliest, latest = low // group, (low + columns - 1) // group
        end = min(last + latest + 1, keys)
        for begin in range(max(first + earliest, 0), end, _KEYS):
            count = min(_KEYS, end - begin)
            if count == _KEYS:
                matmul(scores, 0.0, k[b, h, begin : begin + count], queries)
            else:  # `matmul` would read beyond the last key
                for t, feature in np.ndindex(count, width):
                    edge[t, feature] = k[b, h, begin + t, feature]
                matmul(scores, 0.0, edge, queries)
            if begin < first + latest or begin + count - 1 > last + earliest:
                _hide(scores, count, low, group, first - begin, last - begin)
            _weigh(scores, count, top, mass, sums)
            matmul(sums, 1.0, v[b, h, begin : begin + count].T, scores[:count])
        for c in range(columns):
            head, token = h * group + (low + c) % group, (low + c) // group
            lse[b, head, token] = (top[0, c] + np.log2(mass[0, c])) / LOG2E
            for feature in range(len(sums)):
                out[b, head, token, feature] = sums[feature, c] / mass[0, c]
