"""The backends of the norm, the convolution and the Mambas' scans for one token on a CPU.

Each linear layer sweeps the caches, after which every call from Python costs more than its arithmetic. So each op
is one call, which checks its own shapes. States and parameters are read as they lie, so a vector goes along N. Threads
share the rows.
"""

import numpy as np
from torch import Tensor

from hf_longctx.ops.cpu.arrays import Array, absent, parameter_array, step_array, tensor
from hf_longctx.ops.cpu.launch import Kernel, threads_for
from hf_longctx.ops.cpu.maths import LOG2E, Vector, exp2, inline, scratch, silu, softplus
from hf_longctx.ops.cpu.simd import LANES, at_least, at_most, item, load, prefetch, store, total, vector

_MISFIT = "The cached state does not fit this model."
_AHEAD = 1024  # values between the state that is asked for and the one that is used. The linear layers evicted it.


def norm_step(x: Tensor, gate: Tensor | None, weight: Tensor, groups: int, eps: float) -> Tensor:
    """RMSNorm of `x · silu(gate)`, in groups."""
    values = step_array(x)
    y = np.empty(values.shape, np.float32)
    _norm_step(1, values, absent(3) if gate is None else step_array(gate), parameter_array(weight), groups, eps, y)
    return tensor(y, weight.dtype if gate is None else x.dtype)


