"""Matching: the student reads the rows, and each layer is fitted to a target's attention before it passes them on.

No gradient passes through the model, so a step takes milliseconds. A layer is fitted on what the fitted layers below it
give, so it can also make up for their errors.
"""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.ops.attention.op import attention
from hf_longctx.segments import read_layout
from hf_longctx.training.recall.mixing import LayerMixing, unmixed
from hf_longctx.training.recall.optimizer import RotatedAdam, optimising
from hf_longctx.training.recall.reading import View, read, sample_keys, stretched
from hf_longctx.training.recall.rows import SINKS, TEXT, Row, Rows
from hf_longctx.training.recall.student import Student

_QUERIES, _WINDOW, _NEAR = 64, 400, 128  # a batch's queries lie in one window, and the keys just before it stay put
_FAR_KEYS = 1024
_JITTER = 300  # tokens by which the distance to the sinks varies
_SOURCE_BIAS = 2.0  # in the first pass, a recalling layer is to favour the key that it copies by this much more
_LEAST_COPYING, _PROBES = 0.08, 4  # the share of a head's attention on that key that marks a recalling layer
_OPENING_WEIGHT = 4.0


class Effort(NamedTuple):
    steps: int
    recalling_steps: int
    rate: float
    question_weight: float  # beside 1 for short text


