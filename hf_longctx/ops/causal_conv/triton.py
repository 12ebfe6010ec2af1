"""The causal convolution on CUDA. A thread walks along a span of tokens, so it reads each input once.

A *window* is a tuple of the latest inputs, oldest first, with zeros for those of an earlier document.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.causal_conv.op import outputs
from hf_longctx.ops.causal_conv.reference import ConvArgs
from hf_longctx.ops.gpu.launch import count, dense, fixed, launch
from hf_longctx.ops.gpu.maths import silu, silu_slope
from hf_longctx.ops.gpu.memory import Value, load, load_as_is, size, starts_at, store
from hf_longctx.ops.kernel_op import Gradients, Outputs

TUNE = {
    "forward": {"T": 32, "D": 256, "num_warps": 2, "AHEAD": 4},
    "backward": {"T": 64, "D": 256, "num_warps": 2, "AHEAD": 4},
}


def forward(args: ConvArgs) -> Outputs:
    a, (batch, length, channels), (y, tail) = _prepare(args), args.x.shape, outputs(args)
    tile = TUNE["forward"]
    grid = count(channels, tile["D"]) * count(length, tile["T"]), batch
    launch(_forward, grid, a, y, tail, TAPS=args.weight.shape[1], SILU=bool(a.silu), **tile)
    return y, tail


def backward(args: ConvArgs, d_y: Tensor, d_tail: Tensor) -> Gradients:
    a, (batch, length, channels), (d_x, d_state) = _prepare(args), args.x.shape, outputs(args)
    tile = TUNE["backward"]
    taps, spans = args.weight.shape[1], count(length, tile["T"])
    sums = a.x.new_empty((batch, spans, taps + 1, channels), dtype=torch.float32)  # each tap's, then the bias's
    grid = count(channels, tile["D"]) * spans, batch
    launch(_backward, grid, a, dense(d_y), dense(d_tail), d_x, d_state, sums, TAPS=taps, SILU=bool(a.silu), **tile)
    summed = sums.sum((0, 1))
    return {"x": d_x, "state": d_state, "weight": summed[:-1].mT, "bias": summed[-1]}


def _prepare(a: ConvArgs) -> Any:
    return a._replace(x=dense(a.x), weight=fixed(a.weight), bias=fixed(a.bias), state=dense(a.state))


@triton.jit
def _place(a: Value, D: tl.constexpr) -> Value:
    """This program's row, span and channels."""
    tiles = (size(a.x, 2) + D - 1) // D
    return tl.program_id(1), tl.program_id(0) // tiles, tl.program_id(0) % tiles * D + tl.arange(0, D)


@triton.jit
def _parameters(a: Value, c: Value, TAPS: tl.constexpr) -> Value:
    weights = ()
    for tap in tl.static_range(TAPS):
        weights += (load(a.weight, (c, tap)),)
    return weights, tl.zeros_like(weights[0]) if a.bias is None else load(a.bias, (c,))


@triton.jit
def _window_before(a: Value, b: Value, end: Value, c: Value, TAPS: tl.constexpr) -> Value:
    """Its oldest place is spare, for the input that falls out next. Negative positions lie in the state."""
    window, seen = (), end >= 0
    for lag in tl.static_range(1, TAPS):
        t = end - lag
        x = load(a.x, (b, t, c), seen & (t >= 0))
        if a.state is not None:
            x += load(a.state, (b, t + TAPS - 1, c), seen & (t < 0))
        window, seen = (x,) + window, seen & (starts_at(a.starts, b, t) == 0)
    return (tl.zeros(c.shape, tl.float32),) + window


@triton.jit
def _slide(window: Value, x: Value, cut: Value) -> Value:
    slid = ()
    for tap in tl.static_range(1, len(window)):
        slid += (tl.where(cut, 0.0, window[tap]),)
    return slid + (x,)


@triton.jit
def _convolve(window: Value, weights: Value, bias: Value) -> Value:
    out = bias
    for tap in tl.static_range(len(window)):
        out += weights[tap] * window[tap]
    return out


