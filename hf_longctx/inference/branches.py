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
from hf_longctx.ops.attention.prefix import attention_after, can_share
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

    def own(self, layer: int, name: str) -> Tensor:
        """A layer's keys or values."""
        return self.states[layer][name][:, :, : -self.room]

    def followed_by(self, layer: int, name: str, branch: Tensor) -> Tensor:
        """A layer's keys or values with one branch's after them. The result holds until the next call."""
        buffer = self.states[layer][name]
        begin = buffer.shape[2] - self.room
        end = begin + branch.shape[2]
        buffer[:, :, begin:end] = branch
        return buffer[:, :, :end]


class Branches:
    """Rows that each go on from the trunk as if alone. They run as one batch, whose states hold only their own keys."""

    def __init__(self, trunk: Trunk, count: int) -> None:
        self.trunk = trunk
        self.lengths = [0] * count  # after the trunk
        self.states = [
            {name: (t[:, :, :0] if name in PER_TOKEN else t).repeat_interleave(count, 0) for name, t in state.items()}
            for state in trunk.states
        ]
        self._layer = 0  # the one that is running
        self._sizes: list[int] = []  # of each row's input in this pass

    def extend(self, inputs: Sequence[Sequence[int]]) -> list[Tensor]:
        """Read more tokens in each row, and return their last hidden states, each (tokens, width)."""
        backbone = self.trunk.backbone
        self._sizes = [len(row) for row in inputs]
        ids = pad_sequence([torch.tensor(row) for row in inputs], batch_first=True).to(backbone.device)
        mask = torch.arange(ids.shape[1], device=ids.device) < ids.new_tensor(self._sizes)[:, None]
        past = ids.new_tensor(self.lengths)
        context = backbone.make_context(read_layout(ids, mask, next_position=past + self.trunk.length, past=past))
        context.attention_kernel = self._attend
        hidden, _ = backbone.run_layers(backbone.embed_tokens(ids), context, self._read, self.states.__setitem__)
        self.lengths = [length + size for length, size in zip(self.lengths, self._sizes)]
        return [row[:size] for row, size in zip(hidden, self._sizes)]

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows."""
        if len(rows) < len(self.lengths):
            self.lengths = [self.lengths[row] for row in rows]
            self.states = [{name: tensor[rows] for name, tensor in state.items()} for state in self.states]

    def _read(self, layer: int) -> State:
        self._layer = layer
        return self.states[layer]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, pattern: Pattern) -> Tensor:
        """All are (rows, heads, tokens, d). Rows that cannot share one pass over the trunk's keys take turns."""
        if len(q) > 1 and can_share(v, pattern):
            shared = self.trunk.own(self._layer, "keys"), self.trunk.own(self._layer, "values")
            return attention_after(*shared, q, k, v, segments, pattern.scale)
        out, cached = q.new_zeros(*q.shape[:3], v.shape[3]), k.shape[2] - q.shape[2]
        for row, (length, size) in enumerate(zip(self.lengths, self._sizes)):
            own = slice(max(cached - length, 0), cached + size)
            keys = self.trunk.followed_by(self._layer, "keys", k[row, None, :, own])
            values = self.trunk.followed_by(self._layer, "values", v[row, None, :, own])
            out[row, None, :, :size] = attention(q[row, None, :, :size], keys, values, Segments(1, size), pattern)
        return out
