"""Attention of a few queries over a sample of a row's keys, as the student computes it and as the teacher does."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.layers.rope import Frequencies, Rotation, rotation_by
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.ops.attention.sdpa import sdpa
from hf_longctx.segments import read_layout
from hf_longctx.training.recall.mixing import LayerMixing, unmixed
from hf_longctx.training.recall.rows import SINKS

Attend = Callable[[Attention, Tensor, Tensor, Tensor], Tensor]

SLOT = 64  # stretching a row keeps this many tokens side by side
_EDGE, _FAR = 7 / 8, 0.6  # of the teacher's length: how far it sees exactly, and where it sees all that lies further
_UNSEEN = -1e9  # finite, so that a row of scores never sums to NaN


@dataclass
class Positions:
    """A RoPE, and the length that it is to serve."""

    frequencies: Frequencies
    length: int

    def rotation(self, positions: Tensor) -> Rotation:
        return rotation_by(self.frequencies, positions[None])


@dataclass
class View:
    """Where some queries and keys lie. A key of weight w counts as w keys that are alike.

    Queries, keys and values are given as (1, tokens, heads · d), before norms and RoPE.
    """

    config: BackboneConfig  # for each layer's window and scale
    teacher: Positions
    student: Positions
    queries: Tensor
    keys: Tensor
    weights: Tensor

    def attend(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, mixing: LayerMixing) -> Tensor:
        """The student's attention."""
        q, k = mixing(layer, q, k)
        q, k = _rotated(q, k, self._student_rotations)
        scale, bias = self.config.attention_pattern(layer.layer_idx).scale, self._bias_for(layer).to(q.dtype)
        return sdpa(q, k, layer.heads(v).transpose(1, 2), scale, mask=bias).transpose(1, 2).flatten(2)

    def scores(self, layer: Attention, q: Tensor, k: Tensor, mixing: LayerMixing) -> Tensor:
        """The student's scores before softmax, (kv_heads, group, queries, keys)."""
        q, k = mixing(layer, q, k)
        return self._products(layer, q, k, self._student_rotations) + self._bias_for(layer)

    def teacher_attend(self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, far_bias: float) -> Tensor:
        shares = self.teacher_scores(layer, q, k, far_bias).softmax(-1).to(v.dtype)
        return torch.einsum("hgqk,khd->qhgd", shares, layer.heads(v)[0]).flatten(1)[None]

    def teacher_scores(self, layer: Attention, q: Tensor, k: Tensor, far_bias: float | Tensor) -> Tensor:
        """What the student's scores should be. Within the teacher's length, they are the original model's.

        A later query sees its near keys as the original would, and the sinks as if they lay just before those. All
        other keys lie at one middling distance, and `far_bias` is added to their scores.
        """
        q, k = unmixed(layer, q, k)
        scores = self._products(layer, q, k, self._teacher_rotations)
        if self.far.any():
            far_scores = self._products(layer, q, k, self._far_rotations)
            far_scores = far_scores + torch.where(self.keys < SINKS, 0.0, far_bias)
            scores = torch.where(self.far, far_scores, scores)
        return scores + self._bias_for(layer)

    @cached_property
    def far(self) -> Tensor:
        """(queries, keys): whether the teacher cannot see a key at its true distance."""
        return (self._distance > _EDGE * self.teacher.length) & (self.queries[:, None] >= self.teacher.length)

    @cached_property
    def _distance(self) -> Tensor:
        return self.queries[:, None] - self.keys

    @cached_property
    def _bias(self) -> Tensor:
        return torch.where(self._distance >= 0, self.weights.log(), _UNSEEN)

    @cached_property
    def _student_rotations(self) -> tuple[Rotation, Rotation]:
        return self.student.rotation(self.queries), self.student.rotation(self.keys)

    @cached_property
    def _teacher_rotations(self) -> tuple[Rotation, Rotation]:
        return self.teacher.rotation(self.queries), self.teacher.rotation(self.keys)

    @cached_property
    def _far_rotations(self) -> tuple[Rotation, Rotation]:
        edge = int(_EDGE * self.teacher.length)
        keys = torch.where(self.keys < SINKS, self.keys, edge - int(_FAR * self.teacher.length))
        return self.teacher.rotation(keys.new_tensor([edge])), self.teacher.rotation(keys)

    def _bias_for(self, layer: Attention) -> Tensor:
        window = self.config.attention_pattern(layer.layer_idx).window
        return self._bias if window is None else self._bias.masked_fill(self._distance >= window, _UNSEEN)

    def _products(self, layer: Attention, q: Tensor, k: Tensor, rotations: tuple[Rotation, Rotation]) -> Tensor:
        q, k = (x[0].float() for x in _rotated(q, k, rotations))
        scale = self.config.attention_pattern(layer.layer_idx).scale
        return ((q * scale).reshape(len(k), -1, q.shape[2]) @ k.mT).view(len(k), -1, q.shape[1], k.shape[1])


def _rotated(q: Tensor, k: Tensor, rotations: tuple[Rotation, Rotation]) -> tuple[Tensor, Tensor]:
    """(1, tokens, heads, d) → (1, heads, tokens, d)."""
    return rotations[0].apply(q).transpose(1, 2), rotations[1].apply(k).transpose(1, 2)


def sample_keys(
    end: int, whole: Iterable[range], count: int, stretch: float, rng: random.Random
) -> tuple[Tensor, Tensor]:
    """Choose among a row's first `end` tokens, and return them with their weights.

    The sinks and `whole` are all there. About `count` others stand for the rest, in a row `stretch` times as long.
    """
    certain = torch.zeros(end, dtype=torch.bool)
    for span in (range(SINKS), *whole):
        certain[max(span.start, 0) : span.stop] = True
    share, generator = min(count / end, 1.0), torch.Generator().manual_seed(rng.getrandbits(62))
    tokens = (certain | (torch.rand(end, generator=generator) < share)).nonzero()[:, 0]
    return tokens, torch.where(certain[tokens], 1.0, stretch / share)


def stretched(tokens: Tensor, near: int, stretch: float) -> Tensor:
    """The tokens' positions in a row that is `stretch` times as long. Those from `near` on stay side by side."""
    return tokens + (tokens.clamp(max=max(near, 0)) // SLOT * SLOT * (stretch - 1)).long()


def read(model: CausalLM, pieces: Sequence[Sequence[int]], attend: Attend) -> Tensor:
    """The last hidden states of all pieces, (tokens, width). No recurrent state passes from one piece to the next."""
    backbone, layers = model.model, attention_layers(model)
    ids = torch.tensor([[token for piece in pieces for token in piece]], device=model.device)
    numbers = torch.tensor([[number for number, piece in enumerate(pieces) for _ in piece]], device=model.device)
    context = backbone.make_context(read_layout(ids, seq_idx=numbers))
    context.attend = lambda index, q, k, v: attend(layers[index], q, k, v)
    return backbone.run_layers(backbone.embed_tokens(ids), context)[0][0]


def attention_layers(model: CausalLM) -> Mapping[int, Attention]:
    return {module.layer_idx: module for module in model.modules() if isinstance(module, Attention)}
