"""Attention for one new token a row. Where each row's keys lie stays on the device, so a CUDA graph can hold it.

The queries that share a key head are treated as that head's tokens, so the keys are read once and never copied.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_longctx.ops import internals
from hf_longctx.ops.attention import flash, sdpa
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.kernel_op import needs_grad
from hf_longctx.ops.tensors import widen
from hf_longctx.segments import Segments

WORTH_A_KERNEL = 1 << 17  # cached values. For fewer, the call of our CPU kernel costs more than it saves.


class _Span(NamedTuple):
    """A run of slots in each row."""

    begin: Tensor  # (batch,)
    end: Tensor

    def mask(self, slots: int) -> Tensor:
        """(batch, 1, 1, slots) bool."""
        slot = torch.arange(slots, device=self.end.device)
        return ((slot >= self.begin[:, None]) & (slot < self.end[:, None]))[:, None, None]

    def sequences(self, kv_heads: int, slots: int) -> tuple[Tensor, Tensor, Tensor]:
        """As `flash.step` takes it, with a sequence for each key head of each row."""
        numbers = torch.arange(len(self.end) * kv_heads + 1, dtype=torch.int32, device=self.end.device)
        begin, end = (t.int()[:, None].expand(-1, kv_heads).flatten() for t in self)
        return numbers, numbers * slots + F.pad(begin, (0, 1)), end - begin


def decode(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    """q is (batch, heads, 1, d). k and v are (batch, kv_heads, cached + 1, d), and end with the new token."""
    slots = k.shape[2]
    if segments.past is None and not (pattern.window or pattern.neighbors or _suits_the_cpu_kernel(q, k, v)):
        return _as_heads(F.scaled_dot_product_attention(_as_tokens(q, k), k, v, scale=pattern.scale))

    return _attend(q, k, v, segments, pattern, _document(segments, slots, q.device))


def cpu_spans(segments: Segments, pattern: Pattern, slots: int) -> np.ndarray:
    """Which of the keys that `decode` takes are seen, in the form of the CPU's kernel."""
    return _ends(segments, pattern, slots, _document(segments, slots, torch.device("cpu")))


def _document(segments: Segments, slots: int, device: torch.device) -> _Span:
    def find() -> _Span:
        end = torch.full((segments.batch,), slots, device=device)
        begin = torch.zeros_like(end) if segments.past is None else (slots - 1 - segments.past).clamp(min=0)
        return _Span(begin, end)

    return segments.once(("cached", slots), find)


def _ends(segments: Segments, pattern: Pattern, slots: int, document: _Span) -> np.ndarray:
    def find() -> np.ndarray:
        return np.array([[edge.numpy() for edge in span] for span in _visible(document, pattern)])

    return segments.once(("ends", pattern, slots), find)


def decode_in_place(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, segments: Segments, pattern: Pattern
) -> Tensor:
    """Writes the new token's k and v into the buffers `keys` and `values`, and attends to those.

    The buffers are (batch, kv_heads, slots, d). They hold each row's `segments.past` tokens where `slot_of` says.
    """
    slots = keys.shape[2]

    def places() -> tuple[Tensor, Tensor, _Span]:
        assert segments.past is not None
        past = segments.past if segments.starts is None else segments.past.masked_fill(segments.starts[:, 0], 0)
        slot = slot_of(past, pattern)
        internals.assert_async((slot < slots).all(), "The static cache is full. Raise max_cache_len.")
        document = _Span(torch.zeros_like(past), (past + 1).clamp(max=slots))
        return torch.arange(len(q), device=q.device), slot, document

    rows, slot, document = segments.once(("buffers", pattern.window, pattern.sinks), places)
    keys[rows, :, slot], values[rows, :, slot] = k[:, :, 0].to(keys.dtype), v[:, :, 0].to(values.dtype)
    return _attend(q.to(keys.dtype), keys, values, segments, pattern, document).to(q.dtype)


def slot_of(token: Tensor, pattern: Pattern) -> Tensor:
    """Where a buffer holds a document's nth token. The sinks stay in front, and the window is a ring behind them."""
    if pattern.window is None:
        return token
    return torch.where(token < pattern.sinks, token, pattern.sinks + (token - pattern.sinks) % pattern.window)


def _attend(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern, document: _Span) -> Tensor:
    _, kv_heads, slots, width = v.shape
    q, fused = _as_tokens(q, k), sdpa.has_flash(v)

    if not fused and _suits_the_cpu_kernel(q, k, v):
        from hf_longctx.ops.attention import cpu  # it imports numba

        return _as_heads(cpu.step(q, k, v, _ends(segments, pattern, slots, document), pattern.scale))

    def describe() -> list:
        spans = _visible(document, pattern)
        return [span.sequences(kv_heads, slots) if fused else span.mask(slots) for span in spans]

    visible = segments.once(("visible", *pattern[1:], slots, kv_heads, fused), describe)
    halves = list(zip(q.split(width, 3), k.split(width, 3), visible))  # the near keys' features, then any far ones'
    if fused:
        parts = [
            flash.step(queries.flatten(0, 1), keys.flatten(0, 1), v.flatten(0, 1), *sequences, pattern.scale)
            for queries, keys, sequences in halves
        ]
        return _as_heads(flash.merge(parts)[0].unflatten(0, (-1, kv_heads)))
    if len(halves) == 1:
        return _as_heads(F.scaled_dot_product_attention(q, k, v, visible[0], scale=pattern.scale))
    near, far = (
        (widen(queries) @ widen(keys).mT * pattern.scale).masked_fill(~mask, -torch.inf)
        for queries, keys, mask in halves
    )
    return _as_heads(torch.maximum(near, far).softmax(3).to(v.dtype) @ v)  # no key is in both


def _suits_the_cpu_kernel(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not v.is_cpu or torch.compiler.is_compiling() or v.numel() < WORTH_A_KERNEL or needs_grad((q, k, v)):
        return False
    has_its_type = type(v) is Tensor and k.dtype == v.dtype and v.dtype in (torch.float32, torch.bfloat16)
    return has_its_type and v.shape[3] % 32 == 0


def _visible(document: _Span, pattern: Pattern) -> list[_Span]:
    """The near keys, and then the far ones if the pattern has any: its sinks, or those that Self-Extend groups."""
    if pattern.neighbors:
        is_grouped = document.end - document.begin > pattern.plain
        edge = torch.where(is_grouped, document.end - pattern.neighbors, document.begin)
        return [_Span(edge, document.end), _Span(document.begin, edge)]
    if pattern.window is None:
        return [document]
    near = _Span(torch.maximum(document.begin, document.end - pattern.window), document.end)
    if not pattern.sinks:
        return [near]
    return [near, _Span(document.begin, torch.minimum(document.begin + pattern.sinks, near.begin))]


def _as_tokens(q: Tensor, k: Tensor) -> Tensor:
    """(batch, heads, 1, d) → (batch, kv_heads, group, d)."""
    return q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])


def _as_heads(out: Tensor) -> Tensor:
    return out.reshape(out.shape[0], -1, 1, out.shape[3])
