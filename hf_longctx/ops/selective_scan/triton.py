"""The selective scan on CUDA. Every chunk of a row is a program of its own, so one long row fills the GPU.

Each chunk is first summarised, then the states are passed along, and then each chunk runs from its entering state.
A tile is tokens × channels, and a loop goes over N. Backward does the same from the row's end, for the state's
gradient g. It carries g's complex conjugate, which makes the complex formulas the real ones.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.gpu.maths import (
    exp,
    load_number,
    only,
    plus,
    recurrence,
    scaled,
    silu,
    silu_slope,
    softplus,
    store_number,
    times,
    total,
)
from hf_longctx.ops.gpu.memory import Value, block, in_groups, launch, load, program, starts_at, store
from hf_longctx.ops.gpu.states import empty_summaries, pass_states
from hf_longctx.ops.kernel_op import Gradients, Outputs
from hf_longctx.ops.selective_scan.op import CHUNK
from hf_longctx.ops.selective_scan.reference import ScanArgs

_CHANNEL_AXIS = {"u": 2, "delta": 2, "z": 2, "state": 1, "A": 0, "D": 0, "delta_bias": 0, "B_scale": 0, "C_scale": 0}


class _Parts(NamedTuple):
    """Each program's part of the gradients that are sums. torch adds them up, in a fixed order."""

    A: Any  # (batch, chunks, N, groups, width), as are the scales
    B_scale: Any
    C_scale: Any
    D: Any  # (batch, chunks, groups, width), as is the bias
    delta_bias: Any
    B: Any  # (batch, tiles, groups, N, length), as is C
    C: Any


def forward(args: ScanArgs) -> Outputs:
    a, grid, tile = _prepare(args)
    number = torch.complex64 if a.A.is_complex() else torch.float32
    y, state = a.u.new_empty(a.u.shape), a.u.new_empty((len(a.u), *a.A.shape), dtype=number)
    if a.u.shape[1] == 1 and not args.save:
        launch(_step, grid, a, y, state, N=triton.next_power_of_2(a.A.shape[2]), D=tile["D"])
        states = state
    else:
        states = _entering(a, torch.zeros_like(state) if a.state is None else a.state.to(number), None, grid, tile)
        launch(_forward, grid, a, states, y, state, **tile)
    kept = states.flatten(3) if args.save else state.new_empty(len(state), 0, *args.A.mT.shape)
    return y.flatten(2), state.flatten(1, 2), kept


