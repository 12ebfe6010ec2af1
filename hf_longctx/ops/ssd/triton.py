"""SSD on CUDA, on tensor cores. `cpu.py` gives the formulas and the names of the factors.

Forward summarises each span, passes the states along, and sweeps each span again, so it writes no state per chunk.
Backward sweeps once in each direction to record the state and its gradient at every chunk. The chunks are then
independent.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.gpu.launch import block, count, dense, fixed, launch
from hf_longctx.ops.gpu.memory import Value, load, load_as_is, size, starts_at, store
from hf_longctx.ops.kernel_op import Gradients, Outputs
from hf_longctx.ops.ssd.chunks import (
    DT,
    ENTERING,
    LEAVING,
    chunk_factors,
    decay_between,
    dot,
    factor,
    features_in_a_tile,
    group_of,
    states_in_a_tile,
    through,
)
from hf_longctx.ops.ssd.op import kept
from hf_longctx.ops.ssd.reference import SSDArgs
from hf_longctx.ops.ssd.sweep import chunk_states, span_states, sweep_outputs

# For the gradients of B and C, up to _SHARES programs divide a group's heads, and take about _HEADS or more each.
_SHARES, _HEADS = 4, 6


def forward(args: SSDArgs) -> Outputs:
    a, (batch, length, heads, width), states = _prepare(args), args.x.shape, args.B.shape[3]
    last = a.x.new_empty((batch, heads, width, states), dtype=torch.float32)
    if length > 1:
        factors = chunk_factors(a)
        spans = span_states(a, factors)
        return sweep_outputs(a, factors, spans, last), last, spans
    y, whole = a.x.new_empty(a.x.shape), block(states, 1 << 20)
    side = block(2048 // whole, 64, 1)
    launch(_step, (count(width, side), heads, batch), a, y, last, P=side, N=whole)
    return y, last, *kept(a, "triton")


def backward(args: SSDArgs, d_y: Tensor, d_state: Tensor, spans: Tensor) -> Gradients:
    a, d_y = _prepare(args), dense(d_y)
    factors, d_first = chunk_factors(a), d_state.new_empty(d_state.shape)
    mirrored = a._replace(x=d_y, B=a.C, state=d_state.contiguous())
    states = chunk_states(a, factors, spans)
    adjoints = chunk_states(mirrored, factors, span_states(mirrored, factors, reverse=True), d_first, reverse=True)

    batch, chunks, heads, _, tokens = factors.shape
    length, groups, state_size = a.B.shape[1:]
    tile = {"T": tokens, "P": features_in_a_tile(a), "num_stages": 2}
    d_x, d_dt = a.x.new_empty(a.x.shape), a.dt.new_empty(a.dt.shape)
    per_head = factors.new_empty(batch, chunks, 2, heads)
    tensors = d_y, states, adjoints, d_x, d_dt, per_head
    launch(_input_gradients, (heads * chunks, batch), a, factors, *tensors, **tile, N=block(state_size, 32))
    d_A, d_D = per_head.sum((0, 1))
    grads = {"x": d_x, "dt": d_dt, "A": d_A, "D": d_D, "state": d_first}

    shares, side = min(_SHARES, count(heads // groups, _HEADS)), states_in_a_tile(a)
    grid = chunks, groups * shares * count(state_size, side), batch
    parts = factors.new_empty(batch, length, shares, groups, state_size)
    for name, roles in {"B": (a.x, d_y, adjoints, a.C), "C": (d_y, a.x, states, a.B)}.items():
        launch(_B_or_C_gradient, grid, a, factors, *roles, parts, **tile, N=side, OF_B=name == "B")
        grads[name] = parts.sum(2)
    return grads


def _prepare(a: SSDArgs) -> SSDArgs:
    state = None if a.state is None else a.state.contiguous()
    return SSDArgs(dense(a.x), dense(a.dt), fixed(a.A), dense(a.B), dense(a.C), fixed(a.D), state, a.starts)


@triton.jit
def _step(a: Value, y: Value, last: Value, P: tl.constexpr, N: tl.constexpr) -> None:
    """One token, in one launch."""
    p, n = tl.program_id(0) * P + tl.arange(0, P)[:, None], tl.arange(0, N)[None, :]
    head, b = tl.program_id(1), tl.program_id(2)
    x, dt, group = load(a.x, (b, 0, head, p)), load(a.dt, (b, 0, head)), group_of(a, head)
    H = dt * x * load(a.B, (b, 0, group, n))
    if a.state is not None:
        H += tl.exp(dt * load(a.A, (head,))) * load(a.state, (b, head, p, n), starts_at(a.starts, b, b * 0) == 0)
    store(last, (b, head, p, n), H)
    store(y, (b, 0, head, p), tl.sum(H * load(a.C, (b, 0, group, n)), 1, keep_dims=True) + load(a.D, (head,)) * x)


@triton.jit
def _input_gradients(
    a: Value,
    factors: Value,
    d_y: Value,
    states: Value,
    adjoints: Value,
    d_x: Value,
    d_dt: Value,
    per_head: Value,
    T: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """The gradients of x, dt, A and D in one chunk of one head. A square's rows are inputs, its columns outputs."""
    b, index, head = tl.program_id(1), tl.program_id(0) // size(a.x, 2), tl.program_id(0) % size(a.x, 2)
    i, chunk, group = tl.arange(0, T), (b, index, head), group_of(a, head)
    t = index * T + i
    weights = tl.zeros((T, T), tl.float32)
    for low in range(0, size(a.B, 3), N):
        n = low + tl.arange(0, N)
        B, C_T = (
            load_as_is(a.B, (b, t[:, None], group, n[None, :])),
            load_as_is(a.C, (b, t[None, :], group, n[:, None])),
        )
        weights = dot(a, B, C_T, weights)
    weights *= decay_between(a, factors, chunk, i[None, :], i[:, None])
    dt, leaving = factor(factors, chunk, DT, i), factor(factors, chunk, LEAVING, i)

    d_step, d_skip = tl.zeros((T,), tl.float32), tl.zeros((T,), tl.float32)
    from_state, to_state = tl.zeros((T,), tl.float32), tl.zeros((T,), tl.float32)
    ending = tl.zeros((T,), tl.float32)
    for first in range(0, size(a.x, 3), P):
        p = first + tl.arange(0, P)[None, :]
        x, d_Y = load_as_is(a.x, (b, t[:, None], head, p)), load_as_is(d_y, (b, t[:, None], head, p))
        paths = dot(a, x, tl.trans(d_Y)) * weights * dt[:, None]
        ending += tl.sum(paths, 0) - tl.sum(paths, 1)
        read, written = tl.zeros((T, P), tl.float32), tl.zeros((T, P), tl.float32)  # C H and B dH
        for low in range(0, size(a.B, 3), N):
            n = low + tl.arange(0, N)
            place = b, index, head, n[:, None], p
            H, d_H = load_as_is(states, place), load_as_is(adjoints, place)
            read = dot(a, load_as_is(a.C, (b, t[:, None], group, n[None, :])), H, read)
            written = dot(a, load_as_is(a.B, (b, t[:, None], group, n[None, :])), d_H, written)
        from_state, to_state = from_state + tl.sum(d_Y * read, 1), to_state + tl.sum(x * written, 1)
        d_X = dot(a, weights, d_Y, leaving[:, None] * written)
        store(d_x, (b, t[:, None], head, p), d_X * dt[:, None] + d_Y * load(a.D, (head,)))
        d_step, d_skip = d_step + tl.sum(d_X * x, 1), d_skip + tl.sum(d_Y.to(tl.float32) * x, 1)

    # A token's log-decay acts on each path that crosses it: those that end at it or later, less those that begin so.
    ending += from_state * factor(factors, chunk, ENTERING, i)
    d_log = tl.sum(tl.where(i[:, None] >= i[None, :], ending[:, None], (to_state * leaving * dt)[:, None]), 0)
    d_log += through(factors, chunk) * _overlap(states, adjoints, chunk, P, N)
    store(d_dt, (b, t, head), d_step + d_log * load(a.A, (head,)))
    store(per_head, (b, index, 0, head), tl.sum(d_log * dt))
    store(per_head, (b, index, 1, head), tl.sum(d_skip))


