"""Linear layers on a few rows, at the speed of reading their weights.

torch's BLAS can take twice as long for this, and may gain nothing from a second core. Here the threads share a matrix's
rows, and each reads four distant stretches of it at once, which memory serves faster than one. Weights may be
bfloat16, and the arithmetic is float32.
"""

from collections.abc import Sequence

import numba
import numpy as np
from torch import Tensor

from hf_longctx.ops.cpu.arrays import Array, step_array, stored_parameter, tensor
from hf_longctx.ops.cpu.launch import ParallelKernel, spreading, threads_for
from hf_longctx.ops.cpu.maths import helper
from hf_longctx.ops.cpu.simd import LANES, load, prefetch, total, vector

_AHEAD = 1024  # bytes between the weight that is asked for and the one that is used


def products(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`x @ weight.T` for up to three weights, in one launch. x is (batch, 1, width), and 16 divides the width."""
    matrices = [stored_parameter(weight) for weight in weights]
    matrices += [matrices[0][:0]] * (3 - len(weights))
    results = tuple([np.empty((x.shape[0], 1, len(matrix)), np.float32) for matrix in matrices])
    _products(threads_for(matrices[0].size), results, step_array(x), *matrices)
    return [tensor(result, x.dtype) for result in results[: len(weights)]]


@helper
def _multiply(x: Array, weight: Array, low: int, high: int, y: Array) -> None:
    """Fill in y for the weight's rows from `low` to `high`. A stretch that runs out repeats the last row."""
    stretch, last, ahead = (high - low + 3) // 4, high - 1, _AHEAD // weight.itemsize
    for r0 in range(low, low + stretch):
        r1, r2, r3 = min(r0 + stretch, last), min(r0 + 2 * stretch, last), min(r0 + 3 * stretch, last)
        for b in range(len(x)):
            s0 = s1 = s2 = s3 = vector(0.0)
            for c in range(0, x.shape[2], LANES):
                for row in (r0, r1, r2, r3):
                    prefetch(weight, (row, c + ahead))
                part = load(x, (b, 0, c), LANES)
                s0, s1 = s0 + part * load(weight, (r0, c), LANES), s1 + part * load(weight, (r1, c), LANES)
                s2, s3 = s2 + part * load(weight, (r2, c), LANES), s3 + part * load(weight, (r3, c), LANES)
            y[b, 0, r0], y[b, 0, r1], y[b, 0, r2], y[b, 0, r3] = total(s0), total(s1), total(s2), total(s3)


@helper
def _share(worker: int, workers: int, x: Array, weight: Array, y: Array) -> None:
    _multiply(x, weight, len(weight) * worker // workers, len(weight) * (worker + 1) // workers, y)


@spreading
def multiply(workers: int, results: tuple[Array, Array, Array], x: Array, w0: Array, w1: Array, w2: Array) -> None:
    """Fill in `x @ weight.T` for three weights, which may have no rows."""
    y0, y1, y2 = results
    if workers == 1:
        for weight, y in ((w0, y0), (w1, y1), (w2, y2)):
            _share(np.intp(0), workers, x, weight, y)
        return
    for worker in numba.prange(workers):
        _share(np.intp(worker), workers, x, w0, y0)
        _share(np.intp(worker), workers, x, w1, y1)
        _share(np.intp(worker), workers, x, w2, y2)


@ParallelKernel
def _products(workers: int, results: tuple[Array, Array, Array], x: Array, w0: Array, w1: Array, w2: Array) -> None:
    multiply(workers, results, x, w0, w1, w2)
