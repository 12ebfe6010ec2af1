"""What a task makes: some sources to plant in a text, and questions about them."""

import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.quiz.scoring import contains
from hf_longctx.inference.queries import Query
from hf_longctx.inference.reader import Answered

_SLACK = 3  # tokens that the model may write beyond each right answer


@dataclass(frozen=True)
class Question:
    """A question that the model answers by writing. It scores the share of the answers that its first line holds."""

    text: str
    lead_in: str  # begins the answer, so that a base model goes on with it and a chat model comes to the point
    answers: Sequence[str]
    sources: Sequence[int]  # the numbers of those that it is about
    bare: bool = False  # a base model gets the lead-in alone
    chance: float = 0  # the score of picking at random among the sources' values
    new_tokens: int | None = None

    def query(self, encoder: Encoder, chat: bool) -> Query:
        needed = sum(len(encoder.plain(f" {answer}")) + _SLACK for answer in self.answers)
        return Query(self.prompt(encoder, chat), self.new_tokens or needed)

    def prompt(self, encoder: Encoder, chat: bool) -> list[int]:
        """The tokens that follow the row."""
        if chat:
            return encoder.frame("", f"\n\n{self.text}", chat, self.lead_in)[1]
        asked = self.lead_in if self.bare else f"Question: {self.text}\nAnswer: {self.lead_in}"
        return encoder.plain(f"\n\n{asked.rstrip()}")

    def score(self, answer: Answered) -> float:
        """From 0 to 1."""
        return statistics.fmean(contains(first_line(answer.text), right) for right in self.answers)


class Problem(NamedTuple):
    sources: list[str]  # each with the white space that sets it off from the text
    questions: list[Question]


@dataclass(frozen=True)
class Material:
    """What a kind makes its problem from."""

    rng: random.Random
    count: int  # of sources that are alike
    names: Iterator[str]  # of people, none of whom another problem of the row speaks of
    text: list[int]  # the row's, whose beginning makes way for the sources
    encoder: Encoder

    def people(self, count: int) -> list[str]:
        return [next(self.names) for _ in range(count)]


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
