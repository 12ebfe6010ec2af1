"""The gated delta rule on a CPU: small matrix products that stay in the cache. Threads share the heads.

For one head and chunk, with normalised queries Q and keys K, and the entering state S:

    E  = V − entering ∘ (K S) − (K Kᵀ ∘ decay) U,  over earlier tokens only
    U  = β ∘ E
    Y  = entering ∘ (Q S) + (Q Kᵀ ∘ decay) U
    S' = entering[-1] S + Kᵀ (decay[-1] ∘ U)

`decay[t, s]` is what is left of token s at token t, and `entering[t]` of S. Each is zero across a boundary. The first
two lines are a triangular system, solved a token at a time. Q and K enter most products alike, so X holds one above
the other. Matrices are padded with zeros to the sizes that `matmul` takes.
"""

from typing import NamedTuple

import numpy as np
from numba import njit
from torch import Tensor

from hf_longctx.ops.cpu.arrays import Array, Arrays, array, empty, like, tensor
from hf_longctx.ops.cpu.chunks import read_chunk, scale_rows
from hf_longctx.ops.cpu.launch import Kernel, threads_for
from hf_longctx.ops.cpu.maths import add_to, helper, scratch
from hf_longctx.ops.cpu.matrices import matmul, transpose
from hf_longctx.ops.cpu.simd import LANES, item, load, store, total, vector
from hf_longctx.ops.delta_rule.reference import EPS, DeltaArgs
from hf_longctx.ops.kernel_op import Gradients, Outputs

T = 32  # tokens in a chunk
_ENTERING, _BETA, _SCALE = range(3)  # rows of a chunk's factors. The scale is what normalised each row of X.


class Chunk(NamedTuple):
    """A thread's scratch space. Where there are 2T rows, the first T are the queries' and the others the keys'."""

    X: Array  # (2T, K)
    K_T: Array  # (K, T)
    factors: Array  # (3, 2T)
    decay: Array  # (2T, T); in the keys' half, the diagonal is zero too
    scores: Array  # (2T, T): X Kᵀ ∘ decay
    U: Array  # (T, V)
    Y: Array  # (T, V)


def forward(args: DeltaArgs) -> Outputs:
    a, workers = _prepare(args)
    y = empty(a.v.shape)
    if y.shape[1] == 1 and args.state is not None:
        new = empty(args.state.shape)
        _step(workers, a, y, array(args.state), new)
        return tensor(y, args.v.dtype), tensor(new)
    state = _padded(args.state, a)
    _forward(workers, a, y, state)
    return tensor(y, args.v.dtype), _unpadded(state, a)


