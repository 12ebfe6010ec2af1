"""Sends each kind of input to the cheapest exact way of attending. None builds a length × length mask."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_longctx.messages import say_once
from hf_longctx.ops.attention import sdpa as fused
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.attention.tiled import tiled
from hf_longctx.segments import Segments

# Takes q, k and v as (tokens, heads, d), the documents' offsets, the longest one's length and the pattern.
Varlen = Callable[[Tensor, Tensor, Tensor, Tensor, int, Pattern], Tensor]


def attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern, varlen: Varlen | None = None
) -> Tensor:
    """q is (batch, heads, length, d). k and v are (batch, kv_heads, cached + length, d).

    Padding lies after a row's real tokens, so causality alone hides it. `varlen` replaces torch's kernels
    where there are neither cached keys nor sinks.
    """
    batch, _, length, _ = q.shape
    cached, compiling = k.shape[2] - length, torch.compiler.is_compiling()
    if pattern.window is not None and not compiling and k.shape[2] <= pattern.window:  # no key is out of reach
        q, k, pattern = q[..., : v.shape[3]], k[..., : v.shape[3]], Pattern(pattern.scale)
    whole_rows = segments.starts is None and pattern.window is None

    if cached == 0 and not pattern.sinks:
        if varlen is None and whole_rows:
            return fused.sdpa(q, k, v, pattern.scale, causal=True)
        if varlen is not None or fused.has_flash(q):
            longest = length if compiling else max(segments.sizes())  # a bound is enough
            out = (varlen or fused.varlen)(_flat(q), _flat(k), _flat(v), segments.offsets(q.device), longest, pattern)
            return out.unflatten(0, (batch, length)).transpose(1, 2)
        if q.is_cuda and not compiling:
            say_once("Attention runs a document at a time: its one-launch kernel needs bf16 or fp16, and sm_80.")
        if pattern.window is None and not compiling:
            documents = zip(*(_flat(t)[None].split(segments.sizes(), 1) for t in (q, k, v)))
            out = torch.cat([_causal(pattern.scale, *document) for document in documents], 1)
            return out[0].unflatten(0, (batch, length)).transpose(1, 2)

    if length == 1 and whole_rows:  # decoding
        if segments.past is None:
            return fused.sdpa(q, k, v, pattern.scale)
        seen = torch.arange(cached + 1, device=q.device) >= cached - segments.past[:, None]
        return fused.sdpa(q, k, v, pattern.scale, mask=seen[:, None, None])
    return tiled(q, k, v, segments.starts, segments.past, pattern.scale, pattern.window or 0, pattern.sinks)


def _flat(x: Tensor) -> Tensor:
    """(batch, heads, length, d) → (tokens, heads, d)."""
    return x.transpose(1, 2).flatten(0, 1)


def _causal(scale: float, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One document, as (1, length, heads, d)."""
    return fused.sdpa(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale, causal=True).transpose(1, 2)