@triton.jit
def _real_tokens(a: Value, b: Value) -> Value:
    """How many of a row's tokens come before its padding."""
    return size(a.x, 1) if a.lengths is None else load_as_is(a.lengths, (b,)).to(tl.int32)


@triton.jit
def _forward(
    a: Value,
    y: Value,
    tail: Value,
    T: tl.constexpr,
    D: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    b, span, c = _place(a, D)
    weights, bias = _parameters(a, c, TAPS)
    window = _window_before(a, b, span * T, c, TAPS)
    for t in tl.range(span * T, tl.minimum((span + 1) * T, size(a.x, 1)), num_stages=AHEAD):
        window = _slide(window, load(a.x, (b, t, c)), starts_at(a.starts, b, t) != 0)
        out = _convolve(window, weights, bias)
        store(y, (b, t, c), silu(out) if SILU else out)
    if span == 0:
        window = _window_before(a, b, _real_tokens(a, b), c, TAPS)
        for tap in tl.static_range(1, TAPS):
            store(tail, (b, tap - 1, c), window[tap])


@triton.jit
def _backward(
    a: Value,
    d_y: Value,
    d_tail: Value,
    d_x: Value,
    d_state: Value,
    sums: Value,
    T: tl.constexpr,
    D: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """A program completes the gradients of its own inputs, so it walks on through the outputs that they reach."""
    b, span, c = _place(a, D)
    weights, bias = _parameters(a, c, TAPS)
    begin, end = span * T, tl.minimum((span + 1) * T, size(a.x, 1))
    window, real = _window_before(a, b, begin, c, TAPS), _real_tokens(a, b)
    pending = [tl.zeros_like(x) for x in window]  # the gradients so far of the window's inputs
    d_weights, d_bias, in_document = pending, tl.zeros_like(bias), TAPS + span * 0
    for t in tl.range(begin, end + TAPS - 1, num_stages=AHEAD):
        inside = t < size(a.x, 1)
        cut = starts_at(a.starts, b, tl.where(inside, t, -1)) != 0
        window, d_out = _slide(window, load(a.x, (b, t, c), inside), cut), load(d_y, (b, t, c), inside)
        in_document = tl.where(cut, 1, in_document + 1)  # how many of the latest inputs this output sees
        if SILU:
            d_out *= silu_slope(_convolve(window, weights, bias))
        own, slid = tl.where(t < end, d_out, 0.0), _slide(pending, tl.zeros_like(bias), False)
        new_pending, new_d_weights = (), ()
        for tap in tl.static_range(TAPS):
            new_pending += (tl.where(TAPS - tap <= in_document, slid[tap] + weights[tap] * d_out, slid[tap]),)
            new_d_weights += (d_weights[tap] + own * window[tap],)
        pending, d_weights, d_bias = new_pending, new_d_weights, d_bias + own

        done = t - (TAPS - 1)  # no later output reaches this input
        gradient = pending[0]
        if (done > real - TAPS) & (done < real):
            gradient += _tail_gradient(a, d_tail, b, done, real, c, TAPS)
        store(d_x, (b, done, c), gradient, done >= begin)
        store(d_state, (b, t, c), gradient, (done < 0) & (span == 0))
    for tap in tl.static_range(TAPS):
        store(sums, (b, span, tap, c), d_weights[tap])
    store(sums, (b, span, TAPS, c), d_bias)


@triton.jit
def _tail_gradient(a: Value, d_tail: Value, b: Value, t: Value, real: Value, c: Value, TAPS: tl.constexpr) -> Value:
    """One of the last inputs is part of the new state, unless a document starts after it."""
    kept = t < real
    for lag in tl.static_range(1, TAPS - 1):
        kept &= starts_at(a.starts, b, tl.where(t + lag < real, t + lag, -1)) == 0
    return load(d_tail, (b, t - real + TAPS - 1, c), kept)
