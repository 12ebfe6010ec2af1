"""Attention with capped scores or with learnt sinks, which torch's fused kernels do not have.

It follows the formula for a block of queries at a time. Backward computes each block again, so memory stays flat.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_longctx.messages import say_once
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.tensors import widen
from hf_longctx.segments import Segments

# Of a block's scores. A GPU needs tall blocks to stay busy.
CPU_BLOCK_BYTES = 16 << 20
BLOCK_BYTES = 512 << 20
_MOST_QUERIES = 1024


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """The tensors are those of `attention`. `sinks` is (heads,): a score that joins each softmax, and has no value."""
    (batch, heads, length, _), cached = q.shape, k.shape[2] - q.shape[2]
    first = segments.once(("first keys", cached, pattern.window), lambda: _first_keys(segments, cached, pattern.window))
    reach = int((torch.arange(cached, cached + length) - first.amin(0)).max()) + min(length, _MOST_QUERIES)
    size = min(max((CPU_BLOCK_BYTES if q.is_cpu else BLOCK_BYTES) // (4 * batch * heads * reach), 1), _MOST_QUERIES)
    if size < length:
        say_once("Attention with capped scores or learnt sinks has no fused kernel, so it runs more slowly, in blocks.")
    parts, lows, first = [], first.amin(0)[::size].tolist(), first.to(q.device)
    for queries, begin, low in zip(q.split(size, 2), range(0, length, size), lows):
        keys = slice(low, cached + begin + queries.shape[2])
        block = queries, k[:, :, keys], v[:, :, keys], first[:, begin : begin + size] - low, pattern.scale, cap, sinks
        parts.append(checkpoint(_block, *block, use_reentrant=False) if torch.is_grad_enabled() else _block(*block))
    return torch.cat(parts, 2)


def _first_keys(segments: Segments, cached: int, window: int | None) -> Tensor:
    """(batch, length), on the host: the earliest key that each query sees."""
    columns = torch.arange(cached, cached + segments.length).expand(segments.batch, -1)
    first = torch.zeros_like(columns) if window is None else (columns - window + 1).clamp(min=0)
    if segments.past is not None:
        first = torch.maximum(first, cached - segments.past.cpu()[:, None])
    if segments.starts is not None:
        first = torch.maximum(first, (columns * segments.starts.cpu()).cummax(1).values)
    return first


def _block(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """The last query's own key is the last one."""
    (batch, heads, length, _), (_, groups, count, _) = q.shape, k.shape
    scores = widen(q.reshape(batch, groups, -1, q.shape[3]) @ k.mT).view(batch, heads, length, count)
    scores = torch.tanh(scores * (scale / cap)) * cap if cap else scores * scale
    keys = torch.arange(count, device=q.device)
    scores = scores.masked_fill(((keys < first[..., None]) | (keys > keys[-length:, None]))[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores).view(heads, 1, 1).expand(batch, -1, length, -1)], 3)
    weights = F.softmax(scores, 3)[..., :count].to(v.dtype)
    return (weights.reshape(batch, groups, -1, count) @ v).view(batch, heads, length, -1)
