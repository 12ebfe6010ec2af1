"""The summed log-probability of rows that are too long for one pass: in chunks one after another, or in stretches
on several ranks. Both give the plain pass's value and gradients."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hf_longctx.layers.contract import State
from hf_longctx.messages import InputError
from hf_longctx.models.rope_length import rope_lengths
from hf_longctx.ops.logprobs import IGNORE, token_logprobs
from hf_longctx.parallel.collectives import all_gather
from hf_longctx.parallel.split import Split
from hf_longctx.segments import Layout, Segments

_GROWING = ("keys", "values")


@dataclass
class CarriedState:
    """The Mamba layers' states at the end of the last row, by layer and without gradient. The next row starts there."""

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
        parts: Any = (None if t is None else t[:, begin:end] for t in vars(self).values())
        return Rows(*parts)

    def padded(self, extra: int) -> "Rows":
        fills = zip(vars(self).values(), (0, IGNORE, 0, False, 1))
        parts: Any = (None if t is None else F.pad(t, (0, extra), value=fill) for t, fill in fills)
        return Rows(*parts)

    def segments(self, past: Tensor | None = None) -> Segments:
        return Segments(self.ids.shape[0], self.ids.shape[1], self.starts, past=past)


def logprob(
    model: Any,
    ids: Tensor,
    targets: Tensor,
    layout: Layout,
    chunk_size: int | None,
    carried: CarriedState | None,
    group: dist.ProcessGroup | None,
) -> Tensor:
    if carried is not None and layout.segments.lengths is not None:
        raise InputError("A carried state needs rows without padding. Use PackingCollator.")
    lengths = rope_lengths(model.config, layout, None, None)
    rows = Rows(layout.arrange(ids), layout.arrange(targets), layout.positions, layout.segments.starts, lengths)
    if group is None:
        return _in_chunks(model, rows, ids.shape[1] if chunk_size is None else chunk_size, carried)
    if chunk_size is not None or carried is not None:
        raise InputError("sequence_group goes with neither chunk_size nor carried_state.")
    return _across_ranks(model, rows, group)


def _in_chunks(model: Any, rows: Rows, size: int, carried: CarriedState | None) -> Tensor:
    """Each chunk is a checkpoint, so all that is kept is the states between them, and each key and value once."""
    config, (batch, length) = model.config, rows.ids.shape
    if size < 1:
        raise InputError(f"chunk_size must be positive, not {size}.")
    layers = range(config.num_hidden_layers)
    grows = [config.mixers[i] == "attention" and not config.attention_pattern(i).window for i in layers]
    states = [{} if carried is None else carried.states.get(i, {}) for i in layers]
    if any(len(t) != batch for state in states for t in state.values()):
        raise InputError("A carried state needs the same number of rows in every batch.")

    def chunk(part: Rows, past: Tensor, history: list[list[State]]) -> tuple[Tensor, list[State]]:
        def state_of(layer: int) -> State:
            earlier = [states[layer] for states in history if grows[layer] and states[layer]]
            return history[-1][layer] | {n: torch.cat([s[n] for s in earlier], 2) for n in _GROWING if earlier}

        def kept(layer: int, state: State) -> State:
            return state | {n: state[n][:, :, -part.ids.shape[1] :].clone() for n in _GROWING if grows[layer]}

        hidden, context = model.model.enter(model.model.embed_tokens(part.ids), _layout(part, past), part.rope_lengths)
        new = []
        for index, layer in enumerate(model.model.layers):
            hidden, state = layer(hidden, context, state_of(index))
            new.append(kept(index, state))
        return _read_out(model, hidden, part), new

    totals, history, past = [], [states], rows.ids.new_zeros(batch)
    for begin in range(0, length, size):
        part = rows.part(begin, begin + size)
        total, states = checkpoint(chunk, part, past, history, use_reentrant=False)
        totals.append(total)
        past = part.segments(past).open_lengths(begin, past.device)
        history = [*history, states][-(1 + int(past.max()) // size if any(grows) else 1) :]  # the open documents
    if carried is not None:
        recurrent = (i for i in layers if config.mixers[i] != "attention")
        carried.states = {i: {name: t.detach() for name, t in states[i].items()} for i in recurrent}
    return torch.stack(totals).sum()


def _across_ranks(model: Any, rows: Rows, group: dist.ProcessGroup) -> Tensor:
    """Every rank is given the same rows, and gets the whole sum. The *mean* of the ranks' gradients is the true one,
    and that is what DDP and FSDP take."""
    config, length = model.config, rows.ids.shape[1]
    stretch = max(-(-length // group.size()), getattr(config, "mamba_conv_kernel", 0), config.attention_conv_kernel)
    rows = rows.padded(stretch * group.size() - length)
    part = rows.part(stretch * group.rank(), stretch * (group.rank() + 1))
    hidden, context = model.model.enter(model.model.embed_tokens(part.ids), _layout(part), part.rope_lengths)
    context.split = Split(group, rows.segments())
    for layer in model.model.layers:
        hidden, _ = layer(hidden, context, {})
    return all_gather(_read_out(model, hidden, part), group).sum()


def _layout(part: Rows, past: Tensor | None = None) -> Layout:
    return Layout(part.segments(past), part.positions, None)


def _read_out(model: Any, hidden: Tensor, part: Rows) -> Tensor:
    return token_logprobs(model.model.leave(hidden), model.lm_head, part.targets, model.config.vocab_size).sum()
