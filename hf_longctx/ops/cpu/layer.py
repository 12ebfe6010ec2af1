"""The two halves of a decoder's layer for one token a row on a CPU, each in one call.

Reading the weights sweeps the caches, after which each line of Python costs as much as a small product. A half takes
the residual stream, and returns it with its branch added. Parameters and cache are all float32 or all bfloat16, and the
arithmetic is float32.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hf_longctx.ops.attention.cpu import attend
from hf_longctx.ops.cpu.arrays import Array, absent, as_stored, step_array, stored_parameter, tensor
from hf_longctx.ops.cpu.launch import ParallelKernel, threads_for
from hf_longctx.ops.cpu.maths import LOG2E, add_to, allocating, helper, silu
from hf_longctx.ops.cpu.products import multiply
from hf_longctx.ops.cpu.simd import LANES, load, store, total, vector

_MISFIT = "The layer's weights, its input and its cache do not fit each other."
Linear = tuple[Tensor, Tensor | None]  # the weight and the bias
Three = tuple[Array, ...]


class Parameters(NamedTuple):
    """Three linear layers that take the norm's output, and the last one. What a half does not have is empty."""

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]
    norms: tuple[Array, ...]  # the weights of the RMSNorms of the input, of q and of k
    eps: tuple[float, ...]


def parameters(linears: Sequence[Linear], norms: Sequence[tuple[Tensor | None, float]]) -> Parameters:
    """Give the tensors as the kernels read them. The result must not outlive them."""
    weights = [stored_parameter(weight) for weight, _ in linears]
    none = absent(1, weights[0].dtype)
    biases = [none if bias is None else stored_parameter(bias) for _, bias in linears]
    if len(linears) == 3:
        weights.insert(2, weights[0][:0])
        biases.insert(2, none)
    gains = [none if gain is None else stored_parameter(gain) for gain, _ in norms]
    return Parameters(tuple(weights), tuple(biases), tuple(gains), tuple([float(eps) for _, eps in norms]))


def mlp_half(residual: Tensor, given: Parameters) -> Tensor:
    """A norm, then a gated MLP with SiLU. The linear layers are the gate, up and down."""
    x = step_array(residual)
    y = np.empty(x.shape, np.float32)
    _mlp_half(threads_for(given.weights[0].size), x, y, given, given.weights[0])
    return tensor(y, residual.dtype)


def attention_half(
    residual: Tensor, given: Parameters, turns: Array, spans: Array, scale: float, keys: Tensor, values: Tensor
) -> Tensor:
    """A norm, then attention. The linear layers are q, k, v and the output.

    The last slot of `keys` and of `values` is filled in. `spans` is as `attention.cpu.step` takes it. `turns` is
    (sets, 2, batch, 2, width): for each set of features, the cos and the sin of a `Rotation` for q, and for k.
    """
    x = step_array(residual)
    y, workers = np.empty(x.shape, np.float32), threads_for(given.weights[0].size)
    _attention_half(workers, x, y, given, turns, spans, scale * LOG2E, as_stored(keys), as_stored(values))
    return tensor(y, residual.dtype)


@helper
def _normalise(x: Array, weight: Array, eps: float, width: int, y: Array) -> None:
    """RMSNorm of each stretch of x of that width. With no weight, it does nothing."""
    if not len(weight):
        return
    if len(weight) != width or width % LANES:
        raise ValueError(_MISFIT)
    for b in range(len(x)):
        for low in range(0, x.shape[2], width):
            squares = vector(0.0)
            for c in range(low, low + width, LANES):
                squares += load(x, (b, 0, c), LANES) * load(x, (b, 0, c), LANES)
            factor = 1 / np.sqrt(total(squares) / width + eps)
            for c in range(low, low + width, LANES):
                store(y, (b, 0, c), LANES, load(x, (b, 0, c), LANES) * factor * load(weight, (c - low,), LANES))


@allocating
def _project(workers: int, x: Array, weights: Three, biases: Three) -> Three:
    """The outputs of three linear layers. One that is not there has a weight without rows."""
    for weight in weights:
        if weight.shape[1] != x.shape[2] or x.shape[2] % LANES:
            raise ValueError(_MISFIT)
    results = _room(x, len(weights[0])), _room(x, len(weights[1])), _room(x, len(weights[2]))
    multiply(workers, results, x, *weights)
    for y, bias in zip(results, biases):
        for b in range(len(x)):
            for c in range(0, min(len(bias), y.shape[2]), LANES):
                add_to(y, (b, 0, c), y.shape[2] - c, load(bias, (c,), len(bias) - c))
    return results


