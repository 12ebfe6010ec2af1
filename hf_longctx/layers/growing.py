"""Appends to cached keys or values without copying them, by keeping room behind them.

Only that room is ever written, and only once, so no tensor that was handed out changes. A cache that was cropped
or reordered holds other tensors, which get room of their own on their next step.
"""

import math

import torch
from torch import Tensor

from hf_longctx.ops.cpu import arrays

BLOCK = 256  # tokens of room. A cache that is shorter than this is quicker to copy.
HUGE = 1 << 22  # bytes, from which NumPy asks for huge pages
_ROOM = "room"  # the attribute in which a tensor holds the longer one that it begins


def append(old: Tensor, new: Tensor) -> Tensor:
    """Join two tensors of (batch, heads, tokens, d) along their tokens."""
    is_plain = not torch.is_grad_enabled() and not torch.compiler.is_compiling() and old.dtype == new.dtype
    if not (is_plain and new.shape[2] < BLOCK <= old.shape[2]):
        return torch.cat([old, new], 2)
    joined = lengthened(old, new.shape[2])
    joined.narrow(2, old.shape[2], new.shape[2]).copy_(new)
    return joined


def lengthened(old: Tensor, count: int) -> Tensor:
    """`old`, followed by fewer than `BLOCK` slots that the caller fills in. It has no gradient."""
    (batch, heads, cached, width), total = old.shape, old.shape[2] + count
    buffer = vars(old).pop(_ROOM, None)  # whoever appends first takes it
    if buffer is None or buffer.shape[2] < total or buffer.is_inference() != torch.is_inference_mode_enabled():
        buffer = _allocate(old, (batch, heads, cached + BLOCK if cached >= BLOCK else total, width))
        buffer.narrow(2, 0, cached).copy_(old)
    joined = buffer.narrow(2, 0, total)
    if total < buffer.shape[2]:
        setattr(joined, _ROOM, buffer)
    return joined


def _allocate(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """On a CPU, a large buffer comes from NumPy, which asks for huge pages. Those are quicker to read."""
    size = math.prod(shape) * like.itemsize
    if not like.is_cpu or size < HUGE:
        return like.new_empty(shape)
    return torch.from_numpy(arrays.empty((-(-size // 4),))).view(like.dtype)[: math.prod(shape)].view(shape)


def has_room(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and hasattr(x, _ROOM)
