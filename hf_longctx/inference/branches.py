"""Continues one text in several ways at once. The branches share the text's keys and values, which are never copied."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from hf_longctx.layers.contract import PER_TOKEN, State
from hf_longctx.models.backbone import Backbone
from hf_longctx.models.decoding import cache as caching
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.segments import Segments, read_layout

CHUNK = 32_768  # tokens that are read in one pass


class Trunk:
    """A text that our backbone has read, with room behind its keys and values for one branch's."""

    def __init__(self, backbone: Backbone, ids: Sequence[int], room: int) -> None:
        self.backbone = backbone
        self.length = len(ids)
        self.room = room
        cache = DynamicCache()
        for chunk in torch.tensor([ids], device=backbone.device).split(CHUNK, 1):
            backbone(chunk, cache=cache)
        self.states = [caching.read(cache, index) for index in range(len(cache.layers))]
        for state in self.states:
            state |= {name: F.pad(state[name], (0, 0, 0, room)) for name in PER_TOKEN if name in state}

    def followed_by(self, layer: int, name: str, own: Tensor) -> Tensor:
        """A layer's keys or values with one branch's after them. The result holds until the next call."""
        buffer = self.states[layer][name]
        begin = buffer.shape[2] - self.room
        end = begin + own.shape[2]
        buffer[:, :, begin:end] = own
        return buffer[:, :, :end]


class Branches:
    """Rows that each go on from the trunk as if alone. All but attention runs on them as one batch."""

    def __init__(self, trunk: Trunk, count: int) -> None:
        self.trunk = trunk
        self.lengths = [trunk.length] * count
        self.recurrent = [
            {name: tensor.repeat_interleave(count, 0) for name, tensor in state.items() if name not in PER_TOKEN}
            for state in trunk.states
        ]
        self.own: list[dict[tuple[int, str], Tensor]] = [{} for _ in range(count)]  # keys and values, by layer
        self._layer = 0  # the one that is running
        self._sizes: list[int] = []  # of each row's input in this pass

    def extend(self, inputs: Sequence[Sequence[int]]) -> list[Tensor]:
        """Read more tokens in each row, and return their last hidden states, each (tokens, width)."""
        backbone = self.trunk.backbone
        self._sizes = [len(row) for row in inputs]
        ids = pad_sequence([torch.tensor(row) for row in inputs], batch_first=True).to(backbone.device)
        mask = torch.arange(ids.shape[1], device=ids.device) < ids.new_tensor(self._sizes)[:, None]
        context = backbone.make_context(read_layout(ids, mask, next_position=ids.new_tensor(self.lengths)))
        context.attention_kernel = self._attend
        hidden, _ = backbone.run_layers(backbone.embed_tokens(ids), context, self._read, self._write)
        self.lengths = [length + size for length, size in zip(self.lengths, self._sizes)]
        return [row[:size] for row, size in zip(hidden, self._sizes)]

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows."""
        self.lengths = [self.lengths[row] for row in rows]
        self.own = [self.own[row] for row in rows]
        self.recurrent = [{name: tensor[rows] for name, tensor in state.items()} for state in self.recurrent]

    def _read(self, layer: int) -> State:
        """A layer gets no earlier keys or values, so it hands `_attend` only the new ones."""
        self._layer = layer
        shared = self.trunk.states[layer]
        none = {name: shared[name][:, :, :0].expand(len(self.own), -1, -1, -1) for name in PER_TOKEN if name in shared}
        return self.recurrent[layer] | none

    def _write(self, layer: int, state: State) -> None:
        self.recurrent[layer] = {name: tensor for name, tensor in state.items() if name not in PER_TOKEN}

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, _: Segments, pattern: Pattern) -> Tensor:
        """All are (rows, heads, tokens, d). The rows take turns, while the trunk's keys stay in the CPU's cache."""
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        for row, size in enumerate(self._sizes):
            keys = self._seen(row, "keys", k[row, None, :, :size])
            values = self._seen(row, "values", v[row, None, :, :size])
            out[row, None, :, :size] = attention(q[row, None, :, :size], keys, values, Segments(1, size), pattern)
        return out

    def _seen(self, row: int, name: str, new: Tensor) -> Tensor:
        """Store a row's new keys or values, and return all that it sees."""
        own, place = self.own[row], (self._layer, name)
        own[place] = torch.cat([own[place], new], 2) if place in own else new
        return self.trunk.followed_by(self._layer, name, own[place])
