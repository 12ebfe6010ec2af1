"""What SSD's Triton kernels share: the factors of each chunk, which `cpu.py` defines, and the matrix product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.gpu.launch import block, count, launch
from hf_longctx.ops.gpu.maths import LOG2E
from hf_longctx.ops.gpu.memory import Value, load, size, starts_at, store
from hf_longctx.ops.ssd.reference import SSDArgs

# The rows of a chunk's factors. LOG is the cumulative log₂ decay. A token's document has the chunk's tokens from
# BEGIN to just before END. BEGIN is -1 if the document began in an earlier chunk.
LOG, ENTERING, LEAVING, DT, BEGIN, END = map(tl.constexpr, range(6))


# A tile's sides are the most that fit in the registers. In float32 each operand takes more, and they are halved.
def chunk_size(a: SSDArgs) -> int:
    return 128 // a.x.itemsize


def features_in_a_tile(a: SSDArgs) -> int:
    return block(a.x.shape[3], 128 // a.x.itemsize)


def states_in_a_tile(a: SSDArgs) -> int:
    return block(a.B.shape[3], 256 // a.x.itemsize)


def chunk_factors(a: SSDArgs) -> Tensor:
    """Compute the decays, (batch, chunks, heads, 6, tokens), so that no kernel has a cumulative sum in its loop."""
    (batch, length, heads), tokens = a.dt.shape, chunk_size(a)
    factors = a.x.new_empty((batch, count(length, tokens), heads, 6, tokens), dtype=torch.float32)
    side = block(heads, 8, 1)
    launch(_factors, (factors.shape[1], count(heads, side), batch), a, factors, T=tokens, H=side, num_warps=2)
    return factors


@triton.jit
def _factors(a: Value, out: Value, T: tl.constexpr, H: tl.constexpr) -> None:
    chunk, head, b = tl.program_id(0), tl.program_id(1) * H + tl.arange(0, H)[:, None], tl.program_id(2)
    i = tl.arange(0, T)[None, :]
    dt = load(a.dt, (b, chunk * T + i, head))
    log = tl.cumsum(dt * (load(a.A, (head,)) * LOG2E), 1)
    # A cumulative sum of the starts would number the documents, but Triton 3.6 fails to compile it for some tiles.
    other = tl.arange(0, T)[:, None]
    is_start = starts_at(a.starts, b, chunk * T + other) != 0
    begin = tl.max(tl.where(is_start & (other <= i), other, -1), 0, keep_dims=True)
    end = tl.min(tl.where(is_start & (other > i), other, T), 0, keep_dims=True)
    leaving = tl.exp2(tl.min(log, 1, keep_dims=True) - log)
    store(out, (b, chunk, head, LOG, i), log)
    store(out, (b, chunk, head, ENTERING, i), tl.where(begin < 0, tl.exp2(log), 0.0))
    store(out, (b, chunk, head, LEAVING, i), tl.where(end == T, leaving, 0.0))
    store(out, (b, chunk, head, DT, i), dt)
    if a.starts is not None:
        store(out, (b, chunk, head, BEGIN, i), begin)
        store(out, (b, chunk, head, END, i), end)


@triton.jit
def factor(factors: Value, chunk: Value, ROW: tl.constexpr, tokens: Value) -> Value:
    """Load one of the factors. `chunk` is the index of a row, a chunk and a head."""
    return load(factors, (chunk[0], chunk[1], chunk[2], ROW, tokens))


@triton.jit
def decay_between(a: Value, factors: Value, chunk: Value, later: Value, earlier: Value) -> Value:
    """What is left of an earlier token at a later one. One index is a row and the other a column, either way round."""
    exponent = factor(factors, chunk, LOG, later) - factor(factors, chunk, LOG, earlier)
    sees = later >= earlier
    if a.starts is not None:
        # A thread holds two rows and many columns, so the bound is loaded for the row.
        if later.shape[1] == 1:
            sees &= earlier >= factor(factors, chunk, BEGIN, later).to(tl.int32)
        else:
            sees &= later < factor(factors, chunk, END, earlier).to(tl.int32)
    return tl.where(sees, tl.exp2(tl.minimum(exponent, 0.0)), 0.0)


@triton.jit
def through(factors: Value, chunk: Value) -> Value:
    """What is left of the entering state at the chunk's end."""
    return factor(factors, chunk, ENTERING, size(factors, 4) - 1)


@triton.jit
def dot(a: Value, left: Value, right: Value, plus: Value = None) -> Value:
    """Multiply in the type of x, and sum in float32. Three TF32 products are as exact as one in float32.

    Triton can compile two things wrongly for Hopper. In 3.4 to 3.7, one is an operand that is the transpose of a
    product. The other, in 3.6 to 3.9, is an operand that a loop loads and also uses outside the product: it may get a
    single buffer, which the next turn's load overwrites while the product still reads it.
    """
    kind = a.x.pointer.dtype.element_ty
    return tl.dot(left.to(kind), right.to(kind), plus, input_precision="tf32x3")


@triton.jit
def group_of(a: Value, head: Value) -> Value:
    return head // (size(a.x, 2) // size(a.B, 2))