@allocating
def _room(x: Array, width: int) -> Array:
    return np.empty((len(x), 1, width), np.float32)


@allocating
def _enter(workers: int, x: Array, given: Parameters) -> Three:
    """The norm, and the linear layers that take its output."""
    hidden = _room(x, x.shape[2])
    _normalise(x, given.norms[0], given.eps[0], x.shape[2], hidden)
    return _project(workers, hidden, given.weights[:3], given.biases[:3])


@allocating
def _leave(workers: int, inner: Array, given: Parameters, x: Array, y: Array) -> None:
    """y ← x + the last linear layer's output."""
    weight, bias = given.weights[3], given.biases[3]
    if len(weight) != x.shape[2]:
        raise ValueError(_MISFIT)
    branch = _project(workers, inner, (weight, weight[:0], weight[:0]), (bias, bias, bias))[0]
    for b in range(len(x)):
        for c in range(0, x.shape[2], LANES):
            store(y, (b, 0, c), LANES, load(x, (b, 0, c), LANES) + load(branch, (b, 0, c), LANES))


@ParallelKernel
def _mlp_half(workers: int, x: Array, y: Array, given: Parameters, like: Array) -> None:
    gate, inner, _ = _enter(workers, x, given)
    if gate.shape != inner.shape or gate.shape[2] % LANES:
        raise ValueError(_MISFIT)
    for b in range(len(x)):
        for c in range(0, gate.shape[2], LANES):
            store(inner, (b, 0, c), LANES, silu(load(gate, (b, 0, c), LANES)) * load(inner, (b, 0, c), LANES))
    _leave(workers, inner, given, x, y)


@helper
def _rotate(x: Array, turn: Array, out: Array) -> None:
    """Turn one head. The features beyond the rotation's width are copied."""
    half = turn.shape[1] // 2
    for c in range(0, half, LANES):
        count = half - c
        first, second = load(x, (c,), count), load(x, (half + c,), count)
        cos, sin = load(turn, (0, c), count), load(turn, (1, half + c), count)
        store(out, (c,), count, first * cos - second * sin)
        store(out, (half + c,), count, second * cos + first * sin)
    for c in range(2 * half, len(x), LANES):
        store(out, (c,), len(x) - c, load(x, (c,), len(x) - c))


@ParallelKernel
def _attention_half(
    workers: int,
    x: Array,
    y: Array,
    given: Parameters,
    turns: Array,
    spans: Array,
    scale: float,
    keys: Array,
    values: Array,
) -> None:
    (batch, heads, slots, d), sets = values.shape, len(turns)
    q, k, v = _enter(workers, x, given)
    group = q.shape[2] // (heads * d)
    sizes = q.shape[2], k.shape[2], v.shape[2], len(x)
    if sizes != (group * heads * d, heads * d, heads * d, batch) or keys.shape != (batch, heads, slots, sets * d):
        raise ValueError(_MISFIT)
    if turns.shape[4] > d or turns.shape[2] != batch:
        raise ValueError(_MISFIT)
    _normalise(q, given.norms[1], given.eps[1], d, q)
    _normalise(k, given.norms[2], given.eps[2], d, k)
    queries = np.empty((batch, heads, group, sets * d), np.float32)
    for b, h in np.ndindex(batch, heads):
        for c in range(0, d, LANES):
            store(values, (b, h, slots - 1, c), LANES, load(v, (b, 0, h * d + c), LANES))
        for n in range(sets):
            _rotate(k[b, 0, h * d :][:d], turns[n, 1, b], keys[b, h, -1, n * d :])
            for g in range(group):
                _rotate(q[b, 0, (h * group + g) * d :][:d], turns[n, 0, b], queries[b, h, g, n * d :])
    attended = np.empty((batch, heads, group, d), np.float32)
    attend(workers, queries, spans, scale, attended, keys, values)
    _leave(workers, attended.reshape(batch, 1, -1), given, x, y)
