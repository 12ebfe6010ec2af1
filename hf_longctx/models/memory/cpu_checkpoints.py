"""Keeps a checkpointed layer's memory on a CPU close to what is in use.

A packed row goes through each layer a few whole documents at a time, each piece as a checkpoint of its own. What the
layer computes is then of the piece's size, whatever the row's. Freed memory goes back before each piece.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hf_longctx.layers.contract import PER_TOKEN, Context, State
from hf_longctx.layers.rope import Rotation
from hf_longctx.models.memory.heap import release_freed_memory
from hf_longctx.segments import Segments

PIECE_TOKENS = 2048  # the most, unless one document is longer
_WORTH_RELEASING = 1 << 20  # bytes of a layer's input


def sparing_memory(checkpoint: Callable[..., Any], layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stand in for `checkpoint(layer, hidden, …)`."""
    hidden = args[0] if args else None
    if not (isinstance(hidden, Tensor) and hidden.is_cpu) or torch.compiler.is_compiling():
        return checkpoint(layer, *args, **kwargs)
    if hidden.nbytes >= _WORTH_RELEASING:
        layer = partial(_after_releasing, layer)
    if len(args) == 3 and isinstance(args[1], Context) and _can_cut(*args):
        joined = _in_pieces(checkpoint, layer, hidden, args[1])
        release_freed_memory()  # of the pieces' outputs
        return joined
    return checkpoint(layer, *args, **kwargs)


def _after_releasing(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This runs for each piece, in forward and again in backward."""
    release_freed_memory()
    return layer(*args, **kwargs)


def _can_cut(hidden: Tensor, context: Context, state: State) -> bool:
    """Whether this is one long packed row that stands alone. Under FSDP, all ranks must call a layer equally often."""
    segments = context.segments
    is_packed = len(hidden) == 1 and segments.starts is not None and segments.lengths is None
    stands_alone = not (state or context.attend or (dist.is_available() and dist.is_initialized()))
    return is_packed and stands_alone and segments.length > 2 * PIECE_TOKENS


def _in_pieces(
    checkpoint: Callable[..., Any], layer: Callable[..., Any], hidden: Tensor, context: Context
) -> tuple[Tensor, State, Tensor | None]:
    pieces = context.segments.once("pieces", lambda: _pieces(context.segments))
    results, begin = [], 0
    for part, segments in zip(hidden.split([piece.length for piece in pieces], 1), pieces):
        tokens, begin = slice(begin, begin + segments.length), begin + segments.length
        cut = {name: _rotations_of(value, tokens) for name, value in vars(context).items() if "rotation" in name}
        results.append(checkpoint(layer, part, replace(context, segments=segments, **cut), {}))
    outputs, states, routings = zip(*results)
    keys = {name: torch.cat([state[name] for state in states], 2) for name in PER_TOKEN if name in states[-1]}
    return torch.cat(outputs, 1), states[-1] | keys, None if routings[0] is None else torch.cat(routings, 1)


def _pieces(row: Segments) -> list[Segments]:
    groups: list[list[int]] = []
    for size in row.sizes():
        if not groups or sum(groups[-1]) + size > PIECE_TOKENS:
            groups.append([])
        groups[-1].append(size)
    pieces = []
    for sizes in groups:
        starts = torch.zeros(1, sum(sizes), dtype=torch.bool)
        starts[0, torch.tensor(sizes).cumsum(0)[:-1]] = True
        pieces.append(Segments(1, sum(sizes), starts if len(sizes) > 1 else None))
    return pieces


def _rotations_of(whole: Rotation | tuple[Rotation, ...] | None, tokens: slice) -> Any:
    """Cut one rotation, or a pair. One that is the same for all tokens has a length of 1."""
    if isinstance(whole, Rotation):
        return Rotation(*(t if t.shape[1] == 1 else t[:, tokens] for t in whole))
    return whole and tuple(_rotations_of(rotation, tokens) for rotation in whole)
