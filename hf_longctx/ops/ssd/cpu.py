"""SSD on a CPU: small matrix products that stay in the cache. Threads share the heads.

For one head and chunk, with X = dt·x, G = C Bᵀ and the entering state H, which is (N, P) here:

    Y  = (G ∘ decay) X + entering ∘ (C H) + D x
    H' = entering[-1] H + Bᵀ (leaving ∘ X)

`decay[t, s]` is what is left of token s at token t, `entering[t]` of H at token t, and `leaving[s]` of token s at the
chunk's end. Each is zero across a boundary. Matrices are padded with zeros to the sizes that `matmul` takes.
"""

import numpy as np
from torch import Tensor

from hf_longctx.ops.cpu.arrays import Array, Arrays, absent, array, empty, like, spans, tensor
from hf_longctx.ops.cpu.chunks import read_chunk, scale_rows
from hf_longctx.ops.cpu.launch import Kernel, threads_for
from hf_longctx.ops.cpu.maths import LOG2E, add_to, exp2, helper, scratch
from hf_longctx.ops.cpu.matrices import matmul, transpose
from hf_longctx.ops.cpu.simd import LANES, at_most, item, load, prefetch, store, total, vector
from hf_longctx.ops.kernel_op import Gradients, Outputs
from hf_longctx.ops.ssd.reference import SSDArgs

Q = 64  # tokens in a chunk
_LOG, _ENTERING, _LEAVING, _DT = range(4)  # rows of a chunk's factors; the first is the cumulative log₂ decay


def forward(args: SSDArgs) -> Outputs:
    a, workers, ranges = _prepare(args)
    y, state = empty(a.x.shape), _padded(args.state, a)
    _forward(workers, a, ranges, y, absent(5), state)
    return tensor(y, args.x.dtype), _unpadded(state, a)


