"""Builds the rows of the recall measure: a text with facts planted in it, and then the questions with their answers."""

import bisect
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hf_longctx.data.encode import Encoder
from hf_longctx.data.synthesis.planting import plant
from hf_longctx.messages import InputError

# Recall training must use none of these words, nor any number of five digits.
WORDINGS = (
    "The locker of {} opens with",
    "The parcel for {} bears the stamp",
    "The raffle ticket held by {} reads",
    "The bicycle that {} rides is engraved with",
)
NAMES = (
    "Abigail Bernard Cecilia Dominic Eleanor Ferdinand Gertrude Horace Isabel Jasper Leonard Matilda "
    "Nicholas Olivia Percy Rosalind Sebastian Theresa Ursula Vincent Winifred Xavier Yvonne Zachary"
)
VALUES = range(10_000, 100_000)

MOST_FACTS = 12
PASSAGES = 4
_LAST = 512  # tokens at the end of the text, whose perplexity shows how well a model reads that far in


class Question(NamedTuple):
    kind: str  # facts or passages
    depth: float  # of what it asks for, from 0 at the beginning of the text to 1 at its end
    answer: range  # the tokens of the row that are scored


class Size(NamedTuple):
    """How much a row asks. Rows of different lengths are comparable if they have the same size."""

    facts: int
    passage: int  # tokens of each passage, of which the first sixth is a cue and is not scored
    last: int

    @classmethod
    def fitting(cls, length: int) -> "Size":
        return cls(max(1, min(MOST_FACTS, length // 160)), max(6, min(48, length // 40)), min(_LAST, length // 4))


@dataclass
class Quiz:
    ids: list[int]
    text: list[int]  # where the tokens of the user's text lie
    questions: list[Question]
    passages: list[range]  # where those that come again first lie


def build_quiz(text: Sequence[int], length: int, size: Size, encoder: Encoder, number: int, seed: int) -> Quiz:
    """A row of exactly `length` tokens, whose haystack is the end of `text`.

    The facts depend on `number` and `seed` alone, so every length is asked the same ones.
    """
    rng, wording = random.Random(f"{seed} {number}"), WORDINGS[number % len(WORDINGS)]
    cues = [f" {wording.format(name)}" for name in rng.sample(NAMES.split(), size.facts)]
    facts = [Fact.of(cue, f" {value}", encoder) for cue, value in zip(cues, rng.sample(VALUES, size.facts))]
    lead, gap = encoder.prompt("", chat=False), encoder.plain("\n\n")
    asking = sum(len(fact.ids) for fact in facts) + len(gap) + PASSAGES * (size.passage + len(gap))
    room = length - len(lead) - asking - sum(len(fact.ids) for fact in facts)
    if room < length // 8:
        raise InputError(f"A row of {length:,} tokens is too short to measure recall on. Choose a greater length.")

    depths = [(index + rng.random()) / size.facts for index in range(size.facts)]
    hay, spans = plant(encoder.run_on(text[-room:]), [fact.ids for fact in facts], depths, encoder)
    planted = set(itertools.chain(*spans))
    places = [index for index in range(len(hay)) if index not in planted]
    ids, questions, passages = lead + hay + gap, [], []
    for index in rng.sample(range(size.facts), size.facts):
        answer = facts[index].answer
        questions.append(Question("facts", depths[index], range(len(ids) + answer.start, len(ids) + answer.stop)))
        ids += facts[index].ids
    for index in rng.sample(range(PASSAGES), PASSAGES):
        depth = (index + rng.random()) / PASSAGES
        begin = _unbroken(places, size.passage, round(depth * (room - size.passage)))
        ids += gap + [hay[place] for place in places[begin : begin + size.passage]]
        questions.append(Question("passages", depth, range(len(ids) - size.passage + size.passage // 6, len(ids))))
        passages.append(range(len(lead) + places[begin], len(lead) + places[begin] + size.passage))
    return Quiz(ids, [len(lead) + place for place in places], questions, passages)


def shortened(quiz: Quiz, length: int) -> Quiz:
    """The same questions in a row of `length` tokens. Of the text, only what lies nearest to the passages is left."""

    def distance(place: int) -> int:
        return min(max(passage.start - place, place - passage[-1]) for passage in quiz.passages)

    dropped = set(sorted(quiz.text, key=distance, reverse=True)[: len(quiz.ids) - length])
    kept = [place for place in range(len(quiz.ids)) if place not in dropped]

    def moved(span: range) -> range:
        return range(bisect.bisect_left(kept, span.start), bisect.bisect_left(kept, span.stop))

    text = [bisect.bisect_left(kept, place) for place in quiz.text if place not in dropped]
    questions = [question._replace(answer=moved(question.answer)) for question in quiz.questions]
    return Quiz([quiz.ids[place] for place in kept], text, questions, [moved(passage) for passage in quiz.passages])


class Fact(NamedTuple):
    ids: list[int]
    answer: range  # the value's tokens

    @classmethod
    def of(cls, cue: str, value: str, encoder: Encoder, end: str = ".") -> "Fact":
        """The sentence is tokenised whole, as a model would meet it."""
        sentence = cue + value + end
        ids, ends = encoder.plain(sentence), [*encoder.begins(sentence)[1:], len(sentence)]
        first = len(cue) + len(value) - len(value.lstrip())  # a space that is a token of its own is no answer
        start = sum(end <= first for end in ends)
        return cls(ids, range(start, 1 + sum(end < len(cue + value) for end in ends)))


def _unbroken(places: list[int], count: int, near: int) -> int:
    """The index nearest to `near` from which `count` places follow each other, with no fact between them."""
    whole = (i for i in range(len(places) - count + 1) if places[i + count - 1] - places[i] == count - 1)
    return min(whole, key=lambda index: abs(index - near), default=near)