def conv_step(x: Tensor, weight: Tensor, bias: Tensor | None, use_silu: bool, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the convolution's output and its state."""
    values, old = step_array(x), step_array(state)
    y, new = np.empty(values.shape, np.float32), np.empty(old.shape, np.float32)
    _conv_step(1, values, parameter_array(weight), parameter_array(bias), use_silu, old, new, y)
    return tensor(y, x.dtype), tensor(new, x.dtype)


def mamba1_step(
    x: Tensor, z: Tensor, delta: Tensor, B: Tensor, C: Tensor, A_log: Tensor, D: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Mamba-1's gated output and its state."""
    *given, old = map(step_array, (x, z, delta, B, C, state))
    y, new = np.empty(given[0].shape, np.float32), np.empty(old.shape, np.float32)
    _mamba1_step(_workers(old), *given, parameter_array(A_log), parameter_array(D), old, new, y)
    return tensor(y, x.dtype), tensor(new)


def mamba2_step(
    mixed: Tensor, dt: Tensor, bias: Tensor, A_log: Tensor, D: Tensor, settings: tuple[int, float, float], state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Mamba-2's output and its state. `mixed` holds x, B and C, and `settings` the groups and Δ's limits."""
    old, parameters = step_array(state), map(parameter_array, (bias, A_log, D))
    y, new = np.empty((len(old), 1, old.shape[1] * old.shape[2]), np.float32), np.empty(old.shape, np.float32)
    _mamba2_step(_workers(old), step_array(mixed), step_array(dt), *parameters, *settings, old, new, y)
    return tensor(y, mixed.dtype), tensor(new)


def _workers(state: Array) -> int:
    return 1 if len(state) == 1 else min(len(state), threads_for(state.size))


@Kernel
def _norm_step(
    worker: int, workers: int, x: Array, gate: Array, weight: Array, groups: int, eps: float, y: Array
) -> None:
    if x.shape[2] != len(weight) or len(weight) % groups or (gate.size and gate.shape != x.shape):
        raise ValueError("The input is not as wide as the model.")
    width = len(weight) // groups
    for b in range(worker, len(x), workers):
        for low in range(0, len(weight), width):
            squares = vector(0.0)
            for c in range(low, low + width, LANES):
                count = min(LANES, low + width - c)
                value = load(x, (b, 0, c), count)
                if gate.size:
                    value = value * silu(load(gate, (b, 0, c), count))
                store(y, (b, 0, c), count, value)
                squares += value * value
            scale = 1 / np.sqrt(total(squares) / width + eps)
            for c in range(low, low + width, LANES):
                count = min(LANES, low + width - c)
                store(y, (b, 0, c), count, load(y, (b, 0, c), count) * scale * load(weight, (c,), count))


@Kernel
def _conv_step(
    worker: int, workers: int, x: Array, weight: Array, bias: Array, use_silu: bool, old: Array, new: Array, y: Array
) -> None:
    channels, reach = len(weight), weight.shape[1] - 1
    if old.shape != (len(x), reach, channels) or x.shape[2] != channels or (bias.size and bias.size != channels):
        raise ValueError(_MISFIT)
    for b in range(worker, len(x), workers):
        for c in range(channels):
            out = weight[c, reach] * x[b, 0, c]
            for tap in range(reach):
                out += weight[c, tap] * old[b, tap, c]
            y[b, 0, c] = out
        for c in range(0, channels, LANES):
            at, count = (b, 0, c), min(LANES, channels - c)
            summed = load(y, at, count) + load(bias, (c,), count if bias.size else 0)
            store(y, at, count, silu(summed) if use_silu else summed)
            for tap in range(reach):
                later = load(old, (b, tap + 1, c), count) if tap + 1 < reach else load(x, at, count)
                store(new, (b, tap, c), count, later)


@Kernel
def _mamba1_step(
    worker: int,
    workers: int,
    x: Array,
    z: Array,
    delta: Array,
    B: Array,
    C: Array,
    A_log: Array,
    D: Array,
    old: Array,
    new: Array,
    y: Array,
) -> None:
    channels, size = A_log.shape
    if old.shape != (len(x), channels, size):
        raise ValueError(_MISFIT)
    work = scratch(2, LANES, x)
    for b in range(worker, len(x), workers):
        for low in range(0, channels, LANES):
            at, lanes = (b, 0, low), min(LANES, channels - low)
            store(work, (0, 0), LANES, softplus(load(delta, at, lanes)))
            for c in range(low, low + lanes):
                dt, out = item(work, (0, c - low)), vector(0.0)
                prefetch(A_log, (c, _AHEAD))
                prefetch(old, (b, c, _AHEAD))
                for n in range(0, size, LANES):
                    count = min(LANES, size - n)
                    h = exp2(dt * -LOG2E * exp2(load(A_log, (c, n), count) * LOG2E)) * load(old, (b, c, n), count)
                    h += dt * item(x, (b, 0, c)) * load(B, (b, 0, n), count)
                    store(new, (b, c, n), count, h)
                    out += h * load(C, (b, 0, n), count)
                work[1, c - low] = total(out)
            out = load(work, (1, 0), LANES) + load(D, (low,), lanes) * load(x, at, lanes)
            store(y, at, lanes, out * silu(load(z, at, lanes)))


@inline
def _update(old: Array, decay: Vector, drive: Vector, B: Array, C: Array, new: Array) -> float:
    """Advance one channel's state, and return its product with C. Whole vectors go first, since they need no mask."""
    out, whole = vector(0.0), len(old) - len(old) % (2 * LANES)
    for n in range(0, whole, 2 * LANES):
        prefetch(old, (n + _AHEAD,))
        prefetch(new, (n + _AHEAD,))
        first = decay * load(old, (n,), LANES) + drive * load(B, (n,), LANES)
        second = decay * load(old, (n + LANES,), LANES) + drive * load(B, (n + LANES,), LANES)
        store(new, (n,), LANES, first)
        store(new, (n + LANES,), LANES, second)
        out += first * load(C, (n,), LANES) + second * load(C, (n + LANES,), LANES)
    for n in range(whole, len(old), LANES):
        count = min(LANES, len(old) - n)
        h = decay * load(old, (n,), count) + drive * load(B, (n,), count)
        store(new, (n,), count, h)
        out += h * load(C, (n,), count)
    return total(out)


@Kernel
def _mamba2_step(
    worker: int,
    workers: int,
    mixed: Array,
    raw_dt: Array,
    dt_bias: Array,
    A_log: Array,
    D: Array,
    groups: int,
    least: float,
    most: float,
    old: Array,
    new: Array,
    y: Array,
) -> None:
    batch, heads, width, size = old.shape
    channels = heads * width
    if (batch, heads, channels + 2 * groups * size) != (len(mixed), len(D), mixed.shape[2]):
        raise ValueError(_MISFIT)
    for b in range(worker, batch, workers):
        for head in range(heads):
            dt = at_most(at_least(softplus(item(raw_dt, (b, 0, head)) + item(dt_bias, (head,))), least), most)
            decay = exp2(dt * -LOG2E * exp2(item(A_log, (head,)) * LOG2E))
            first = channels + head * groups // heads * size  # of this head's B
            B, C = mixed[b, 0, first:], mixed[b, 0, first + groups * size :]
            for p in range(width):
                c = head * width + p
                out = _update(old[b, head, p], decay, dt * item(mixed, (b, 0, c)), B, C, new[b, head, p])
                y[b, 0, c] = out + D[head] * mixed[b, 0, c]
