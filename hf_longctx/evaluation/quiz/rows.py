"""Lays sources and text out as a row of an exact length, asks its questions, and scores the answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict

from hf_longctx.data.encode import Encoder
from hf_longctx.data.synthesis.planting import plant
from hf_longctx.evaluation.quiz.question import Problem, Question, first_line
from hf_longctx.inference.queries import Query
from hf_longctx.inference.reader import Reader
from hf_longctx.messages import InputError

_FLOOR_TEXT = 64  # tokens


class Source(NamedTuple):
    ids: list[int]
    depth: float  # from 0 at the beginning of the text to 1 at its end


class Asked(NamedTuple):
    kind: str
    depth: float  # of the furthest source that it needs
    question: Question


class Scored(TypedDict):
    row: int
    kind: str
    depth: float
    score: float  # a percentage
    answers: list[str]
    given: str


@dataclass
class Row:
    """At every length it has the same sources at the same depths, and its text ends with the same tokens."""

    text: list[int]
    sources: list[Source] = field(default_factory=list)
    asked: list[Asked] = field(default_factory=list)
    instruction: str = ""  # before the text
    examples: str = ""  # after it
    sequel: list[int] = field(default_factory=list)  # how the text goes on, which gives the perplexity that far in
    breaks: list[int] | None = None  # the only places for sources, counted from the text's end
    spread: int | None = None  # the sources lie within this many of the text's last tokens

    def add(self, kind: str, problem: Problem, depths: Sequence[float], encoder: Encoder) -> None:
        self.sources += map(Source, encoder.plain_texts(problem.sources) if problem.sources else [], depths)
        for question in problem.questions:
            self.asked.append(Asked(kind, min((depths[number] for number in question.sources), default=0), question))

    def without_sources(self) -> "Row":
        """The row that gives each question's floor. It has a little text, so that only the sources are missing."""
        return replace(self, text=self.text[-_FLOOR_TEXT:], sources=[], sequel=[])

    def queries(self, encoder: Encoder, chat: bool) -> list[Query]:
        """One for each question, and then any for the sequel."""
        queries = [asked.question.query(encoder, chat) for asked in self.asked]
        return [*queries, Query(self.sequel, scored=len(self.sequel) - 1)] if self.sequel else queries

    def room(self, length: int, encoder: Encoder, chat: bool) -> int:
        """The tokens of text that fit, if the row and its longest query are to take `length`."""
        head, examples = self._frame(encoder, chat)
        longest = max((query.size for query in self.queries(encoder, chat)), default=0)
        return length - len(head) - len(examples) - longest - sum(len(source.ids) for source in self.sources)

    def lay_out(self, length: int | None, encoder: Encoder, chat: bool) -> list[int]:
        """The tokens that precede the queries. With no length, they hold all of the text."""
        room = len(self.text) if length is None else self.room(length, encoder, chat)
        if room < 0:
            raise InputError(f"A row of {length:,} tokens is too short for this task. Choose a greater length.")
        hay = self.text[max(len(self.text) - room, 0) :]
        spread = 1 if self.spread is None or self.spread >= len(hay) else self.spread / len(hay)
        depths = [1 - (1 - source.depth) * spread for source in self.sources]
        edges = None if self.breaks is None else [len(hay) - back for back in self.breaks if back <= len(hay)]
        planted, _ = plant(hay, [source.ids for source in self.sources], depths, encoder, edges)
        head, examples = self._frame(encoder, chat)
        return head + planted + examples

    def _frame(self, encoder: Encoder, chat: bool) -> tuple[list[int], list[int]]:
        return encoder.frame(self.instruction, "", chat, "")[0], encoder.plain(self.examples)


class Marked(NamedTuple):
    """How a model did on one row."""

    results: list[Scored]
    sequel_losses: Sequence[float]


def put(reader: Reader, row: Row, length: int | None, number: int = 0) -> Marked:
    """Have the model read the row once at this length, and answer each of its questions alone."""
    ids, queries = row.lay_out(length, reader.encoder, reader.chat), row.queries(reader.encoder, reader.chat)
    answers = reader.ask(ids, queries)
    results = [
        Scored(
            row=number,
            kind=kind,
            depth=depth,
            score=100 * question.score(answer),
            answers=list(question.answers),
            given=answer.text if question.new_tokens else first_line(answer.text),
        )
        for (kind, depth, question), answer in zip(row.asked, answers)
    ]
    return Marked(results, answers[-1].losses if row.sequel else [])
