"""Practice: the student runs on a few hundred tokens of a row, and attends to the keys that matching left there.

What is near or asked about is there in full. The rest is a sample of keys, each weighted by the number that it stands
for. So a step costs the same at any length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.training.recall.facts import Pair
from hf_longctx.training.recall.matching import far_bias
from hf_longctx.training.recall.reading import SLOT, read, sample_keys, stretched
from hf_longctx.training.recall.rows import SINKS, Row, Rows, text_stretches
from hf_longctx.training.recall.student import Student

_FAR_KEYS = {False: 640, True: 3000}  # by whether the layer recalls
_NEAR, _LEAD_IN = 192, 24  # stored tokens that are all there before the last piece, and before any other
_PASSAGES, _PASSAGE, _PASSAGE_CUE = 4, 28, 5
_HELD = 64  # tokens of each stretch of text on which the student is held to the teacher


class Piece(NamedTuple):
    """Tokens that the model runs on. They take the place of the row's own from `begin` on."""

    begin: int
    ids: list[int]

    @property
    def span(self) -> range:
        return range(self.begin, self.begin + len(self.ids))


class Scene:
    """Pieces in a row, and the row's stored tokens that they see. Those in `asked` are certain to be among them."""

    def __init__(self, student: Student, row: Row, pieces: list[Piece], asked: Sequence[range] = ()) -> None:
        self.row, self.pieces = row, pieces
        own, near = torch.tensor([place for piece in pieces for place in piece.span]), pieces[-1].begin - _NEAR
        self.size = len(own)
        whole = [range(near, pieces[-1].begin), *(range(p.begin - _LEAD_IN, p.begin) for p in pieces), *asked]
        stretch = student.draw_stretch(row) if row.is_long else 1.0
        self.stored, self.views = {}, {}
        for recalling, count in _FAR_KEYS.items():
            keys, weights = sample_keys(pieces[-1].span.stop, whole, count, stretch, student.rng)
            kept = ~torch.isin(keys, own)
            places = stretched(torch.cat([keys[kept], own]), near, stretch)
            self.stored[recalling] = keys[kept].to(student.model.device)
            weights = torch.cat([weights[kept], torch.ones(len(own))])
            self.views[recalling] = student.view(places[-len(own) :], places, weights)


class Episode:
    """What one step reads: questions late in a long row, text late in one, and text in two short ones."""

    def __init__(self, student: Student, rows: Rows, facts: Sequence[Pair]) -> None:
        self.student, rng = student, student.rng
        self.quiz, self.answers = _quiz(student, rng.choice(rows.long), facts)
        self.texts = [_text(student, row) for row in (rng.choice(rows.long), *rng.choices(rows.short, k=2))]

    def losses(self) -> dict[str, Tensor]:
        """The cross-entropy of each kind of answer, and the KL divergence from the teacher on the texts."""
        head = self.student.model.lm_head
        asked, *held = hidden_states(self.student, [self.quiz, *self.texts])
        with torch.no_grad():
            wanted = head(torch.cat(hidden_states(self.student, self.texts, teacher=True))).float().log_softmax(1)
        ids = torch.tensor([token for piece in self.quiz.pieces for token in piece.ids], device=asked.device)
        places = ids.new_tensor([*self.answers["facts"], *self.answers["passages"]])
        found = head(torch.cat([asked[places - 1], *held])).float().log_softmax(1)
        missed = F.nll_loss(found[: len(places)], ids[places], reduction="none")
        diverged = F.kl_div(found[len(places) :], wanted, reduction="none", log_target=True).sum(1)
        facts, far = len(self.answers["facts"]), self.texts[0].size
        parts = {"facts": missed[:facts], "passages": missed[facts:], "far_text": diverged[:far]}
        return {name: part.mean() for name, part in (parts | {"short_text": diverged[far:]}).items()}


def hidden_states(student: Student, scenes: Sequence[Scene], teacher: bool = False) -> tuple[Tensor, ...]:
    """The last hidden states of each scene's pieces, from one pass of the student or of the teacher."""
    sizes = [scene.size for scene in scenes]

    def attend_in(scene: Scene, layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        index, recalling = layer.layer_idx, layer.layer_idx in student.recalling
        stored, view = scene.stored[recalling], scene.views[recalling]
        k = torch.cat([scene.row.keys[index].index_select(1, stored), k], 1)
        v = torch.cat([scene.row.values[index].index_select(1, stored), v], 1)
        if teacher:
            return view.teacher_attend(layer, q, k, v, far_bias(recalling))
        return view.attend(layer, q, k, v, student.mixings[index])

    def attend(layer: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = zip(scenes, q.split(sizes, 1), k.split(sizes, 1), v.split(sizes, 1))
        return torch.cat([attend_in(scene, layer, *projected) for scene, *projected in parts], 1)

    return read(student.model, [piece.ids for scene in scenes for piece in scene.pieces], attend).split(sizes)


def _text(student: Student, row: Row) -> Scene:
    """A stretch of the row's own text. In a long row it lies where questions do."""
    size = min(_HELD, len(row) // 2)
    begins = text_stretches(row, size)
    late = 1 - student.rng.random() ** 2 / 2 if row.is_long else student.rng.random() ** 0.6
    begin = begins[min(int(late * len(begins)), len(begins) - 1)]
    return Scene(student, row, [Piece(begin, row.ids[begin : begin + size])])


def _quiz(student: Student, row: Row, facts: Sequence[Pair]) -> tuple[Scene, dict[str, list[int]]]:
    """Plant the facts, ask for them and repeat some passages. Also returns the places of the answers, by kind."""
    rng = student.rng
    end = round(len(row) * (1 - rng.random() ** 3 / 2))
    begin = end - sum(len(fact.question.ids) for fact in facts) - _PASSAGES * _PASSAGE
    free = [b for b in text_stretches(row, SLOT - SINKS) if b % SLOT == SINKS and b + SLOT <= max(begin, 3 * SLOT)]
    slots = rng.sample(free, min(len(free), len(facts) + _PASSAGES))
    passages = [range(slot, slot + _PASSAGE) for slot in slots[: max(len(slots) - len(facts), 1)]]
    planted = list(zip(slots[len(passages) :], facts))
    pieces = [Piece(slot + rng.randrange(SLOT // 2), fact.statement.ids) for slot, fact in planted]

    ids, answers = list[int](), {"facts": list[int](), "passages": list[int]()}
    before = sum(len(piece.ids) for piece in pieces)
    for _, (_, question) in rng.sample(planted, len(planted)):
        answers["facts"] += [before + len(ids) + place for place in question.answer]
        ids += question.ids
    for passage in passages:
        answers["passages"] += range(before + len(ids) + _PASSAGE_CUE, before + len(ids) + len(passage))
        ids += row.ids[passage.start : passage.stop]
    return Scene(student, row, [*pieces, Piece(end - len(ids), ids)], passages), answers
