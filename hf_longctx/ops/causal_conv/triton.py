"""The causal convolution on CUDA. A tile is tokens × channels; negative positions lie in the state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.causal_conv.op import outputs
from hf_longctx.ops.causal_conv.reference import ConvArgs
from hf_longctx.ops.gpu.maths import silu, silu_slope
from hf_longctx.ops.gpu.memory import Value, block, launch, load, program, starts_at, store
from hf_longctx.ops.kernel_op import Gradients, Outputs

_TOKENS, _CHANNELS = 32, 64


def forward(a: ConvArgs) -> Outputs:
    (batch, length, channels), (y, tail) = a.x.shape, outputs(a)
    tokens = 1 if length == 1 else _TOKENS
    grid = triton.cdiv(length, tokens), triton.cdiv(channels, _CHANNELS), batch
    launch(
        _forward, grid, a, y, tail, T=tokens, D=_CHANNELS, TAPS=a.weight.shape[1], num_warps=block(tokens // 4, 8, 1)
    )
    return y, tail


def backward(a: ConvArgs, d_y: Tensor, d_tail: Tensor) -> Gradients:
    (batch, length, channels), taps, (d_x, d_state) = a.x.shape, a.weight.shape[1], outputs(a)
    grid = triton.cdiv(length + taps - 1, _TOKENS), triton.cdiv(channels, _CHANNELS), batch
    sums = a.x.new_empty((batch, grid[0], taps + 1, channels), dtype=torch.float32)  # each tap's, then the bias's
    launch(_backward, grid, a, d_y, d_tail, d_x, d_state, sums, T=_TOKENS, D=_CHANNELS, TAPS=taps, num_warps=8)
    summed = sums.sum((0, 1))
    return {"x": d_x, "state": d_state, "weight": summed[:-1].mT, "bias": summed[-1]}


@triton.jit
def _input(a: Value, b: Value, t: Value, c: Value, seen: Value, TAPS: tl.constexpr) -> Value:
    x = load(a.x, (b, t, c), seen & (t >= 0))
    if a.state is not None:
        x += load(a.state, (b, t + TAPS - 1, c), seen & (t + TAPS > 0))
    return x


@triton.jit
def _convolve(a: Value, b: Value, t: Value, c: Value, TAPS: tl.constexpr) -> Value:
    out, seen = (t * c * 0).to(tl.float32), t >= 0
    for lag in range(TAPS):
        out += load(a.weight, (c, TAPS - 1 - lag)) * _input(a, b, t - lag, c, seen, TAPS)
        seen &= starts_at(a.starts, b, t - lag) == 0
    return out if a.bias is None else out + load(a.bias, (c,))


@triton.jit
def _last_token(a: Value, b: Value) -> Value:
    end = b * 0 + a.x.shape[1] if a.lengths is None else tl.load(a.lengths.pointer + b * a.lengths.strides[0])
    return end - 1


@triton.jit
def _forward(a: Value, y: Value, tail: Value, T: tl.constexpr, D: tl.constexpr, TAPS: tl.constexpr) -> None:
    t, c, b = program(0) * T + tl.arange(0, T)[:, None], program(1) * D + tl.arange(0, D)[None, :], program(2)
    out = _convolve(a, b, t, c, TAPS)
    store(y, (b, t, c), tl.where(a.silu, silu(out), out))
    if program(0) == 0:
        last, seen = _last_token(a, b), b >= 0
        for lag in range(TAPS - 1):
            store(tail, (b, TAPS - 2 - lag, c), _input(a, b, last - lag, c, seen, TAPS))
            seen &= starts_at(a.starts, b, last - lag) == 0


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
) -> None:
    """Each input gathers from the outputs that it reached, so no two programs write to one place."""
    slot, c, b = program(0) * T + tl.arange(0, T)[:, None], program(1) * D + tl.arange(0, D)[None, :], program(2)
    t, last, reaches, kept = slot - (TAPS - 1), _last_token(a, b), slot >= 0, slot < 0
    x, gradient = _input(a, b, t, c, reaches, TAPS), tl.zeros((T, D), tl.float32)
    for lag in range(TAPS):
        d_out = load(d_y, (b, t + lag, c), reaches & (t + lag >= 0))
        if a.silu:
            d_out *= silu_slope(_convolve(a, b, t + lag, c, TAPS))
        gradient += d_out * load(a.weight, (c, TAPS - 1 - lag))
        store(sums, (b, program(0), TAPS - 1 - lag, c), tl.sum(d_out * x, 0, keep_dims=True))
        if lag == 0:
            store(sums, (b, program(0), TAPS, c), tl.sum(d_out, 0, keep_dims=True))
        kept |= reaches & (t + lag == last) & (lag < TAPS - 1)
        reaches &= starts_at(a.starts, b, t + lag + 1) == 0
    gradient += load(d_tail, (b, slot - last - 1, c), kept)
    store(d_x, (b, t, c), gradient, t >= 0)
    store(d_state, (b, slot, c), gradient)
