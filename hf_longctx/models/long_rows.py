"""Scores rows that are too long for one pass: in chunks one after another, or in stretches on several ranks.

Both give the plain pass's value and gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_longctx.layers.contract import PER_TOKEN, State
from hf_longctx.messages import InputError
from hf_longctx.models.backbone import Backbone
from hf_longctx.ops.logprobs import IGNORE
from hf_longctx.parallel.collectives import all_gather
from hf_longctx.parallel.split import Split
from hf_longctx.segments import Layout, Segments

Score = Callable[[Tensor, Tensor | None, Tensor], Tensor]  # one number from hidden states, router loss and targets


@dataclass
class CarriedState:
    """The recurrent states at the end of the last row, by layer and without gradient. The next row starts there."""

    states: dict[int, State] = field(default_factory=dict)


@dataclass
class Rows:
    """A batch with its padding at the rows' ends. Nothing there is predicted, so it can be read like any token."""

    ids: Tensor  # (batch, length), as are the others
    targets: Tensor
    positions: Tensor
    starts: Tensor | None
    rope_lengths: Tensor | None

    def part(self, begin: int, end: int) -> "Rows":
        return replace(self, **{name: t[:, begin:end] for name, t in vars(self).items() if t is not None})

    def padded(self, extra: int) -> "Rows":
        fills, given = {"targets": IGNORE, "rope_lengths": 1}, {n: t for n, t in vars(self).items() if t is not None}
        return replace(self, **{name: F.pad(t, (0, extra), value=fills.get(name, 0)) for name, t in given.items()})

    def layout(self, past: Tensor | None = None) -> Layout:
        return Layout(Segments(self.ids.shape[0], self.ids.shape[1], self.starts, past=past), self.positions, None)


def in_chunks(model: Backbone, score: Score, rows: Rows, size: int, carried: CarriedState | None) -> Tensor:
    """Sum the scores of chunks. Each is a checkpoint, so only the states between them are kept, and each key once."""
    if size < 1:
        raise InputError(f"chunk_size must be positive, not {size}.")
    (batch, length), layers = rows.ids.shape, range(len(model.layers))
    growing = model.config.full_attention_layers
    states = [{} if carried is None else carried.states.get(i, {}) for i in layers]
    if any(len(t) != batch for state in states for t in state.values()):
        raise InputError("A carried state needs the same number of rows in every batch.")

    def chunk(part: Rows, past: Tensor, history: list[list[State]]) -> tuple[Tensor, list[State]]:
        def read(layer: int) -> State:
            earlier = [states[layer] for states in history if layer in growing and "keys" in states[layer]]
            return history[-1][layer] | {n: torch.cat([s[n] for s in earlier], 2) for n in PER_TOKEN if earlier}

        def write(layer: int, state: State) -> None:
            new.append(state | {n: state[n][:, :, -part.ids.shape[1] :].clone() for n in PER_TOKEN if layer in growing})

        new: list[State] = []
        context = model.make_context(part.layout(past), part.rope_lengths)
        return score(*model.run_layers(model.embed_tokens(part.ids), context, read, write), part.targets), new

    totals, history, past = [], [states], rows.ids.new_zeros(batch)
    for begin in range(0, length, size):
        part = rows.part(begin, begin + size)
        total, states = checkpoint(chunk, part, past, history, use_reentrant=False)
        totals.append(total)
        past = part.layout(past).segments.open_lengths(begin, past.device)
        history = [*history, states][-(1 + int(past.max()) // size if growing else 1) :]  # the open documents
    if carried is not None:
        recurrent = (spec.mixer.recurrent(state) for spec, state in zip(model.config.layer_specs(), states))
        carried.states = {i: {name: t.detach() for name, t in kept.items()} for i, kept in enumerate(recurrent) if kept}
    return torch.stack(totals).sum()


def stretch_of(model: Backbone, length: int, group: dist.ProcessGroup) -> int:
    """How many tokens of a row each rank takes."""
    stretch = -(-length // group.size())
    for spec in model.config.layer_specs():
        if (halo := spec.mixer.halo()) is None:
            raise InputError(f"{spec.mixer.title} layers cannot share a row among ranks. Use chunk_size instead.")
        stretch = max(stretch, halo)
    return stretch


def across_ranks(model: Backbone, score: Score, rows: Rows, group: dist.ProcessGroup) -> Tensor:
    """Sum the scores of the ranks' stretches. Every rank is given the same rows, and gets the whole sum.

    The *mean* of the ranks' gradients is the true one, and that is what DDP and FSDP take.
    """
    length = rows.ids.shape[1]
    stretch = stretch_of(model, length, group)
    rows = rows.padded(stretch * group.size() - length)
    part = rows.part(stretch * group.rank(), stretch * (group.rank() + 1))
    context = model.make_context(part.layout(), part.rope_lengths)
    context.split = Split(group, rows.layout().segments)
    return all_gather(score(*model.run_layers(model.embed_tokens(part.ids), context), part.targets), group).sum()