@triton.jit
def _overlap(states: Value, adjoints: Value, chunk: Value, P: tl.constexpr, N: tl.constexpr) -> Value:
    """The inner product of a chunk's state and its gradient. It loads them by itself, for the reason given at `dot`."""
    sums = tl.zeros((N, P), tl.float32)
    for first in range(0, size(states, 4), P):
        for low in range(0, size(states, 3), N):
            place = chunk + (low + tl.arange(0, N)[:, None], first + tl.arange(0, P)[None, :])
            sums += load(states, place) * load(adjoints, place)
    return tl.sum(sums)


@triton.jit
def _B_or_C_gradient(
    a: Value,
    factors: Value,
    own: Value,
    other: Value,
    states: Value,
    partner: Value,
    out: Value,
    T: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    OF_B: tl.constexpr,
) -> None:
    """The gradient of B or of C for one chunk, summed over a share of a group's heads.

    B meets x at its own token, and the output's gradient and C at later ones. C is its mirror image.
    """
    index, b, shares, groups = tl.program_id(0), tl.program_id(2), size(out, 2), size(out, 3)
    group, share, heads = tl.program_id(1) % groups, tl.program_id(1) // groups % shares, size(a.x, 2) // groups
    n = tl.program_id(1) // groups // shares * N + tl.arange(0, N)[None, :]
    row, column = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :]
    pieces = (size(a.x, 3) + P - 1) // P
    square, gradient = tl.zeros((T, T), tl.float32), tl.zeros((T, N), tl.float32)
    for turn in range(share * heads // shares * pieces, (share + 1) * heads // shares * pieces):
        head = group * heads + turn // pieces
        p = turn % pieces * P + tl.arange(0, P)
        chunk = b, index, head
        here = load_as_is(own, (b, index * T + row, head, p[None, :]))
        there = load_as_is(other, (b, index * T + column, head, p[:, None]))
        if OF_B:
            dt = factor(factors, chunk, DT, row)
            weights = decay_between(a, factors, chunk, column, row) * dt
            reach = factor(factors, chunk, LEAVING, row) * dt
        else:
            weights = decay_between(a, factors, chunk, row, column) * factor(factors, chunk, DT, column)
            reach = factor(factors, chunk, ENTERING, row)
        square += dot(a, here, there) * weights
        gradient = dot(a, here * reach, load_as_is(states, chunk + (n, p[:, None])), gradient)
    gradient = dot(a, square, load_as_is(partner, (b, index * T + row, group, n)), gradient)
    store(out, (b, index * T + row, share, group, n), gradient)
