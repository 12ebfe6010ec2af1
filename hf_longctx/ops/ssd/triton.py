"""SSD on CUDA, on tensor cores. `cpu.py` gives the formulas and the names of the factors.

A program sweeps over a *span* of chunks with the state in its registers, so the forward pass writes no state per chunk.
A row is cut into as many spans as fill the GPU: they are summarised, the states are passed along, and they are swept
again. Backward sweeps once in each direction to record the state and its gradient at every chunk; the chunks are then
independent.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.gpu.memory import Value, block, launch, load, program, starts_at, store
from hf_longctx.ops.gpu.states import empty_summaries, pass_states
from hf_longctx.ops.kernel_op import Gradients, Outputs
from hf_longctx.ops.ssd.reference import SSDArgs

# Tiles are the largest that half precision holds in an H100's registers.
_CHUNK = {2: 64, 4: 32}  # tokens, by the bytes of an element
_PROGRAMS = 512  # about four for each multiprocessor of an H100


def forward(a: SSDArgs) -> Outputs:
    batch, length, heads, width = a.x.shape
    y = a.x.new_empty(a.x.shape)
    if length > 1:
        return y, _run_sweep(a, a.state, y=y)
    size = triton.next_power_of_2(a.B.shape[3])
    last, side = a.x.new_empty((batch, heads, width, a.B.shape[3]), dtype=torch.float32), block(2048 // size, 64, 1)
    launch(_step, (triton.cdiv(width, side), heads, batch), a, y, last, P=side, N=size)
    return y, last


def backward(a: SSDArgs, d_y: Tensor, d_state: Tensor) -> Gradients:
    (batch, length, heads, width), (groups, size) = a.x.shape, a.B.shape[2:]
    tile = {"T": _CHUNK[a.x.itemsize], "P": block(width, 64 // a.x.itemsize), "N": block(size, 32), "num_warps": 8}
    chunks = triton.cdiv(length, tile["T"])
    states, adjoints = (a.x.new_empty(batch, chunks, heads, width, size) for _ in range(2))
    _run_sweep(a, a.state, record=states)
    d_first = _run_sweep(a._replace(x=d_y, B=a.C), d_state, record=adjoints, reverse=True)

    d_x, d_dt = a.x.new_empty(a.x.shape), a.dt.new_empty(a.dt.shape)
    per_head = d_state.new_empty(2, batch, chunks, heads)
    launch(_input_gradients, (chunks, heads, batch), a, d_y, states, adjoints, d_x, d_dt, per_head, **tile)

    tile["N"] = block(size, tile["T"])
    columns = groups * triton.cdiv(size, tile["N"])
    shares = min(heads // groups, triton.cdiv(_PROGRAMS, batch * chunks * columns))  # of a group's heads
    per_step = d_state.new_empty(2, shares, *a.B.shape)
    launch(_B_and_C_gradients, (chunks, columns * shares, batch), a, d_y, states, adjoints, per_step, **tile)
    d_B, d_C = (part.sum(0) for part in per_step)
    d_A, d_D = (part.sum((0, 1)) for part in per_head)
    return {"x": d_x, "dt": d_dt, "A": d_A, "B": d_B, "C": d_C, "D": d_D, "state": d_first}


def _run_sweep(a: SSDArgs, first: Any, y: Any = None, record: Any = None, reverse: bool = False) -> Tensor:
    """Fills `y`, or `record` with the state at each chunk. Returns the state at the far end."""
    (batch, length, heads, width), size = a.x.shape, block(a.B.shape[3], 1 << 20)
    tokens = _CHUNK[a.x.itemsize] // (1 if y is None else 2)  # the output needs more registers
    tile = {"T": tokens, "P": block(width, min(64, 16384 // a.x.itemsize // size)), "N": size}
    tile |= {"REVERSE": reverse, "num_warps": 8, "num_stages": 1 if size > 128 else 2}
    chunks, columns = triton.cdiv(length, tile["T"]), heads * triton.cdiv(width, tile["P"])
    span = triton.cdiv(chunks, triton.cdiv(_PROGRAMS, batch * columns))
    spans = triton.cdiv(chunks, span)

    first = a.x.new_zeros(batch, heads, width, a.B.shape[3]) if first is None else first
    states, steps, cuts = empty_summaries(first.float(), spans, (heads,))
    ends = states[:, 1:], steps[:, 1:], cuts[:, 1:]
    launch(_sweep, (spans - 1, columns, batch), a, span, None, None, None, *ends, **tile)
    pass_states(states.flatten(3), steps[..., None], cuts, a.A[:, None])
    last = torch.empty_like(states)
    launch(_sweep, (spans, columns, batch), a, span, states, y, record, last, None, None, **tile)
    return last[:, -1].clone()


@triton.jit
def _dot(a: Value, left: Value, right: Value) -> Value:
    """In the type of x, summed in float32. Three TF32 products are as exact as one in float32."""
    kind = a.x.pointer.dtype.element_ty
    return tl.dot(left.to(kind), right.to(kind), input_precision="tf32x3")


@triton.jit
def _factors(a: Value, b: Value, t: Value, head: Value) -> Value:
    """For a chunk's tokens: dt, decay, entering, leaving, and what is left of the entering state at the end."""
    dt, rate, starts = load(a.dt, (b, t, head)), load(a.A, (head,)), starts_at(a.starts, b, t)
    log, document = tl.cumsum(dt * rate, 0), tl.cumsum(starts, 0)
    last_log, last_document = tl.min(log), tl.max(document)
    sees = (t[:, None] >= t[None, :]) & (document[:, None] == document[None, :])
    decay = tl.where(sees, tl.exp(tl.minimum(log[:, None] - log[None, :], 0.0)), 0.0)
    entering = tl.where(document == 0, tl.exp(log), 0.0)
    leaving = tl.where(document == last_document, tl.exp(last_log - log), 0.0)
    return dt, decay, entering, leaving, tl.where(last_document == 0, tl.exp(last_log), 0.0)


