"""Sends each kind of input to the cheapest exact way of attending. None builds a length × length mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_longctx.messages import say_once
from hf_longctx.ops.attention import flash, sdpa, tiled
from hf_longctx.ops.attention.decode import decode
from hf_longctx.ops.attention.merged import merged
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.kernel_op import needs_grad
from hf_longctx.segments import Segments

# Takes q, k and v as (tokens, heads, d), the documents' offsets, the longest one's length and the pattern.
Varlen = Callable[[Tensor, Tensor, Tensor, Tensor, int, Pattern], Tensor]

# From this batch · heads · length² · d, plain causal rows go to the backend that torch prefers. On Hopper that is
# cuDNN, which is faster than flash but first builds a plan for each new shape.
WORTH_A_PLAN = 2**38


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern, varlen: Varlen | None = None
) -> Tensor:
    """q is (batch, heads, length, d). k and v are (batch, kv_heads, cached + length, d).

    Padding lies after a row's real tokens, so causality alone hides it. `varlen` replaces torch's kernels
    where there are neither cached keys nor sinks.
    """
    batch, _, length, _ = q.shape
    compiling, cached = torch.compiler.is_compiling(), k.shape[2] - length
    reach = pattern.plain or pattern.window
    if reach is not None and not compiling and k.shape[2] <= reach:  # every key is scored as usual
        q, k, pattern = q[..., : v.shape[3]], k[..., : v.shape[3]], Pattern(pattern.scale)
    if pattern.neighbors:
        is_step = length == 1 and segments.starts is None and not needs_grad((q, k, v))
        return (decode if is_step else _in_parts)(q, k, v, segments, pattern)
    if varlen is not None and not cached and not pattern.sinks:
        longest = length if compiling else max(segments.sizes())  # a bound is enough
        out = varlen(flash.flat(q), flash.flat(k), flash.flat(v), segments.offsets(q.device), longest, pattern)
        return out.unflatten(0, (batch, length)).transpose(1, 2)
    return (_with_flash if sdpa.has_flash(v) else _without_flash)(q, k, v, segments, pattern)


def _with_flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    length, cached = q.shape[2], k.shape[2] - q.shape[2]
    if segments.starts is None and (segments.past is None or cached == 0) and not pattern.sinks:
        if cached == 0 and pattern.window is None and q.numel() * length >= WORTH_A_PLAN:
            return sdpa.sdpa(q, k, v, pattern.scale, causal=True)
        if not torch.compiler.is_compiling():
            return flash.rows(q, k, v, pattern.scale, pattern.window)
    elif length == 1 and segments.starts is None and not needs_grad((q, k, v)):
        return decode(q, k, v, segments, pattern)
    return _in_parts(q, k, v, segments, pattern)


def _without_flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    batch, _, length, _ = q.shape
    plain, compiling = k.shape[2] == length and pattern.window is None, torch.compiler.is_compiling()
    if length > 1 and not compiling and tiled.suits_our_kernel(q, k, v, pattern.scale):
        return _in_parts(q, k, v, segments, pattern)
    if plain and segments.starts is None:
        return sdpa.sdpa(q, k, v, pattern.scale, causal=True)
    if length == 1 and segments.starts is None:
        return decode(q, k, v, segments, pattern)
    if q.is_cuda and not compiling:
        say_once("Attention runs a document at a time: its one-launch kernel needs bf16 or fp16, and sm_80.")
    if plain and not compiling:
        documents = zip(*(flash.flat(t)[None].split(segments.sizes(), 1) for t in (q, k, v)))
        out = torch.cat([_causal(pattern.scale, *document) for document in documents], 1)
        return out[0].unflatten(0, (batch, length)).transpose(1, 2)
    return _in_parts(q, k, v, segments, pattern)


def _in_parts(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    boundaries = [segments.starts, segments.past]
    if not torch.compiler.is_compiling():  # this waits for the GPU once a pass, and not once a layer
        boundaries = segments.once("on the host", lambda: [t if t is None else t.cpu() for t in boundaries])
    sizes = [pattern.window or 0, pattern.sinks, pattern.neighbors, pattern.plain]
    return merged(q, k, v, *boundaries, pattern.scale, sizes)[0].transpose(1, 2)


def _causal(scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend within one document, given as (1, length, heads, d)."""
    return sdpa.sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, causal=True).transpose(1, 2)
