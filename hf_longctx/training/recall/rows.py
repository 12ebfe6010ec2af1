"""Writes the rows that the student learns from.

A long row is text with facts planted in it. At several places it asks for them and repeats passages, because plain text
seldom makes the heads that recall do their work. Those places are spread over the row: if questions came only at its
end, the student would learn to copy whatever it reads there.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hf_longctx.data.synthesis.planting import plant
from hf_longctx.training.recall.facts import FactMaker, Pair
from hf_longctx.training.recall.text import Texts

SHORTEST_TEACHER = 32
SHORT_ROW, LONG_ROWS = 2048, range(1024, 16_384 + 1)  # a greater length is reached by stretching a row's positions
SINKS = 4  # a row's first tokens draw attention wherever they are, so they never move
TEXT, STATED, CUE = -3, -2, -1  # in `Row.sources`: plain text, a planted fact, and a question apart from its answer

_QUESTION_DEPTHS = ((0.45, 0.62, 0.76, 0.88, 1.0), (0.53, 0.69, 0.82, 0.93))
_FACTS, _PASSAGE, _PASSAGE_CUE, _TOKENS_PER_PASSAGE = 12, 20, 3, 1024


@dataclass
class Row:
    """The student's keys and values are kept by layer, (1, tokens, heads · d), before any mixing, norm or RoPE."""

    ids: list[int]
    sources: Tensor  # for each token, where the next one is copied from, or else TEXT, STATED or CUE
    keys: dict[int, Tensor] = field(default_factory=dict)
    values: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def plain(cls, ids: list[int]) -> "Row":
        return cls(ids, torch.full((len(ids),), TEXT))

    @property
    def is_long(self) -> bool:
        """Only long rows have questions."""
        return bool((self.sources != TEXT).any())

    def __len__(self) -> int:
        return len(self.ids)


@dataclass
class Rows:
    long: list[Row]
    short: list[Row]  # within the teacher's length


class RowWriter:
    """Half of its rows are the user's text. The others are the model's own, which holds the model on other subjects."""

    def __init__(self, texts: Texts, own_texts: Sequence[list[int]], facts: FactMaker, rng: random.Random) -> None:
        self.texts, self.own_texts, self.facts, self.rng = texts, own_texts, facts, rng
        self.lead = facts.encoder.prompt("", chat=False)  # the start token, if the tokenizer adds one

    def write(self, teacher_length: int, length: int, short_rows: int) -> Rows:
        length, short = min(max(length, LONG_ROWS[0]), LONG_ROWS[-1]), min(teacher_length, SHORT_ROW)
        long_rows = [self._long(length, own, depths) for own, depths in zip((False, True), _QUESTION_DEPTHS)]
        plain = [self._text(short - len(self.lead), own=number % 2 == 1) for number in range(short_rows)]
        return Rows(long_rows, [Row.plain(self.lead + text) for text in plain])

    def _text(self, count: int, own: bool) -> list[int]:
        if not own:
            return self.texts.draw(count, self.rng)
        tokens = [token for text in self.rng.sample(self.own_texts, len(self.own_texts)) for token in text][:count]
        return tokens + self.texts.draw(count - len(tokens), self.rng)

    def _long(self, length: int, own: bool, depths: Sequence[float]) -> Row:
        rng, passages = self.rng, length // _TOKENS_PER_PASSAGE
        needles, places = list[list[int]](), list[float]()
        asked = list[tuple[Pair, int, int]]()  # a fact, and the numbers of its statement and its question
        blanks = list[int]()  # the numbers of the passages
        for depth in depths:
            facts = self.facts.group(_FACTS, most_tokens=length // 16)
            first = len(needles)
            needles += [fact.statement.ids for fact in facts]
            places += [rng.uniform(0.01, depth - 0.04) for _ in facts]
            for stated, fact in rng.sample(list(enumerate(facts, first)), len(facts)):
                asked.append((fact, stated, len(needles)))
                needles.append(fact.question.ids)
            blanks += range(len(needles), len(needles) + passages)
            needles += [[0] * _PASSAGE] * passages  # filled in below, once the row is known
            places += [depth] * (len(needles) - len(places))

        text = self._text(length - len(self.lead) - sum(map(len, needles)), own)
        ids, spans = plant(self.facts.encoder.run_on(text), needles, places, self.facts.encoder)
        row, begins = Row.plain(self.lead + ids), [len(self.lead) + span.start for span in spans]
        for fact, stated, number in asked:
            row.sources[begins[stated] : begins[stated] + len(needles[stated])] = STATED
            row.sources[begins[number] : begins[number] + len(needles[number])] = CUE
            for place, source in zip(fact.question.answer, fact.statement.answer):
                row.sources[begins[number] + place - 1] = begins[stated] + source
        for number in blanks:
            _repeat_passage(row, begins[number], rng)
        return row


def text_stretches(row: Row, size: int) -> list[int]:
    """Where each stretch of `size` tokens begins that holds no question and no sink."""
    is_text = (row.sources < CUE).unfold(0, size, 1).all(1)
    return [begin for begin in is_text.nonzero()[:, 0].tolist() if begin >= SINKS]


def _repeat_passage(row: Row, begin: int, rng: random.Random) -> None:
    source = rng.choice([earlier for earlier in text_stretches(row, _PASSAGE) if earlier + _PASSAGE <= begin])
    end = begin + _PASSAGE
    row.ids[begin:end] = row.ids[source : source + _PASSAGE]
    row.sources[begin:end] = CUE
    row.sources[begin + _PASSAGE_CUE - 1 : end - 1] = torch.arange(source + _PASSAGE_CUE, source + _PASSAGE)
