"""Sends each kind of input to the cheapest exact way of attending. None builds a length × length mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_longctx.messages import say_once
from hf_longctx.ops.attention import flash, sdpa
from hf_longctx.ops.attention.decode import decode
from hf_longctx.ops.attention.grouped import grouped
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.attention.tiled import tiled
from hf_longctx.ops.attention.varlen import varlen as fused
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
    compiling = torch.compiler.is_compiling()
    reach = pattern.plain or pattern.window
    if reach is not None and not compiling and k.shape[2] <= reach:  # every key is scored as usual
        q, k, pattern = q[..., : v.shape[3]], k[..., : v.shape[3]], Pattern(pattern.scale)
    if pattern.neighbors:
        rows = (t.transpose(1, 2) for t in (q, k, v))
        return grouped(*rows, *_on_host(segments), pattern.scale, pattern.neighbors, pattern.plain)[0].transpose(1, 2)
    if varlen is not None and k.shape[2] == length and not pattern.sinks:
        longest = length if compiling else max(segments.sizes())  # a bound is enough
        out = varlen(_flat(q), _flat(k), _flat(v), segments.offsets(q.device), longest, pattern)
        return out.unflatten(0, (batch, length)).transpose(1, 2)
    if sdpa.has_flash(v):
        return _with_flash(q, k, v, segments, pattern)
    return _without_flash(q, k, v, segments, pattern)


def _with_flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    length, compiling = q.shape[2], torch.compiler.is_compiling()
    cached = k.shape[2] - length
    if segments.starts is None and (segments.past is None or cached == 0) and not pattern.sinks:
        if cached == 0 and pattern.window is None and q.numel() * length >= WORTH_A_PLAN:
            return sdpa.sdpa(q, k, v, pattern.scale, causal=True)
        if not compiling:
            return flash.rows(q, k, v, pattern.scale, pattern.window)
    elif length == 1 and segments.starts is None and not needs_grad((q, k, v)):
        return decode(q, k, v, segments, pattern)

    starts, past = _on_host(segments)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return fused(q, k, v, starts, past, pattern.scale, pattern.window or 0, pattern.sinks)[0].transpose(1, 2)


def _without_flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    batch, _, length, _ = q.shape
    plain, compiling = k.shape[2] == length and pattern.window is None, torch.compiler.is_compiling()
    if plain and segments.starts is None:
        return sdpa.sdpa(q, k, v, pattern.scale, causal=True)
    if length == 1 and segments.starts is None:
        return decode(q, k, v, segments, pattern)
    if q.is_cuda and not compiling:
        say_once("Attention runs a document at a time: its one-launch kernel needs bf16 or fp16, and sm_80.")
    if plain and not compiling:
        documents = zip(*(_flat(t)[None].split(segments.sizes(), 1) for t in (q, k, v)))
        out = torch.cat([_causal(pattern.scale, *document) for document in documents], 1)
        return out[0].unflatten(0, (batch, length)).transpose(1, 2)
    return tiled(q, k, v, segments.starts, segments.past, pattern.scale, pattern.window or 0, pattern.sinks)


def _on_host(segments: Segments) -> list[Tensor | None]:
    """The starts and the past. This waits for the GPU once a pass, and not once a layer."""
    both = [segments.starts, segments.past]
    if torch.compiler.is_compiling():
        return both
    return segments.once("on the host", lambda: [t if t is None else t.cpu() for t in both])


def _flat(x: Tensor) -> Tensor:
    """(batch, heads, length, d) → (tokens, heads, d)."""
    return x.transpose(1, 2).flatten(0, 1)


def _causal(scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One document, as (1, length, heads, d)."""
    return sdpa.sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, causal=True).transpose(1, 2)
