"""Runs the parts of attention where there is no flash kernel, a tile of queries and keys at a time.

A CPU has a fused kernel that returns the log-sum-exp, so only the far edge of a window needs a mask. Other devices
take each tile of queries with all its keys: through torch's attention, or through the formula if parts must be merged.
"""

import importlib
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from hf_longctx.ops import internals
from hf_longctx.ops.attention import flash
from hf_longctx.ops.attention.parts import Kind, Part, Parts
from hf_longctx.ops.attention.sdpa import sdpa
from hf_longctx.ops.tensors import widen

WORTH_A_KERNEL = 1 << 26  # multiply-adds of all scores. For fewer, ours would not repay its compilation.
_LEAST_COLUMNS = 40  # queries of a part that share a key head. With fewer, our kernel's tiles are too empty.
_LEAST_SCORES = 96 * 96  # of a part, for each head. For fewer, torch's kernel is quicker to start.
_QUERIES = 256  # of a tile that has a mask


class _Tile(NamedTuple):
    row: slice
    queries: slice
    keys: slice
    features: slice
    first: int  # the first query sees these of the tile's keys, and each later query those one further on
    last: int
    is_added: bool  # whether an earlier tile had the same queries
    is_ours: bool = False  # whether our CPU kernel takes it

    @property
    def place(self) -> tuple[slice, slice, slice]:
        """Where its results lie in a tensor of (batch, heads, length, ...)."""
        return self.row, slice(None), self.queries

    def read(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        row, queries, keys, features = self[:4]
        return q[row, :, queries, features], k[row, :, keys, features], v[row, :, keys]

    def hidden(self, like: Tensor) -> tuple[bool, Tensor | None]:
        """Whether the tile is plainly causal, and the mask to add to its scores if it needs one."""
        queries, keys = self.queries.stop - self.queries.start, self.keys.stop - self.keys.start
        if self.first + queries <= 1 and (self.last == 0 or self.last >= keys - 1):
            return self.last < keys - 1, None
        seen = like.new_ones(queries, keys, dtype=torch.bool).tril_(self.last).triu_(self.first)
        return False, like.new_zeros(queries, keys).masked_fill_(~seen, -torch.inf)


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    (batch, heads, length, _), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(batch, length, heads, v.shape[3]), q.new_empty(heads, batch, length, dtype=wide)


def forward(q: Tensor, k: Tensor, v: Tensor, parts: Parts, scale: float) -> tuple[Tensor, Tensor]:
    results = empty_results(q, v)
    out, lse = results[0].transpose(1, 2), results[1].zero_().transpose(0, 1)
    for tile in _tiles(parts, q, k, v, scale):
        place = tile.place
        if tile.is_ours and not tile.is_added:
            _our_kernel().forward(*tile.read(q, k, v), out[place], lse[place], scale, tile.first, tile.last)
            continue
        if tile.is_ours:
            found = out.new_empty(out[place].shape), lse.new_empty(lse[place].shape)
            _our_kernel().forward(*tile.read(q, k, v), *found, scale, tile.first, tile.last)
        else:
            queries, keys, values = _for_kernel(*tile.read(q, k, v))
            causal, mask = tile.hidden(queries)
            if _has_fused_kernel(v):
                found = internals.cpu_forward(queries, keys, values, is_causal=causal, attn_mask=mask, scale=scale)
            elif len(parts) == 1:
                found = sdpa(queries, keys, values, scale, causal=causal, mask=mask), lse[place]
            else:
                found = _formula(queries, keys, values, tile, scale)
        out[place], lse[place] = flash.merge([found, (out[place], lse[place])]) if tile.is_added else found
    return results


def suits_our_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float) -> bool:
    """Whether our CPU kernel takes the parts that are not tiny. It needs no masks, and takes each part whole."""
    if not (v.is_cpu and q.dtype == k.dtype == v.dtype and scale > 0 and q.numel() * k.shape[2] >= WORTH_A_KERNEL):
        return False
    if v.dtype == torch.bfloat16:
        return internals.may_use_amx() and v.dtype in _our_kernel().TYPES
    return v.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _our_kernel() -> ModuleType:
    """It imports numba, so it loads on first use."""
    return importlib.import_module("hf_longctx.ops.attention.cpu_tiles")


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, parts: Parts, scale: float
) -> list[Tensor]:
    sums = [t.new_zeros(t.transpose(1, 2).shape, dtype=lse.dtype).transpose(1, 2) for t in (q, k, v)]
    grad, out, lse = grad.transpose(1, 2), out.transpose(1, 2), lse.transpose(0, 1)
    for tile in _tiles(parts, q, k, v, scale):
        place = tile.place
        if tile.is_ours:
            saved = *tile.read(q, k, v), out[place], lse[place]
            _our_kernel().backward(grad[place], saved, tile.read(*sums), scale, tile.first, tile.last)
            continue
        d_out, *given, merged = _for_kernel(grad[place], *tile.read(q, k, v), out[place])
        causal, mask = tile.hidden(d_out)
        if _has_fused_kernel(v):
            found = internals.cpu_backward(d_out, *given, merged, lse[place], 0.0, causal, attn_mask=mask, scale=scale)
        elif len(parts) == 1:
            found = torch.func.vjp(partial(sdpa, scale=scale, causal=causal, mask=mask), *given)[1](d_out)
        else:  # the part's share of the softmax scales its gradient, and that share has a gradient too
            (own, own_lse), pull_back = torch.func.vjp(partial(_formula, tile=tile, scale=scale), *given)[:2]
            d_own = d_out * (own_lse - lse[place]).exp()[..., None]
            found = pull_back((d_own, (d_own * (own - merged)).sum(3)))
        for total, gradient in zip(tile.read(*sums), found):
            total += gradient
    return sums


