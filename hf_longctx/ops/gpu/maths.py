"""Activations, and *numbers*: tuples of a real part and, if there is one, an imaginary part.

A tuple's length is known when a kernel is compiled, so one source serves both, and the real form pays nothing.
"""

import triton
import triton.language as tl

from hf_longctx.ops.gpu.memory import Value, load, store


@triton.jit
def silu(x: Value) -> Value:
    return x * tl.sigmoid(x)


@triton.jit
def silu_slope(x: Value) -> Value:
    s = tl.sigmoid(x)
    return s * (1 + x * (1 - s))


@triton.jit
def softplus(x: Value) -> Value:
    """log(1 + e) alone would round the small steps that Mamba uses most."""
    e = tl.exp(-tl.abs(x))
    series = e * (1 - e * (1 / 2 - e * (1 / 3 - e * (1 / 4 - e * (1 / 5)))))
    return tl.maximum(x, 0.0) + tl.where(e < 0.05, series, tl.log(1 + e))


@triton.jit
def _part(index: Value, part: Value) -> Value:
    return index + (tl.cast(part, tl.int64),)


@triton.jit
def load_number(x: Value, index: Value) -> Value:
    return (load(x, _part(index, 0)), load(x, _part(index, 1))) if len(x.shape) > len(index) else (load(x, index),)


@triton.jit
def store_number(x: Value, index: Value, number: Value) -> None:
    if len(number) == 2:
        store(x, _part(index, 0), number[0])
        store(x, _part(index, 1), number[1])
    else:
        store(x, index, number[0])


@triton.jit
def scaled(a: Value, factor: Value) -> Value:
    """A number times a real factor."""
    return (a[0] * factor, a[1] * factor) if len(a) == 2 else (a[0] * factor,)


@triton.jit
def only(condition: Value, a: Value) -> Value:
    """Zero where the condition fails, even if the number is not finite there."""
    return (
        (tl.where(condition, a[0], 0.0), tl.where(condition, a[1], 0.0))
        if len(a) == 2
        else (tl.where(condition, a[0], 0.0),)
    )


@triton.jit
def plus(a: Value, b: Value) -> Value:
    return (a[0] + b[0], a[1] + b[1]) if len(a) == 2 else (a[0] + b[0],)


@triton.jit
def times(a: Value, b: Value) -> Value:
    return (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]) if len(a) == 2 else (a[0] * b[0],)


@triton.jit
def exp(a: Value) -> Value:
    return scaled((tl.cos(a[1]), tl.sin(a[1])), tl.exp(a[0])) if len(a) == 2 else (tl.exp(a[0]),)


@triton.jit
def total(a: Value, AXIS: tl.constexpr) -> Value:
    first = tl.sum(a[0], AXIS, keep_dims=True)
    return (first, tl.sum(a[1], AXIS, keep_dims=True)) if len(a) == 2 else (first,)


@triton.jit
def recurrence(decay: Value, drive: Value, REVERSE: tl.constexpr = False) -> Value:
    """h ← decay·h + drive down the rows of a tile, from zero."""
    if len(decay) == 2:
        _, _, real, imaginary = tl.associative_scan((decay[0], decay[1], drive[0], drive[1]), 0, _complex_step, REVERSE)
    else:
        _, real = tl.associative_scan((decay[0], drive[0]), 0, _real_step, REVERSE)
    return (real, imaginary) if len(decay) == 2 else (real,)


@triton.jit
def _real_step(decay_so_far: Value, h: Value, decay: Value, drive: Value) -> Value:
    return decay * decay_so_far, decay * h + drive


@triton.jit
def _complex_step(p: Value, q: Value, x: Value, y: Value, a: Value, b: Value, u: Value, v: Value) -> Value:
    """As `_real_step`, for p + qi, x + yi, a + bi and u + vi."""
    return a * p - b * q, a * q + b * p, a * x - b * y + u, a * y + b * x + v