class Projected(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


@dataclass
class Batch:
    view: View
    q: Tensor
    k: Tensor
    wanted: Tensor  # shares of attention, (kv_heads, group, queries, keys)
    is_source: Tensor | None = None  # (queries, keys)


def far_bias(recalling: bool) -> float:
    """What the teacher adds to the scores of far keys. Undamped, their number would drown the near ones."""
    return -1.6 if recalling else -2.5


@torch.no_grad()
def match(student: Student, rows: Rows, effort: Effort, *, practised: bool) -> None:
    """Fit every attention layer, and leave the student's keys and values in the rows.

    On text the target is the teacher. On questions it is the teacher too, unless the student has `practised`. Then it
    is the student as it came, so that the pass undoes what practice did to text and keeps what it did for recall.
    """
    own = [*rows.long, *rows.short]
    pieces = [row.ids for row in (*own, *rows.short)]  # the teacher reads the short rows too
    progress = tqdm(total=len(student.layers), desc="Matching attention", unit="layer", leave=False)

    def attend(layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        index, sizes = layer.layer_idx, [len(piece) for piece in pieces]
        parts = [Projected(*part) for part in zip(q.split(sizes, 1), k.split(sizes, 1), v.split(sizes, 1))]
        _LayerFit(student, layer, rows, parts, practised).run(effort)
        for row, part in zip(own, parts):
            row.keys[index], row.values[index] = part.k.clone(), part.v.clone()
        mixings = [student.mixings[index] if number < len(own) else None for number in range(len(parts))]
        progress.update()
        return torch.cat([_attend_whole(student, layer, part, mixing) for part, mixing in zip(parts, mixings)], 1)

    with progress:
        read(student.model, pieces, attend)


def _attend_whole(student: Student, layer: Attention, part: Projected, mixing: LayerMixing | None) -> Tensor:
    """The attention of a whole row: the student's, or without a mixing the teacher's."""
    layout = read_layout(part.q)
    rotation = (student.positions if mixing else student.teacher).rotation(layout.positions[0])
    q, k = (mixing or unmixed)(layer, part.q, part.k)
    q, k, v = (x.transpose(1, 2) for x in (rotation.apply(q), rotation.apply(k), layer.heads(part.v)))
    pattern = student.model.config.attention_pattern(layer.layer_idx)
    return attention(q, k, v, layout.segments, pattern).transpose(1, 2).flatten(2)


class _LayerFit:
    def __init__(self, student: Student, layer: Attention, rows: Rows, parts: list[Projected], practised: bool) -> None:
        self.student, self.layer, self.rng, self.mixing = student, layer, student.rng, student.mixings[layer.layer_idx]
        long, short = len(rows.long), len(rows.short)
        self.long = list(zip(rows.long, parts))
        self.short = list(zip(parts[long : long + short], parts[long + short :]))  # the student's and the teacher's
        self.practised = copy.deepcopy(self.mixing) if practised else None
        if not practised and self._copying() > _LEAST_COPYING:
            student.recalling.add(layer.layer_idx)

    @property
    def recalling(self) -> bool:
        return self.layer.layer_idx in self.student.recalling

    def run(self, effort: Effort) -> None:
        optimizer = RotatedAdam(self.mixing.learnt(), effort.rate)
        for step in optimising(optimizer, effort.recalling_steps if self.recalling else effort.steps, decay=1.0):
            self._learn(self._short_batch(), 1.0)
            if self.recalling or step % 2:
                self._learn(self._long_batch(questions=False), 1.0 if self.recalling else 0.4)
            if self.recalling or not step % 2:
                self._learn(self._long_batch(questions=True), effort.question_weight)

    def _learn(self, batch: Batch, weight: float) -> None:
        """Add the gradient of the cross-entropy between the target's attention and the student's."""
        with torch.enable_grad():
            scores = batch.view.scores(self.layer, batch.q, batch.k, self.mixing)
        scores.backward(scores.softmax(-1).sub_(batch.wanted).mul_(weight / batch.q.shape[1]))

    def _copying(self) -> float:
        """The largest share of attention that one of the teacher's heads gives to the key that is copied."""
        batches = [self._long_batch(questions=True) for _ in range(_PROBES)]
        shares = [(batch.wanted * batch.is_source).sum(-1).mean(-1) for batch in batches if batch.is_source is not None]
        return float(torch.stack(shares).mean(0).max())

    def _short_batch(self) -> Batch:
        own, taught = self.rng.choice(self.short)
        length = own.q.shape[1]
        end = length if self.rng.random() < 0.7 else self.rng.randint(length // 8, length)
        queries = torch.tensor(self.rng.sample(range(end), min(_QUERIES, end)))
        view = self.student.view(queries, torch.arange(end), torch.ones(end))
        wanted = view.teacher_scores(self.layer, taught.q[:, queries], taught.k[:, :end], 0.0).softmax(-1)
        return Batch(view, own.q[:, queries], own.k[:, :end], wanted)

    def _long_batch(self, questions: bool) -> Batch:
        row, part = self.rng.choice(self.long)
        queries = self._choose_queries(row, questions)
        sources, near, end = row.sources[queries], max(int(queries.min()) - _NEAR, 2 * SINKS), int(queries.max()) + 1
        whole = [range(near, end), *(range(source - 1, source + 2) for source in sources.tolist() if source >= 0)]
        stretch, count = self.student.draw_stretch(row), 2 * _FAR_KEYS if self.recalling else _FAR_KEYS
        keys, weights = sample_keys(end, whole, count, stretch, self.rng)

        # The earlier keys are moved round in a circle. Else the layer would learn where each source lies by heart.
        moved = (keys + self.rng.randrange(near)) % (near - SINKS) + SINKS
        places = stretched(torch.where(keys < near, moved, keys), near, stretch)
        jitter = self.rng.randint(0, _JITTER)
        places = torch.where(keys < SINKS, keys, (places + jitter - _JITTER // 2).clamp(min=SINKS))
        view = self.student.view(places[torch.searchsorted(keys, queries)], places, weights)

        q, k = part.q[:, queries], part.k[:, keys]
        if questions and self.practised:
            return Batch(view, q, k, view.scores(self.layer, q, k, self.practised).softmax(-1))
        offsets = (keys - sources[:, None]).to(q.device)
        around_source = (offsets.abs() <= 1) & questions
        scores = view.teacher_scores(self.layer, q, k, torch.where(around_source, 0.0, far_bias(self.recalling)))
        if questions and self.recalling:
            scores += torch.where(around_source, _SOURCE_BIAS, 0.0)
        return Batch(view, q, k, scores.softmax(-1), offsets == 0)

    def _choose_queries(self, row: Row, questions: bool) -> Tensor:
        """Tokens of one window, more often a late one.

        With `questions` they are those that predict an answer. After practice, the facts and the rest of the questions
        count too, since practice changed how those are read.
        """
        is_text, answering = row.sources == TEXT, row.sources >= 0
        fitting = is_text
        if questions:
            fitting = ~is_text if self.practised else answering
        places = fitting.nonzero()[:, 0]
        places = places[places >= len(row) // 4]
        middle = places[int(len(places) * self.rng.random() ** 0.7)]
        window = places[(places - middle).abs() <= _WINDOW // 2]
        opens_answer = answering[window] & ~answering[window - 2]  # these two tokens decide which fact is read
        weights = torch.where(opens_answer, _OPENING_WEIGHT, 1.0)
        return torch.tensor(self.rng.choices(window.tolist(), weights.tolist(), k=_QUERIES))