def backward(args: DeltaArgs, d_y: Tensor, d_state: Tensor) -> Gradients:
    a, workers = _prepare(args)
    (batch, length, heads, _), (groups, size) = a.v.shape, a.q.shape[2:]
    adjoint, chunks = _padded(d_state, a), -(-length // T)
    # Each thread recomputes the states and the errors E of the head that it is at.
    history = empty((workers, chunks, *adjoint.shape[2:])), empty((workers, chunks, T, adjoint.shape[3]))
    d_q, d_k = (empty((batch, length, heads, size)) for _ in range(2))
    d_v, d_g, d_beta = empty(a.v.shape), empty(a.g.shape), empty(a.g.shape)
    _backward(workers, a, array(d_y), history, (d_v, d_q, d_k, d_g, d_beta), _padded(args.state, a), adjoint)
    grads = {"v": tensor(d_v), "g": tensor(d_g), "beta": tensor(d_beta), "state": _unpadded(adjoint, a)}
    for name, per_head in (("q", tensor(d_q)), ("k", tensor(d_k))):
        grads[name] = per_head if groups == heads else per_head.unflatten(2, (groups, -1)).sum(3)
    return grads


def _prepare(a: DeltaArgs) -> tuple[Arrays, int]:
    arrays: list[object] = [*map(array, a[:5]), None, array(a.starts, 2, bool)]
    return like(a, *arrays), min(threads_for(a.v.numel() * a.q.shape[3]), len(a.v) * a.v.shape[2])


def _padded(state: Tensor | None, a: Arrays) -> Array:
    (batch, _, heads, width), size = a.v.shape, a.q.shape[3]
    padded = empty((batch, heads, size + -size % (2 * LANES), width + -width % (2 * LANES)))
    padded[:] = 0
    if state is not None:
        padded[:, :, :size, :width] = array(state)
    return padded


def _unpadded(state: Array, a: Arrays) -> Tensor:
    return tensor(state[:, :, : a.q.shape[3], : a.v.shape[3]].copy())


@njit(no_cfunc_wrapper=True)
def _new_chunk(K: int, V: int, x: Array) -> Chunk:
    decay, scores, U, Y = scratch(2 * T, T, x), scratch(2 * T, T, x), scratch(T, V, x), scratch(T, V, x)
    return Chunk(scratch(2 * T, K, x), scratch(K, T, x), scratch(3, 2 * T, x), decay, scores, U, Y)


@helper
def _dot(x: Array, y: Array) -> float:
    sums = vector(0.0)
    for p in range(0, len(x), LANES):
        count = min(LANES, len(x) - p)
        sums += load(x, (p,), count) * load(y, (p,), count)
    return total(sums)


@helper
def _multiply(x: Array, factors: Array) -> None:
    for t in range(len(x)):
        for s in range(0, T, LANES):
            store(x, (t, s), LANES, load(x, (t, s), LANES) * load(factors, (t, s), LANES))


@helper
def _kept(a: Arrays, b: int, t: int, head: int) -> float:
    """How much of the state lasts from the token before."""
    return 0.0 if a.starts.size and a.starts[b, t] else np.exp(a.g[b, t, head])


@helper
def _read(a: Arrays, b: int, begin: int, head: int, c: Chunk, first: int) -> None:
    """Fill in all that does not depend on the state. With `first` at T in place of 0, the queries are left out."""
    group, size, entering = head * a.q.shape[2] // a.v.shape[2], a.q.shape[3], 1.0
    if first == 0:
        read_chunk(a.q, b, begin, group, c.X[:T])
    read_chunk(a.k, b, begin, group, c.X[T:])
    for r in range(first, 2 * T):
        c.factors[_SCALE, r] = 1 / np.sqrt((_dot(c.X[r], c.X[r]) + EPS) * (size if r < T else 1))
    scale_rows(c.X[first:], c.factors[:, first:], _SCALE, c.X[first:])
    for t in range(T):
        is_real = begin + t < a.v.shape[1]
        kept = _kept(a, b, begin + t, head) if is_real else 1.0
        entering *= kept
        c.factors[_ENTERING, t] = c.factors[_ENTERING, T + t] = entering
        c.factors[_BETA, t] = a.beta[b, begin + t, head] if is_real else 0
        for s in range(0, t, LANES):
            left = load(c.decay, (t - 1, s), LANES) * kept
            store(c.decay, (t, s), LANES, left)
            store(c.decay, (T + t, s), LANES, left)
        c.decay[t, t] = 1
    transpose(c.X[T:], c.K_T)
    matmul(c.scores[first:], 0.0, c.X[first:], c.K_T)
    _multiply(c.scores[first:], c.decay[first:])


@helper
def _solve(c: Chunk, S: Array, E: Array) -> None:
    """Turn the values in E into the errors, and fill in the updates U."""
    U, scores = c.U, c.scores
    matmul(U, 0.0, c.X[T:], S)
    for t in range(T):
        entering, beta = item(c.factors, (_ENTERING, t)), item(c.factors, (_BETA, t))
        for p in range(0, U.shape[1], 2 * LANES):
            left = load(E, (t, p), LANES) - entering * load(U, (t, p), LANES)
            right = load(E, (t, p + LANES), LANES) - entering * load(U, (t, p + LANES), LANES)
            for s in range(t):
                left -= item(scores, (T + t, s)) * load(U, (s, p), LANES)
                right -= item(scores, (T + t, s)) * load(U, (s, p + LANES), LANES)
            for at, error in ((p, left), (p + LANES, right)):
                store(E, (t, at), LANES, error)
                store(U, (t, at), LANES, beta * error)


@helper
def _advance(c: Chunk, S: Array) -> None:
    scale_rows(c.U, c.decay, T - 1, c.U)
    matmul(S, np.float64(c.factors[_ENTERING, T - 1]), c.K_T, c.U)


@helper
def _write(x: Array, factor: float, b: int, begin: int, head: int, rows: Array) -> None:
    for t in range(min(T, rows.shape[1] - begin)):
        for p in range(0, rows.shape[3], LANES):
            store(rows, (b, begin + t, head, p), min(LANES, rows.shape[3] - p), load(x, (t, p), LANES) * factor)


@Kernel
def _forward(worker: int, workers: int, a: Arrays, y: Array, state: Array) -> None:
    batch, heads, K, V = state.shape
    c, E = _new_chunk(K, V, y), scratch(T, V, y)
    for task in range(worker, batch * heads, workers):
        b, head = divmod(task, heads)
        S = state[b, head]
        for begin in range(0, y.shape[1], T):
            _read(a, b, begin, head, c, 0)
            read_chunk(a.v, b, begin, head, E)
            _solve(c, S, E)
            matmul(c.Y, 0.0, c.X[:T], S)
            scale_rows(c.Y, c.factors, _ENTERING, c.Y)
            matmul(c.Y, 1.0, c.scores[:T], c.U)
            _write(c.Y, 1.0, b, begin, head, y)
            _advance(c, S)


@Kernel
def _step(worker: int, workers: int, a: Arrays, y: Array, old: Array, new: Array) -> None:
    """One token, with the states as they lie."""
    batch, heads, size, width = old.shape
    for task in range(worker, batch * heads, workers):
        b, head = divmod(task, heads)
        q, k = a.q[b, 0, head * a.q.shape[2] // heads], a.k[b, 0, head * a.q.shape[2] // heads]
        q_scale, k_scale = 1 / np.sqrt((_dot(q, q) + EPS) * size), 1 / np.sqrt(_dot(k, k) + EPS)
        kept, rate = vector(_kept(a, b, 0, head)), a.beta[b, 0, head] * k_scale
        for p in range(0, width, LANES):
            count, held, out = min(LANES, width - p), vector(0.0), vector(0.0)
            for n in range(size):
                held += item(k, (n,)) * load(old, (b, head, n, p), count)
            update = (load(a.v, (b, 0, head, p), count) - held * kept * k_scale) * rate
            for n in range(size):
                value = kept * load(old, (b, head, n, p), count) + item(k, (n,)) * update
                store(new, (b, head, n, p), count, value)
                out += item(q, (n,)) * value
            store(y, (b, 0, head, p), count, out * q_scale)


@helper
def _solve_backward(c: Chunk, d_S: Array, Z: Array) -> None:
    """Z holds Y's gradient. Put the negative of V's below it, and U's in `c.Y`."""
    d_U, scores = c.Y, c.scores
    matmul(d_U, 0.0, c.X[T:], d_S)
    scale_rows(d_U, c.decay, T - 1, d_U)
    matmul(d_U, 1.0, scores[:T].T, Z[:T])
    for t in range(T - 1, -1, -1):
        for p in range(0, Z.shape[1], 2 * LANES):
            left, right = load(d_U, (t, p), LANES), load(d_U, (t, p + LANES), LANES)
            for s in range(T + t + 1, 2 * T):
                left += item(scores, (s, t)) * load(Z, (s, p), LANES)
                right += item(scores, (s, t)) * load(Z, (s, p + LANES), LANES)
            for at, grad in ((p, left), (p + LANES, right)):
                store(d_U, (t, at), LANES, grad)
                store(Z, (T + t, at), LANES, 0.0 - item(c.factors, (_BETA, t)) * grad)


@helper
def _decay_gradient(c: Chunk, d_scores: Array, d_X: Array, d_K: Array, through: float, work: Array, out: Array) -> None:
    """A token's g has the gradients of all paths that begin before it and end at it or later.

    So far, `d_X` has the paths from the entering state, and `d_K` those to the leaving one. `through` joins the two.
    """
    for s in range(T):
        work[0, s] = _dot(d_K[s], c.X[T + s])
    for t in range(T - 1, -1, -1):
        for r in (t, T + t):
            through += _dot(d_X[r], c.X[r])
            for s in range(0, t, LANES):
                add_to(work, (0, s), LANES, load(d_scores, (r, s), LANES) * load(c.scores, (r, s), LANES))
        if t < len(out):
            from_tokens = vector(0.0)
            for s in range(0, t, LANES):
                from_tokens += load(work, (0, s), min(LANES, t - s))
            out[t] = through + total(from_tokens)


@helper
def _through_norms(c: Chunk, size: int, d_X: Array) -> None:
    for r in range(2 * T):
        along = vector(_dot(d_X[r], c.X[r]) * (size if r < T else 1))
        for p in range(0, d_X.shape[1], LANES):
            across = load(d_X, (r, p), LANES) - along * load(c.X, (r, p), LANES)
            store(d_X, (r, p), LANES, across * item(c.factors, (_SCALE, r)))


@Kernel
def _backward(
    worker: int,
    workers: int,
    a: Arrays,
    d_y: Array,
    history: tuple[Array, ...],
    grads: tuple[Array, ...],
    state: Array,
    adjoint: Array,
) -> None:
    (d_v, d_q, d_k, d_g, d_beta), states, errors = grads, history[0][worker], history[1][worker]
    (batch, heads, K, V), length = state.shape, d_y.shape[1]
    c, Z, d_scores, work = _new_chunk(K, V, d_y), scratch(2 * T, V, d_y), scratch(2 * T, T, d_y), scratch(1, T, d_y)
    d_X, d_K, U_T, S_T = scratch(2 * T, K, d_y), scratch(T, K, d_y), scratch(V, T, d_y), scratch(V, K, d_y)
    for task in range(worker, batch * heads, workers):
        b, head = divmod(task, heads)
        S, d_S = state[b, head], adjoint[b, head]
        errors[:, :, d_y.shape[3] :] = 0
        for chunk in range(len(states)):
            for n in range(K):
                for p in range(0, V, LANES):
                    store(states, (chunk, n, p), LANES, load(S, (n, p), LANES))
            _read(a, b, chunk * T, head, c, T)
            read_chunk(a.v, b, chunk * T, head, errors[chunk])
            _solve(c, S, errors[chunk])
            _advance(c, S)

        for chunk in range(len(states) - 1, -1, -1):
            begin, S, E = chunk * T, states[chunk], errors[chunk]
            _read(a, b, begin, head, c, 0)
            read_chunk(d_y, b, begin, head, Z[:T])
            _solve_backward(c, d_S, Z)
            _write(Z[T:], -1.0, b, begin, head, d_v)
            for t in range(min(T, length - begin)):
                d_beta[b, begin + t, head] = _dot(c.Y[t], E[t])
            scale_rows(E, c.factors, _BETA, c.U)
            transpose(c.U, U_T)
            matmul(d_scores, 0.0, Z, U_T)

            scale_rows(Z, c.factors, _ENTERING, Z)
            transpose(S, S_T)
            matmul(d_X, 0.0, Z, S_T)
            scale_rows(c.U, c.decay, T - 1, c.U)
            transpose(d_S, S_T)
            matmul(d_K, 0.0, c.U, S_T)
            lasting, through = np.float64(c.factors[_ENTERING, T - 1]), 0.0
            for n in range(K):
                through += _dot(S[n], d_S[n])
            _decay_gradient(c, d_scores, d_X, d_K, lasting * through, work, d_g[b, begin : begin + T, head])
            matmul(d_S, lasting, c.X.T, Z)

            _multiply(d_scores, c.decay)
            matmul(d_X, 1.0, d_scores, c.X[T:])
            matmul(d_X[T:], 1.0, d_scores.T, c.X)
            for t in range(T):
                for p in range(0, K, LANES):
                    add_to(d_X, (T + t, p), LANES, load(d_K, (t, p), LANES))
            _through_norms(c, d_q.shape[3], d_X)
            _write(d_X[:T], 1.0, b, begin, head, d_q)
            _write(d_X[T:], 1.0, b, begin, head, d_k)
