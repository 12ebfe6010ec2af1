"""Causal attention as a formula, with the full matrix of scores."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_longctx.ops.tensors import widen
from hf_longctx.segments import Segments


class Pattern(NamedTuple):
    """Which earlier tokens of its document a query sees.

    With sinks, queries and keys carry two sets of features side by side: the first scores the keys inside the
    window, the second the sinks beyond it. That is how LM-Infinite caps their distance. Under Self-Extend they
    carry two sets as well, and the second scores the keys that are no neighbours.
    """

    scale: float
    window: int | None = None  # the last tokens, the query's own included
    sinks: int = 0  # and the document's first tokens
    neighbors: int = 0  # Self-Extend: the last tokens, which keep their exact positions
    plain: int = 0  # Self-Extend: a document's first queries, for which all keys keep theirs


def reference(q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
    """q is (batch, heads, length, d). k and v are (batch, kv_heads, cached + length, d)."""
    batch, heads, length, _ = q.shape
    cached, width = k.shape[2] - length, v.shape[3]
    k, v = (t.repeat_interleave(heads // t.shape[1], dim=1) for t in (k, v))
    columns = torch.arange(cached + length, device=q.device)

    starts = q.new_zeros(batch, length, dtype=torch.bool) if segments.starts is None else segments.starts
    starts = F.pad(starts, (cached, 0))
    if segments.past is not None:
        starts = starts | (columns == cached - segments.past[:, None])
    first = torch.where(starts, columns, 0).cummax(1).values[:, None, cached:, None]  # of each query's document
    distance = columns[cached:, None] - columns
    near = distance < (pattern.window or cached + length)
    seen = (distance >= 0) & (columns >= first) & (near | (columns < first + pattern.sinks))

    scores = q[..., :width] @ k[..., :width].mT
    if pattern.neighbors:
        near = (distance < pattern.neighbors) | (columns[cached:, None] < first + pattern.plain)
    if pattern.sinks or pattern.neighbors:
        scores = torch.where(near, scores, q[..., width:] @ k[..., width:].mT)
    return (widen(scores) * pattern.scale).masked_fill(~seen, -torch.inf).softmax(-1).to(v.dtype) @ v