def backward(args: SSDArgs, d_y: Tensor, d_state: Tensor) -> Gradients:
    a, workers, ranges = _prepare(args)
    (batch, length, heads, _), (groups, size) = a.x.shape, a.B.shape[2:]
    adjoint = _padded(d_state, a)
    states = empty((batch, -(-length // Q), *adjoint.shape[1:]))  # recomputed: they are twice the size of x
    _forward(workers, a, ranges, absent(4), states, _padded(args.state, a))
    d_x, d_dt = empty(a.x.shape), empty(a.dt.shape)
    per_step, per_head = empty((2, batch, len(ranges), length, size)), np.zeros((2, batch, heads), np.float32)
    _backward(workers, a, ranges, array(d_y), states, (d_x, d_dt, per_step, per_head), adjoint)
    d_B, d_C = (part.unflatten(1, (groups, -1)).sum(2).transpose(1, 2) for part in tensor(per_step))
    d_A, d_D = (part.sum(0) for part in tensor(per_head))
    return {
        "x": tensor(d_x),
        "dt": tensor(d_dt),
        "A": d_A,
        "B": d_B,
        "C": d_C,
        "D": d_D,
        "state": _unpadded(adjoint, a),
    }


def _prepare(a: SSDArgs) -> tuple[Arrays, int, Array]:
    arrays: list[object] = [*map(array, a[:6]), None, array(a.starts, 2, bool)]
    workers = threads_for(a.x.numel() * a.B.shape[3])
    return like(a, *arrays), workers, spans(a.x.shape[2], a.B.shape[2], len(a.x), workers, 1)


def _padded(state: Tensor | None, a: Arrays) -> Array:
    (batch, _, heads, width), size = a.x.shape, a.B.shape[3]
    padded = empty((batch, heads, size + -size % 4, width + -width % (2 * LANES)))
    padded[:] = 0
    if state is not None:
        padded[:, :, :size, :width] = array(state).swapaxes(2, 3)
    return padded


def _unpadded(state: Array, a: Arrays) -> Tensor:
    return tensor(state[:, :, : a.B.shape[3], : a.x.shape[3]].swapaxes(2, 3).copy())


@helper
def _reach(starts: Array, b: int, begin: int, mask: Array) -> int:
    """mask[t, s] ← 1 if token t sees token s. Returns how many tokens still see the entering state."""
    first, open_tokens = 0, Q
    mask[:] = 0
    for t in range(Q):
        if begin + t < starts.shape[1] and starts[b, begin + t]:
            first, open_tokens = t, min(open_tokens, t)
        mask[t, first : t + 1] = 1
    return open_tokens


@helper
def _factors(dt: Array, rate: float, mask: Array, open_tokens: int, out: Array) -> None:
    log = 0.0
    for t in range(Q):
        out[_DT, t] = dt[t] if t < len(dt) else 0
        log += out[_DT, t] * rate * LOG2E
        out[_LOG, t] = log
    for t in range(0, Q, LANES):
        logs = load(out, (_LOG, t), LANES)
        store(out, (_ENTERING, t), LANES, exp2(logs))
        store(out, (_LEAVING, t), LANES, exp2(item(out, (_LOG, Q - 1)) - logs) * load(mask, (Q - 1, t), LANES))
    out[_ENTERING, open_tokens:] = 0


@helper
def _decay(factors: Array, mask: Array, G: Array, decay: Array, weights: Array) -> None:
    """Fill in the decay between each two tokens, and weights ← G ∘ decay. Both stay zero above the diagonal."""
    for t in range(Q):
        for s in range(0, t + 1, LANES):
            exponent = at_most(item(factors, (_LOG, t)) - load(factors, (_LOG, s), LANES), 0.0)
            left = exp2(exponent) * load(mask, (t, s), LANES)
            store(decay, (t, s), LANES, left)
            store(weights, (t, s), LANES, left * load(G, (t, s), LANES))


@Kernel
def _forward(worker: int, workers: int, a: Arrays, ranges: Array, y: Array, states: Array, state: Array) -> None:
    """Fills `y`, or else `states` with the state that enters each chunk."""
    x, dt, A, B_rows, C_rows, D, _, starts = a
    (batch, length, heads, width), (N, P) = x.shape, state.shape[2:]
    B, C, B_T, factors = scratch(Q, N, x), scratch(Q, N, x), scratch(N, Q, x), scratch(4, Q, x)
    G, mask, decay, weights = scratch(Q, Q, x), scratch(Q, Q, x), scratch(Q, Q, x), scratch(Q, Q, x)
    inputs, X, Y = scratch(Q, P, x), scratch(Q, P, x), scratch(Q, P, x)
    for task in range(worker, batch * len(ranges), workers):
        b, span = divmod(task, len(ranges))
        group = ranges[span, 0] * B_rows.shape[2] // heads
        for begin in range(0, length, Q):
            open_tokens = _reach(starts, b, begin, mask)
            read_chunk(B_rows, b, begin, group, B)
            transpose(B, B_T)
            if y.size:
                read_chunk(C_rows, b, begin, group, C)
                matmul(G, 0.0, C, B_T)
            for head in range(ranges[span, 0], ranges[span, 1]):
                H = state[b, head]
                _factors(dt[b, begin : begin + Q, head], A[head], mask, open_tokens, factors)
                read_chunk(x, b, begin, head, inputs)
                scale_rows(inputs, factors, _DT, X)
                if y.size:
                    _decay(factors, mask, G, decay, weights)
                    matmul(Y, 0.0, C, H)
                    scale_rows(Y, factors, _ENTERING, Y)
                    matmul(Y, 1.0, weights, X)
                    for t in range(min(Q, length - begin)):
                        for p in range(0, width, LANES):
                            out = load(Y, (t, p), LANES) + item(D, (head,)) * load(inputs, (t, p), LANES)
                            prefetch(y, (b, begin + t, head + 1, p))
                            store(y, (b, begin + t, head, p), min(LANES, width - p), out)
                else:
                    for n in range(N):
                        for p in range(0, P, LANES):
                            store(states, (b, begin // Q, head, n, p), LANES, load(H, (n, p), LANES))
                scale_rows(X, factors, _LEAVING, X)
                matmul(H, np.float64(factors[_ENTERING, Q - 1]), B_T, X)


@helper
def _through_state(product: Array, factors: Array, row: int, partner: Array, grad: Array, dots: Array) -> None:
    """With each column of the (N, Q) product scaled by its factor: add it to `grad`, and put its dot product with
    `partner`'s column in `dots[row]`."""
    for t in range(0, Q, LANES):
        factor, dot = load(factors, (row, t), LANES), vector(0.0)
        for n in range(len(product)):
            part = load(product, (n, t), LANES) * factor
            add_to(grad, (n, t), LANES, part)
            dot += part * load(partner, (n, t), LANES)
        store(dots, (row, t), LANES, dot)


@Kernel
def _backward(
    worker: int,
    workers: int,
    a: Arrays,
    ranges: Array,
    d_y: Array,
    states: Array,
    grads: tuple[Array, ...],
    adjoint: Array,
) -> None:
    x, dt, A, B_rows, C_rows, D, _, starts = a
    d_x, d_dt, per_step, per_head = grads
    (batch, length, heads, width), (N, P) = x.shape, adjoint.shape[2:]
    B, C, factors, dots = scratch(Q, N, x), scratch(Q, N, x), scratch(4, Q, x), scratch(4, Q, x)
    B_T, C_T, d_B_T, d_C_T = scratch(N, Q, x), scratch(N, Q, x), scratch(N, Q, x), scratch(N, Q, x)
    G, mask, decay, weights = scratch(Q, Q, x), scratch(Q, Q, x), scratch(Q, Q, x), scratch(Q, Q, x)
    d_G, square, product = scratch(Q, Q, x), scratch(Q, Q, x), scratch(N, Q, x)
    inputs, d_X, d_Y = scratch(Q, P, x), scratch(Q, P, x), scratch(Q, P, x)
    X_T, d_Y_T = scratch(P, Q, x), scratch(P, Q, x)
    for task in range(worker, batch * len(ranges), workers):
        b, span = divmod(task, len(ranges))
        group = ranges[span, 0] * B_rows.shape[2] // heads
        for begin in range((length - 1) // Q * Q, -1, -Q):
            steps, open_tokens = min(Q, length - begin), _reach(starts, b, begin, mask)
            read_chunk(B_rows, b, begin, group, B)
            read_chunk(C_rows, b, begin, group, C)
            transpose(B, B_T)
            transpose(C, C_T)
            matmul(G, 0.0, C, B_T)
            d_G[:], d_B_T[:], d_C_T[:] = 0, 0, 0
            for head in range(ranges[span, 0], ranges[span, 1]):
                H, d_H = states[b, begin // Q, head], adjoint[b, head]
                _factors(dt[b, begin : begin + Q, head], A[head], mask, open_tokens, factors)
                _decay(factors, mask, G, decay, weights)
                read_chunk(x, b, begin, head, inputs)
                read_chunk(d_y, b, begin, head, d_Y)
                scale_rows(inputs, factors, _DT, d_X)  # X, for now
                transpose(d_X, X_T)
                transpose(d_Y, d_Y_T)
                through = vector(0.0)  # ⟨H, dH'⟩
                for n in range(N):
                    for p in range(0, P, LANES):
                        through += load(H, (n, p), LANES) * load(d_H, (n, p), LANES)

                # Each path from token s to token t adds to the gradient of log[t], and takes from that of log[s].
                matmul(square, 0.0, d_Y, X_T)
                dots[_LOG] = 0
                for t in range(Q):
                    arriving = vector(0.0)
                    for s in range(0, t + 1, LANES):
                        add_to(d_G, (t, s), LANES, load(square, (t, s), LANES) * load(decay, (t, s), LANES))
                        paths = load(square, (t, s), LANES) * load(weights, (t, s), LANES)
                        add_to(dots, (_LOG, s), LANES, 0.0 - paths)
                        arriving += paths
                    dots[_DT, t] = total(arriving)
                matmul(product, 0.0, H, d_Y_T)
                _through_state(product, factors, _ENTERING, C_T, d_C_T, dots)
                matmul(product, 0.0, d_H, X_T)
                _through_state(product, factors, _LEAVING, B_T, d_B_T, dots)

                matmul(d_X, 0.0, B, d_H)
                scale_rows(d_X, factors, _LEAVING, d_X)
                matmul(d_X, 1.0, weights.T, d_Y)
                d_log = np.float64(total(through) * factors[_ENTERING, Q - 1])
                for t in range(steps):
                    d_log += dots[_LEAVING, t]
                d_rate, d_skip = 0.0, vector(0.0)
                for t in range(steps - 1, -1, -1):
                    d_log += np.float64(dots[_LOG, t]) + dots[_DT, t] + dots[_ENTERING, t] - dots[_LEAVING, t]
                    d_step = vector(0.0)
                    for p in range(0, width, LANES):
                        x_t, d_X_t, d_Y_t = (
                            load(inputs, (t, p), LANES),
                            load(d_X, (t, p), LANES),
                            load(d_Y, (t, p), LANES),
                        )
                        d_step, d_skip = d_step + d_X_t * x_t, d_skip + d_Y_t * x_t
                        out = d_X_t * item(factors, (_DT, t)) + d_Y_t * item(D, (head,))
                        prefetch(d_x, (b, begin + t, head + 1, p))
                        store(d_x, (b, begin + t, head, p), min(LANES, width - p), out)
                    d_dt[b, begin + t, head] = total(d_step) + d_log * A[head]
                    d_rate += d_log * factors[_DT, t]
                per_head[0, b, head] += d_rate
                per_head[1, b, head] += total(d_skip)

                scale_rows(d_Y, factors, _ENTERING, d_Y)
                matmul(d_H, np.float64(factors[_ENTERING, Q - 1]), C_T, d_Y)

            matmul(d_B_T, 1.0, C_T, d_G)
            transpose(d_G, square)
            matmul(d_C_T, 1.0, B_T, square)
            for t in range(steps):
                for n in range(per_step.shape[4]):
                    per_step[0, b, span, begin + t, n], per_step[1, b, span, begin + t, n] = d_B_T[n, t], d_C_T[n, t]
