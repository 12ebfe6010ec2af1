"""The loss's two passes over a chunk of logits. Each reads them once, and neither makes a float32 copy.

Row i of the chunk belongs to token `index[i]`. A program takes one row, so the kernels know no count of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hf_longctx.ops.gpu.launch import block
from hf_longctx.ops.gpu.memory import Value, program

_WIDEST_TILE, _WARPS = 4096, 4


def read_logits(logits: Tensor, index: Tensor, targets: Tensor, logprobs: Tensor, normalisers: Tensor) -> None:
    """Write each token's log-sum-exp into `normalisers`, and its target's log-probability into `logprobs`."""
    _launch(_read_logits, logits, index, targets.contiguous(), logprobs, normalisers)


def into_gradient(logits: Tensor, index: Tensor, targets: Tensor, grad: Tensor, normalisers: Tensor) -> Tensor:
    """Overwrite the logits with their gradient: the one-hot less the probabilities, times the token's `grad`."""
    _launch(_into_gradient, logits, index, targets.contiguous(), grad.contiguous(), normalisers)
    return logits


def _launch(kernel: triton.JITFunction, logits: Tensor, *per_token: Tensor) -> None:
    rows, vocabulary = logits.shape
    if rows:
        tile = block(vocabulary, _WIDEST_TILE)
        with torch.cuda.device_of(logits):
            kernel[(rows,)](logits, *per_token, vocabulary, tile, num_warps=_WARPS, enable_fp_fusion=True)


# These arguments may be slices that begin anywhere, and each alignment would be compiled apart.
@triton.jit(do_not_specialize_on_alignment=["index", "targets"])
def _read_logits(
    logits: Value,
    index: Value,
    targets: Value,
    logprobs: Value,
    normalisers: Value,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, token = logits + program(0) * VOCABULARY, tl.load(index + program(0))
    top, total = tl.full((), float("-inf"), tl.float32), tl.zeros((TILE,), tl.float32)  # total is of exp(x - top)
    for first in range(0, VOCABULARY, TILE):
        columns = first + tl.arange(0, TILE)
        x = tl.load(row + columns, columns < VOCABULARY, other=float("-inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - new_top) + tl.exp(x - new_top)
        top = new_top
    normaliser = tl.log(tl.sum(total, 0)) + top
    tl.store(normalisers + token, normaliser)
    tl.store(logprobs + token, tl.load(row + tl.load(targets + token)).to(tl.float32) - normaliser)


@triton.jit(do_not_specialize_on_alignment=["index", "targets", "grad"])
def _into_gradient(
    logits: Value,
    index: Value,
    targets: Value,
    grad: Value,
    normalisers: Value,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, token = logits + program(0) * VOCABULARY, tl.load(index + program(0))
    target, scale, normaliser = (
        tl.load(targets + token).to(tl.int32),
        tl.load(grad + token),
        tl.load(normalisers + token),
    )
    for first in range(0, VOCABULARY, TILE):
        columns = first + tl.arange(0, TILE)
        x = tl.load(row + columns, columns < VOCABULARY, other=float("-inf")).to(tl.float32)
        gradient = (tl.where(columns == target, 1.0, 0.0) - tl.exp(x - normaliser)) * scale
        tl.store(row + columns, gradient.to(logits.dtype.element_ty), columns < VOCABULARY)