@triton.jit
def _group(a: Value, head: Value) -> Value:
    return head * a.B.shape[2] // a.x.shape[2]


@triton.jit
def _sweep(
    a: Value,
    span: Value,
    first: Value,
    y: Value,
    record: Value,
    last: Value,
    steps: Value,
    cuts: Value,
    T: tl.constexpr,
    P: tl.constexpr,
    N: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """H is (N, P). In reverse it is the state's gradient, and x and B stand for the output's gradient and C."""
    slot, b, head = program(0), program(2), program(1) % a.x.shape[2]
    p, n, group = program(1) // a.x.shape[2] * P + tl.arange(0, P), tl.arange(0, N), _group(a, head)
    chunks = (a.x.shape[1] + T - 1) // T
    H = tl.zeros((N, P), tl.float32) if first is None else load(first, (b, slot, head, p[None, :], n[:, None]))
    step_sums, start_counts = tl.zeros((T,), tl.float32), tl.zeros((T,), tl.int32)
    for turn in range(slot * span, tl.minimum((slot + 1) * span, chunks)):
        chunk = chunks - 1 - turn if REVERSE else turn
        t = tl.cast(chunk, tl.int64) * T + tl.arange(0, T)
        dt, decay, entering, leaving, through = _factors(a, b, t, head)
        x, B_T = load(a.x, (b, t[:, None], head, p[None, :])), load(a.B, (b, t[None, :], group, n[:, None]))
        if record is not None:
            store(record, (b, chunk, head, p[None, :], n[:, None]), H)
        if y is not None:
            C = load(a.C, (b, t[:, None], group, n[None, :]))
            out = _dot(a, _dot(a, C, B_T) * decay * dt[None, :], x) + entering[:, None] * _dot(a, C, H)
            store(y, (b, t[:, None], head, p[None, :]), out + load(a.D, (head,)) * x)
        H = through * H + _dot(a, B_T, x * (entering if REVERSE else leaving * dt)[:, None])
        step_sums, start_counts = step_sums + dt, start_counts + starts_at(a.starts, b, t)
    store(last, (b, slot, head, p[None, :], n[:, None]), H)
    if steps is not None:
        store(steps, (b, slot, head), tl.sum(step_sums), program(1) == head)
        store(cuts, (b, slot), tl.max(start_counts), program(1) == 0)


@triton.jit
def _step(a: Value, y: Value, last: Value, P: tl.constexpr, N: tl.constexpr) -> None:
    """One token, in one launch."""
    p, n, head, b = program(0) * P + tl.arange(0, P)[:, None], tl.arange(0, N)[None, :], program(1), program(2)
    x, dt, group = load(a.x, (b, 0, head, p)), load(a.dt, (b, 0, head)), _group(a, head)
    H = dt * x * load(a.B, (b, 0, group, n))
    if a.state is not None:
        H += tl.exp(dt * load(a.A, (head,))) * load(a.state, (b, head, p, n), starts_at(a.starts, b, b * 0) == 0)
    store(last, (b, head, p, n), H)
    store(y, (b, 0, head, p), tl.sum(H * load(a.C, (b, 0, group, n)), 1, keep_dims=True) + load(a.D, (head,)) * x)


@triton.jit
def _input_gradients(
    a: Value,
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
    """Of x, dt, A and D, for one chunk of one head."""
    chunk, head, b = program(0), program(1), program(2)
    t, group = chunk * T + tl.arange(0, T), _group(a, head)
    dt, decay, entering, leaving, through = _factors(a, b, t, head)
    G, square = tl.zeros((T, T), tl.float32), tl.zeros((T, T), tl.float32)
    for low in range(0, a.B.shape[3], N):
        n = low + tl.arange(0, N)
        G += _dot(a, load(a.C, (b, t[:, None], group, n[None, :])), load(a.B, (b, t[None, :], group, n[:, None])))
    weights = G * decay

    d_step, d_skip = tl.zeros((T,), tl.float32), tl.zeros((T,), tl.float32)
    from_state, to_state, overlap = tl.zeros((T,), tl.float32), tl.zeros((T,), tl.float32), tl.zeros((P,), tl.float32)
    for first in range(0, a.x.shape[3], P):
        p = first + tl.arange(0, P)[None, :]
        read, written = tl.zeros((T, P), tl.float32), tl.zeros((T, P), tl.float32)  # C H and B dH
        for low in range(0, a.B.shape[3], N):
            n = low + tl.arange(0, N)
            H, d_H = load(states, (b, chunk, head, p, n[:, None])), load(adjoints, (b, chunk, head, p, n[:, None]))
            read += _dot(a, load(a.C, (b, t[:, None], group, n[None, :])), H)
            written += _dot(a, load(a.B, (b, t[:, None], group, n[None, :])), d_H)
            overlap += tl.sum(H * d_H, 0)
        x, d_Y = load(a.x, (b, t[:, None], head, p)), load(d_y, (b, t[:, None], head, p))
        d_X = leaving[:, None] * written + _dot(a, tl.trans(weights), d_Y)
        store(d_x, (b, t[:, None], head, p), d_X * dt[:, None] + d_Y * load(a.D, (head,)))
        square += _dot(a, d_Y, tl.trans(x))
        d_step, d_skip = d_step + tl.sum(d_X * x, 1), d_skip + tl.sum(d_Y * x, 1)
        from_state, to_state = from_state + tl.sum(d_Y * read, 1), to_state + tl.sum(x * written, 1)

    # A token's log-decay acts on each path that crosses it: those that end at it or later, less those that begin so.
    paths, later = square * weights * dt[None, :], t[:, None] >= t[None, :]
    ending = tl.sum(paths, 1) - tl.sum(paths, 0) + from_state * entering
    d_log = tl.sum(tl.where(later, ending[:, None], (to_state * leaving * dt)[:, None]), 0) + through * tl.sum(overlap)
    store(d_dt, (b, t, head), d_step + d_log * load(a.A, (head,)))
    store(per_head, (0, b, chunk, head), tl.sum(d_log * dt))
    store(per_head, (1, b, chunk, head), tl.sum(d_skip))


@triton.jit
def _B_and_C_gradients(
    a: Value, d_y: Value, states: Value, adjoints: Value, out: Value, T: tl.constexpr, P: tl.constexpr, N: tl.constexpr
) -> None:
    """For one chunk, summed over a share of a group's heads."""
    chunk, b, groups, shares = program(0), program(2), a.B.shape[2], out.shape[1]
    group, share, heads = program(1) % groups, program(1) // groups % shares, a.x.shape[2] // groups
    t, n = chunk * T + tl.arange(0, T), program(1) // groups // shares * N + tl.arange(0, N)[None, :]
    d_G, d_B, d_C = tl.zeros((T, T), tl.float32), tl.zeros((T, N), tl.float32), tl.zeros((T, N), tl.float32)
    for head in range(group * heads + share, (group + 1) * heads, shares):
        dt, decay, entering, leaving, _ = _factors(a, b, t, head)
        for first in range(0, a.x.shape[3], P):
            p = first + tl.arange(0, P)
            x, d_Y = load(a.x, (b, t[:, None], head, p[None, :])), load(d_y, (b, t[:, None], head, p[None, :]))
            d_G += _dot(a, d_Y, tl.trans(x)) * decay * dt[None, :]
            d_B += _dot(a, x * (leaving * dt)[:, None], load(adjoints, (b, chunk, head, p[:, None], n)))
            d_C += _dot(a, d_Y * entering[:, None], load(states, (b, chunk, head, p[:, None], n)))
    here = b, t[:, None], group, n
    store(out, (0, share) + here, d_B + _dot(a, tl.trans(d_G), load(a.C, here)))
    store(out, (1, share) + here, d_C + _dot(a, d_G, load(a.B, here)))
