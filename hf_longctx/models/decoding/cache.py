"""The mixers' states inside transformers' `DynamicCache`.

A cache is a list of layers. On first use ours replace the stock ones, so that one kind of layer serves attention,
windows and Mamba on every transformers version, and beam search, copying and batching work on all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from hf_longctx.layers.contract import PER_TOKEN, State
from hf_longctx.messages import InputError
from hf_longctx.segments import Layout


@dataclass(frozen=True)
class Progress:
    """How far each row has been read. Tensors are batch first."""

    seen: int = 0  # columns so far, padding included
    position: Tensor | None = None  # of the next token
    past: Tensor | None = None  # tokens of the open document; None while that is `seen` in every row

    # Only where RoPE depends on length: what a refill reads (right-aligned), and the length it was last done for.
    inputs: Tensor | None = None
    positions: Tensor | None = None
    rope_length: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor], names: tuple[str, ...] = ()) -> "Progress":
        """Change the tensors of these names, or else all of them."""
        values = {name: getattr(self, name) for name in names or vars(self)}
        changed: dict[str, Any] = {name: change(value) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **changed)

    def after(self, layout: Layout, inputs: Tensor, rope_lengths: Tensor | None) -> "Progress":
        """The progress once these inputs have been read too."""
        segments, seen = layout.segments, self.seen + layout.segments.length
        position = segments.last_tokens(layout.positions, 1)[:, 0] + 1
        if segments.lengths is not None:  # a row may be all padding
            position = torch.where(segments.lengths > 0, position, 0 if self.position is None else self.position)
        uniform = segments.starts is None and segments.lengths is None and segments.past is None
        past = None if uniform else segments.open_lengths(self.seen, inputs.device)
        if rope_lengths is None:
            return Progress(seen, position, past)
        pairs = (self.inputs, inputs), (self.positions, layout.positions)
        kept = [segments.last_tokens(new if old is None else torch.cat([old, new], 1), seen) for old, new in pairs]
        return Progress(seen, position, past, kept[0], kept[1], rope_lengths[:, -1])


class StateLayer(DynamicLayer):
    """One mixer's state. The first layer also holds the progress."""

    def __init__(self, state: State, progress: Progress) -> None:
        self.state, self.progress = state, progress  # the stock attributes are views of these

    @property
    def keys(self) -> Tensor | None:
        return self.state.get("keys")

    @property
    def values(self) -> Tensor | None:
        return self.state.get("values")

    @property
    def is_initialized(self) -> bool:
        return bool(self.state)

    @property
    def is_croppable(self) -> bool:
        """Whether every token's state is still there."""
        return all(name in PER_TOKEN and t.shape[2] == self.progress.seen for name, t in self.state.items())

    def get_seq_length(self) -> int:
        return self.progress.seen

    def reset(self) -> None:
        self.state, self.progress = {}, Progress()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def reorder_last(self, rows: Tensor, count: int) -> None:
        """Reorder the rows, whose keys and values differ only in the last `count` tokens. Those change in place."""
        self.progress = self.progress.map(lambda t: t[rows.to(t.device)])
        for name, whole in self.state.items():
            if name in PER_TOKEN:
                last = whole[:, :, max(whole.shape[2] - count, 0) :]
                last.copy_(last[rows.to(last.device)])
            else:
                self.state[name] = whole[rows.to(whole.device)]

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda t: t[torch.as_tensor(indices, device=t.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda t: t.repeat_interleave(repeats, 0))

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many tokens to drop, a positive one how many to keep."""
        seen = self.progress.seen
        dropped = min(-tokens_to_remove, seen) if tokens_to_remove <= 0 else max(seen - tokens_to_remove, 0)
        if dropped == seen:
            self.reset()
        elif dropped:
            past = self.progress.past
            if not self.is_croppable or (past is not None and bool((past < dropped).any())):
                raise InputError(
                    "This cache cannot be rolled back: a recurrent state, a full window and a finished document "
                    "keep no earlier states. Keep a copy.deepcopy of the cache at the point to return to."
                )
            self.state = {name: t[:, :, :-dropped] for name, t in self.state.items()}
            progress = self.progress.map(lambda t: t - dropped, ("position", "past"))
            progress = progress.map(lambda t: t[:, :-dropped], ("inputs", "positions"))
            self.progress = replace(progress, seen=seen - dropped)

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.state = {name: change(t) for name, t in self.state.items()}
        self.progress = self.progress.map(change)


def reorder_beams(cache: Cache, beams: Tensor, common: Tensor | None) -> Tensor:
    """Give row i the state of row `beams[i]`, without copying the keys and values that the two have in common.

    `common` is (rows, rows): the number of first columns that two rows share, as the call before returned it. Without
    it all is copied, into tensors that nobody else holds, so that later calls may write into them.
    """
    seen, beams_here = progress_of(cache).seen, beams.cpu()
    if common is None:
        cache.reorder_cache(beams)
        common = torch.zeros(len(beams), len(beams), dtype=torch.long).fill_diagonal_(seen)
    else:
        differing = seen - int(common.fill_diagonal_(seen)[torch.arange(len(beams)), beams_here].min())
        for layer in cache.layers:
            layer.reorder_last(beams, differing)
    return common[beams_here][:, beams_here]


def progress_of(cache: Cache | None) -> Progress:
    """How far the cache has read. A cache that cannot hold our states is refused."""
    if cache is not None and cache.layers and isinstance(cache.layers[0], StateLayer):
        return cache.layers[0].progress
    if cache is not None:
        if not isinstance(cache, DynamicCache) or cache.offloading:
            kind = "An offloaded cache" if getattr(cache, "offloading", False) else type(cache).__name__
            raise InputError(f"{kind} is not supported. Use DynamicCache, or cache_implementation='static'.")
        if any(layer.is_initialized for layer in cache.layers):
            raise InputError("This cache was filled by another model.")
    return Progress()


def read(cache: Cache, index: int) -> State:
    return cache.layers[index].state


def write(cache: Cache, progress: Progress, index: int, state: State) -> None:
    """Store a layer's state. Layers must be written in order."""
    if index == 0 and not (cache.layers and isinstance(cache.layers[0], StateLayer)):
        cache.layers = []
    cache.layers[index : index + 1] = [StateLayer(state, Progress(progress.seen) if index else progress)]