def backward(args: ScanArgs, d_y: Tensor, d_state: Tensor, states: Tensor) -> Gradients:
    a, grid, tile = _prepare(args)
    batch, length, groups, size = a.B.shape
    d_y, d_state, states = in_groups(d_y, 2, groups), in_groups(d_state, 1, groups), in_groups(states, 3, groups)
    adjoints = _entering(a, d_state.conj(), d_y, grid, tile)
    parts = _Parts(
        *(None if t is None else torch.empty_like(states) for t in (a.A, a.B_scale, a.C_scale)),
        *(a.u.new_empty((batch, grid[0], *a.u.shape[2:]), dtype=torch.float32) for _ in range(2)),
        *(states.new_empty(batch, grid[1] // groups, groups, size, length) for _ in range(2)),
    )
    d_u, d_delta, d_z = (None if t is None else t.new_empty(t.shape) for t in (a.u, a.delta, a.z))
    d_first = d_state.new_empty(d_state.shape)
    launch(_backward, grid, a, d_y, states, adjoints, d_u, d_delta, d_z, d_first, parts, **tile)

    grads = {name: t.flatten(2) for name, t in zip(("u", "delta", "z"), (d_u, d_delta, d_z)) if t is not None}
    for name, part in parts._asdict().items():
        if part is not None:
            summed = part.sum(1).permute(0, 3, 1, 2) if name in "BC" else part.sum((0, 1)).flatten(-2).t()
            grads[name] = summed.conj_physical()
    return grads | {"state": d_first.flatten(1, 2).conj_physical()}


def _prepare(a: ScanArgs) -> tuple[Any, tuple[int, int, int], dict[str, int]]:
    batch, length, groups, _ = a.B.shape
    grouped = {name: in_groups(getattr(a, name), axis, groups) for name, axis in _CHANNEL_AXIS.items()}
    width = a.u.shape[2] // groups
    side = block(width, 16 if a.A.is_complex() else 32)
    grid = triton.cdiv(length, CHUNK), groups * triton.cdiv(width, side), batch
    return a._replace(**grouped, softplus=bool(a.softplus), save=False), grid, {"T": CHUNK, "D": side}


def _entering(a: Any, first: Tensor, d_y: Tensor | None, grid: tuple[int, int, int], tile: dict[str, int]) -> Tensor:
    """(batch, chunks, N, groups, width): the state that enters each chunk or, given `d_y`, g from the last one on."""
    summaries = empty_summaries(first.movedim(3, 1), grid[0], a.u.shape[2:])
    launch(_summarise, (grid[0] - 1, *grid[1:]), a, d_y, summaries, **tile)
    states, steps, cuts = summaries
    pass_states(states.flatten(3), steps.flatten(2)[:, :, None], cuts, a.A.flatten(0, 1).mT)
    return states


@triton.jit
def _place(a: Value, chunk: Value, T: tl.constexpr, D: tl.constexpr) -> Value:
    """The row, tokens, group and channels of this program's tile."""
    groups = a.u.shape[2]
    channels = program(1) // groups * D + tl.arange(0, D)[None, :]
    return program(2), chunk * T + tl.arange(0, T)[:, None], program(1) % groups, channels


@triton.jit
def _steps(a: Value, b: Value, t: Value, g: Value, c: Value) -> Value:
    """Δ and its slope. Both are zero past the row's end, where the state then stays as it is."""
    raw = load(a.delta, (b, t, g, c))
    if a.delta_bias is not None:
        raw += load(a.delta_bias, (g, c))
    real = t < a.u.shape[1]
    dt, slope = tl.where(a.softplus, softplus(raw), raw), tl.where(a.softplus, tl.sigmoid(raw), 1.0)
    return tl.where(real, dt, 0.0), tl.where(real, slope, 0.0)


@triton.jit
def _with_scale(number: Value, scale: Value, index: Value) -> Value:
    return number if scale is None else times(number, load_number(scale, index))


@triton.jit
def _gated(a: Value, value: Value, index: Value) -> Value:
    return value if a.z is None else value * silu(load(a.z, index))


@triton.jit
def _skipped(a: Value, value: Value, g: Value, c: Value) -> Value:
    return tl.zeros_like(value) if a.D is None else value * load(a.D, (g, c))


@triton.jit
def _summarise(a: Value, d_y: Value, out: Value, T: tl.constexpr, D: tl.constexpr) -> None:
    """Plain sums: each token's part, times what is left of it at the chunk's far end."""
    slot = program(0) + 1
    b, t, g, c = _place(a, slot - 1 if d_y is None else out.states.shape[1] - slot, T, D)
    dt, _ = _steps(a, b, t, g, c)
    starts = starts_at(a.starts, b, t) + tl.zeros((T, D), tl.int32)
    if d_y is None:
        distance, crossed = tl.cumsum(dt, 0, reverse=True) - dt, tl.cumsum(starts, 0, reverse=True) - starts
        weight = dt * load(a.u, (b, t, g, c))
    else:
        distance, crossed = tl.cumsum(dt, 0), tl.cumsum(starts, 0)
        weight = _gated(a, load(d_y, (b, t, g, c)), (b, t, g, c))
    store(out.steps, (b, slot, g, c), tl.sum(dt, 0, keep_dims=True))
    store(out.cuts, (b, slot), tl.max(starts), program(1) == 0)
    for n in range(a.A.shape[2]):
        left = exp(scaled(load_number(a.A, (g, c, n)), distance))
        parts = only(crossed == 0, times(scaled(left, weight), load_number(a.B if d_y is None else a.C, (b, t, g, n))))
        summed = _with_scale(total(parts, 0), a.B_scale if d_y is None else a.C_scale, (g, c, n))
        store_number(out.states, (b, slot, n, g, c), summed)


@triton.jit
def _forward(a: Value, states: Value, y: Value, last: Value, T: tl.constexpr, D: tl.constexpr) -> None:
    chunk, i = program(0), tl.arange(0, T)[:, None]
    b, t, g, c = _place(a, chunk, T, D)
    dt, _ = _steps(a, b, t, g, c)
    x, goes_on = load(a.u, (b, t, g, c)), starts_at(a.starts, b, t) == 0
    drive, out = dt * x, _skipped(a, x, g, c)
    for n in range(a.A.shape[2]):
        decay = only(goes_on, exp(scaled(load_number(a.A, (g, c, n)), dt)))
        added = scaled(_with_scale(load_number(a.B, (b, t, g, n)), a.B_scale, (g, c, n)), drive)
        h = recurrence(decay, plus(added, only(i == 0, times(decay, load_number(states, (b, chunk, n, g, c))))))
        out += times(h, _with_scale(load_number(a.C, (b, t, g, n)), a.C_scale, (g, c, n)))[0]
        if chunk == states.shape[1] - 1:
            store_number(last, (b, g, c, n), total(only(i == T - 1, h), 0))
    store(y, (b, t, g, c), _gated(a, out, (b, t, g, c)))


@triton.jit
def _step(a: Value, y: Value, last: Value, N: tl.constexpr, D: tl.constexpr) -> None:
    """One token, in one launch. The tile is N × channels."""
    b, t, g, c = _place(a, 0, 1, D)
    n = tl.arange(0, N)[:, None]
    dt, _ = _steps(a, b, t, g, c)
    x = load(a.u, (b, t, g, c))
    h = scaled(_with_scale(load_number(a.B, (b, t, g, n)), a.B_scale, (g, c, n)), dt * x)
    if a.state is not None:
        carried = times(exp(scaled(load_number(a.A, (g, c, n)), dt)), load_number(a.state, (b, g, c, n)))
        h = plus(h, only(starts_at(a.starts, b, t) == 0, carried))
    store_number(last, (b, g, c, n), h)
    out = total(times(h, _with_scale(load_number(a.C, (b, t, g, n)), a.C_scale, (g, c, n))), 0)[0]
    store(y, (b, t, g, c), _gated(a, out + _skipped(a, x, g, c), (b, t, g, c)))


@triton.jit
def _backward(
    a: Value,
    d_y: Value,
    states: Value,
    adjoints: Value,
    d_u: Value,
    d_delta: Value,
    d_z: Value,
    d_first: Value,
    parts: Value,
    T: tl.constexpr,
    D: tl.constexpr,
) -> None:
    chunk, i, tile = program(0), tl.arange(0, T)[:, None], program(1) // a.u.shape[2]
    b, t, g, c = _place(a, chunk, T, D)
    here = b, t, g, c
    dt, dt_slope = _steps(a, b, t, g, c)
    next_dt, _ = _steps(a, b, t + 1, g, c)
    goes_on, reaches_next = starts_at(a.starts, b, t) == 0, starts_at(a.starts, b, t + 1) == 0
    x, d_out = load(a.u, here), _gated(a, load(d_y, here), here)
    drive, out, d_drive, d_dt = dt * x, _skipped(a, x, g, c), tl.zeros_like(x), tl.zeros_like(x)
    for n in range(a.A.shape[2]):
        rate, B, C = load_number(a.A, (g, c, n)), load_number(a.B, (b, t, g, n)), load_number(a.C, (b, t, g, n))
        whole_B, whole_C = _with_scale(B, a.B_scale, (g, c, n)), _with_scale(C, a.C_scale, (g, c, n))
        decay, added = only(goes_on, exp(scaled(rate, dt))), scaled(whole_B, drive)
        h = recurrence(decay, plus(added, only(i == 0, times(decay, load_number(states, (b, chunk, n, g, c))))))
        arriving = only(i == T - 1, load_number(adjoints, (b, states.shape[1] - 1 - chunk, n, g, c)))
        d_h = recurrence(only(reaches_next, exp(scaled(rate, next_dt))), plus(scaled(whole_C, d_out), arriving), True)
        if chunk == 0:
            store_number(d_first, (b, g, c, n), total(only(i == 0, times(d_h, decay)), 0))

        d_exponent = only(goes_on, times(d_h, plus(h, scaled(added, -1.0))))
        d_B, d_C = scaled(d_h, drive), scaled(h, d_out)
        out += times(h, whole_C)[0]
        d_drive += times(d_h, whole_B)[0]
        d_dt += times(d_exponent, rate)[0]
        store_number(parts.A, (b, chunk, n, g, c), total(scaled(d_exponent, dt), 0))
        store_number(parts.B, (b, tile, g, n, t), total(_with_scale(d_B, a.B_scale, (g, c, n)), 1))
        store_number(parts.C, (b, tile, g, n, t), total(_with_scale(d_C, a.C_scale, (g, c, n)), 1))
        if a.B_scale is not None:
            store_number(parts.B_scale, (b, chunk, n, g, c), total(times(d_B, B), 0))
        if a.C_scale is not None:
            store_number(parts.C_scale, (b, chunk, n, g, c), total(times(d_C, C), 0))

    d_raw = (d_dt + d_drive * x) * dt_slope
    store(d_delta, here, d_raw)
    store(d_u, here, d_drive * dt + _skipped(a, d_out, g, c))
    if a.z is not None:
        store(d_z, here, load(d_y, here) * out * silu_slope(load(a.z, here)))
    store(parts.D, (b, chunk, g, c), tl.sum(d_out * x, 0, keep_dims=True))
    store(parts.delta_bias, (b, chunk, g, c), tl.sum(d_raw, 0, keep_dims=True))