def _has_fused_kernel(x: Tensor) -> bool:
    return x.is_cpu


def _tiles(parts: Parts, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Iterator[_Tile]:
    suits, group = suits_our_kernel(q, k, v, scale), q.shape[1] // k.shape[1]
    for kind, listed in parts.items():
        features = kind.features(v.shape[3])
        for part in listed:
            queries, keys = len(part.queries), len(part.keys)
            if suits and queries * group >= _LEAST_COLUMNS and queries * keys >= _LEAST_SCORES:
                yield _whole(part, kind, features)
            else:
                yield from _tiles_of(part, kind, features, _has_fused_kernel(v))


def _whole(part: Part, kind: Kind, features: slice) -> _Tile:
    row, queries, keys = part
    last = len(keys) - (len(queries) if kind.causal else 1)
    first = last - kind.window + 1 if kind.window else -len(queries)
    place = slice(row, row + 1), slice(queries.start, queries.stop), slice(keys.start, keys.stop), features
    return _Tile(*place, first, last, is_added=kind.far, is_ours=True)


def _tiles_of(part: Part, kind: Kind, features: slice, is_fused: bool) -> Iterator[_Tile]:
    (row, queries, keys), reach = part, kind.window or len(part.keys)
    step = len(queries) if is_fused and reach >= len(keys) else _QUERIES
    for low in range(queries.start, queries.stop, step):
        count = min(step, queries.stop - low)
        last = keys.stop - (queries.stop - low if kind.causal else 1)  # of the keys that the first query sees
        first = last - reach + 1 if kind.causal else -count
        begin, end = max(first, keys.start), min(last + count, keys.stop)
        # The window's far edge, the keys that all the queries see, and the diagonal. Each query sees some of each.
        shared = first + count if first + count - 1 > begin else begin
        is_cut = is_fused and kind.causal and count > 1 and shared <= last
        for left, right in pairwise(sorted({begin, shared, last, end}) if is_cut else (begin, end)):
            place = slice(row, row + 1), slice(low, low + count), slice(left, right), features
            yield _Tile(*place, first - left, last - left, kind.far or left > begin)


def _for_kernel(first: Tensor, *others: Tensor) -> list[Tensor]:
    """Give all the type of the first, which is widened on a CPU that would only emulate it."""
    if first.is_cpu and not (first.dtype == torch.bfloat16 and internals.cpu_has_bfloat16()):
        first = widen(first)
    return [first, *(t.to(first.dtype) for t in others)]


def _formula(q: Tensor, k: Tensor, v: Tensor, tile: _Tile, scale: float) -> tuple[Tensor, Tensor]:
    k, v = (widen(t).repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    seen = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril_(tile.last).triu_(tile.first)
    with torch.autocast(q.device.type, enabled=False):
        scores = (widen(q) @ k.mT * scale).masked_fill(~seen, -torch.inf)
        return scores.softmax(3) @ v, scores.logsumexp(3)
