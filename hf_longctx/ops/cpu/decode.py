"""One token of a Mamba layer on a CPU: all that lies between two linear layers, in one call.

Each linear layer sweeps the caches, after which every call from Python costs more than its arithmetic. States and
parameters are read as they lie, so a vector goes along N. Threads share the rows.
"""

import numpy as np
from torch import Tensor

from hf_longctx.ops.cpu.arrays import Array, parameter_array, step_array, tensor
from hf_longctx.ops.cpu.launch import Kernel, threads_for
from hf_longctx.ops.cpu.maths import LOG2E, Vector, exp2, helper, inline, scratch, silu, softplus
from hf_longctx.ops.cpu.simd import LANES, at_least, at_most, item, load, prefetch, store, total, vector

_MISFIT = "The cached state does not fit this model."
_AHEAD = 1024  # values between the state that is asked for and the one that is used. The linear layers evicted it.


def norm_step(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm of the residual stream."""
    values = step_array(x)
    y = np.empty(values.shape, np.float32)
    _norm_step(1, values, parameter_array(weight), eps, y)
    return tensor(y, weight.dtype)


def conv_step(projected: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
    """The convolution of Mamba-1's x, which `projected` begins with. Returns its output and state."""
    old = step_array(state)
    y, new = np.empty((len(old), 1, old.shape[2]), np.float32), np.empty(old.shape, np.float32)
    _conv_step(1, step_array(projected), parameter_array(weight), parameter_array(bias), old, new, y)
    return tensor(y, projected.dtype), tensor(new, projected.dtype)


def mamba1_step(
    x: Tensor, projected: Tensor, delta: Tensor, selection: Tensor, A_log: Tensor, D: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Mamba-1's gated output and its state. `projected` ends with z, and `selection` with B and C."""
    *given, old = map(step_array, (x, projected, delta, selection, state))
    y, new = np.empty(given[0].shape, np.float32), np.empty(old.shape, np.float32)
    _mamba1_step(_workers(old), *given, parameter_array(A_log), parameter_array(D), old, new, y)
    return tensor(y, x.dtype), tensor(new)


def mamba2_step(
    projected: Tensor,
    conv: tuple[Tensor, Tensor | None, Tensor],
    scan: tuple[Tensor, Tensor, Tensor, Tensor],
    norm: Tensor,
    settings: tuple[int, float, float, float],
) -> tuple[Tensor, Tensor, Tensor]:
    """From `projected`, which holds z, x, B, C and Δ, to the normalised output and both states.

    `conv` is weight, bias and state; `scan` is dt_bias, A_log, D and state; `settings` is groups, Δ's limits and ε.
    """
    convolved, scanned = ((*map(parameter_array, given[:-1]), step_array(given[-1])) for given in (conv, scan))
    tail, new = np.empty(convolved[2].shape, np.float32), np.empty(scanned[3].shape, np.float32)
    weight = parameter_array(norm)
    y = np.empty((len(new), 1, len(weight)), np.float32)
    _mamba2_step(_workers(new), step_array(projected), convolved, scanned, weight, settings, tail, new, y)
    return tensor(y, projected.dtype), tensor(tail, projected.dtype), tensor(new)


def _workers(state: Array) -> int:
    return 1 if len(state) == 1 else min(len(state), threads_for(state.size))


@helper
def _normalise(x: Array, b: int, low: int, high: int, weight: Array, eps: float, y: Array) -> None:
    squares = vector(0.0)
    for c in range(low, high, LANES):
        value = load(x, (b, 0, c), min(LANES, high - c))
        squares += value * value
    scale = 1 / np.sqrt(total(squares) / (high - low) + eps)
    for c in range(low, high, LANES):
        count = min(LANES, high - c)
        store(y, (b, 0, c), count, load(x, (b, 0, c), count) * scale * load(weight, (c,), count))


@Kernel
def _norm_step(worker: int, workers: int, x: Array, weight: Array, eps: float, y: Array) -> None:
    if x.shape[2] != len(weight):
        raise ValueError("The input is not as wide as the model.")
    for b in range(worker, len(x), workers):
        _normalise(x, b, 0, len(weight), weight, eps, y)


@helper
def _convolve(
    projected: Array, b: int, first: int, weight: Array, bias: Array, old: Array, new: Array, y: Array
) -> None:
    """Convolve one row's channels from `first` on. `y` is (1, channels)."""
    channels, reach = len(weight), weight.shape[2] - 1
    if old.shape != (len(projected), reach, channels):
        raise ValueError(_MISFIT)
    for c in range(channels):
        out = weight[c, 0, reach] * projected[b, 0, first + c]
        for tap in range(reach):
            out += weight[c, 0, tap] * old[b, tap, c]
        y[0, c] = out
    for c in range(0, channels, LANES):
        count = min(LANES, channels - c)
        store(y, (0, c), count, silu(load(y, (0, c), count) + load(bias, (c,), count if bias.size else 0)))
        for tap in range(reach):
            later = load(old, (b, tap + 1, c), count) if tap + 1 < reach else load(projected, (b, 0, first + c), count)
            store(new, (b, tap, c), count, later)


@Kernel
def _conv_step(
    worker: int, workers: int, projected: Array, weight: Array, bias: Array, old: Array, new: Array, y: Array
) -> None:
    for b in range(worker, len(y), workers):
        _convolve(projected, b, 0, weight, bias, old, new, y[b])


@Kernel
def _mamba1_step(
    worker: int,
    workers: int,
    x: Array,
    projected: Array,
    delta: Array,
    selection: Array,
    A_log: Array,
    D: Array,
    old: Array,
    new: Array,
    y: Array,
) -> None:
    channels, size = A_log.shape
    if old.shape != (len(x), channels, size):
        raise ValueError(_MISFIT)
    B, C, work = selection.shape[2] - 2 * size, selection.shape[2] - size, scratch(2, LANES, x)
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
                    h += dt * item(x, (b, 0, c)) * load(selection, (b, 0, B + n), count)
                    store(new, (b, c, n), count, h)
                    out += h * load(selection, (b, 0, C + n), count)
                work[1, c - low] = total(out)
            out = load(work, (1, 0), LANES) + load(D, (low,), lanes) * load(x, at, lanes)
            store(y, at, lanes, out * silu(load(projected, (b, 0, channels + low), lanes)))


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
    projected: Array,
    conv: tuple[Array, ...],
    scan: tuple[Array, ...],
    norm: Array,
    settings: tuple[int, float, float, float],
    tail: Array,
    new: Array,
    y: Array,
) -> None:
    (dt_bias, A_log, D, old), (groups, least, most, eps) = scan, settings
    (batch, heads, width, size), channels, mixed = old.shape, len(norm), scratch(1, len(conv[0]), y)
    if (batch, heads, heads * width, channels + 2 * groups * size) != (len(projected), len(D), channels, mixed.size):
        raise ValueError(_MISFIT)
    for b in range(worker, batch, workers):
        _convolve(projected, b, channels, conv[0], conv[1], conv[2], tail, mixed)
        for head in range(heads):
            raw = item(projected, (b, 0, channels + mixed.size + head)) + item(dt_bias, (head,))
            dt, B = at_most(at_least(softplus(raw), least), most), channels + head * groups // heads * size
            decay = exp2(dt * -LOG2E * exp2(item(A_log, (head,)) * LOG2E))
            B_row, C_row = mixed[0, B:], mixed[0, B + groups * size :]
            for p in range(width):
                c = head * width + p
                out = _update(old[b, head, p], decay, dt * item(mixed, (0, c)), B_row, C_row, new[b, head, p])
                y[b, 0, c] = out + D[head] * mixed[0, c]

        for c in range(0, channels, LANES):
            at, count = (b, 0, c), min(LANES, channels - c)
            store(y, at, count, load(y, at, count) * silu(load(projected, at, count)))
        for low in range(0, channels, channels // groups):
            _normalise(y, b, low, low + channels // groups, norm, eps, y)
