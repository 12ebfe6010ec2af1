"""Makes up facts to train on. They share no wording, name or value with the measure."""

import math
import random
import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.tasks.words import RESERVED

# How a fact is stated, and another way to ask for it. `topic` is one word for all the facts of a group.
WORDINGS = (
    ("{key}'s {topic} is", "Tell me {key}'s {topic}. Sure: {key}'s {topic} is"),
    ("A {topic} assigned to {key} is", "As noted above, a {topic} assigned to {key} is"),
    ("In our records, {key} has {topic}", "We saw earlier how {key} has {topic}"),
    ("Remember: {key} was given {topic}", "Which {topic} was {key} given? {key} was given {topic}"),
    ("{key} lives at {topic}", "Q: Where does {key} live? A: {key} lives at {topic}"),
    ("Our {topic} in {key} is called", "They say our {topic} in {key} is called"),
    ("Last year {key} chose as a {topic}", "As a {topic}, {key} chose"),
    ("{topic} on {key}:", "{topic} on {key} ="),
    ("Everyone knows {key} keeps a {topic} marked", "{key} keeps a {topic} marked"),
    ("To reach {key}, dial", "You can reach {key} if you dial"),
    ("One {topic} belonging to {key} was listed as", "{key}'s {topic} was listed as"),
    ("According to {key}, its {topic} equals", "Its {topic}, according to {key}, equals"),
)
_COMMON_TOKENS = 20_000  # words are drawn from this many of the vocabulary's first tokens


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


class Pair(NamedTuple):
    statement: Fact
    question: Fact


class FactMaker:
    """Draws words from the tokenizer's vocabulary, so there is no list to learn by heart."""

    def __init__(
        self, encoder: Encoder, rng: random.Random, number_share: float = 0.9, digits: Sequence[int] = (3, 4, 4, 6)
    ) -> None:
        """In `number_share` of the groups the values are numbers, with one of these counts of `digits`."""
        self.encoder = encoder
        self.rng = rng
        self.number_share = number_share
        self.digits = digits
        tokens = encoder.tokenizer.batch_decode([[token] for token in range(min(encoder.size, _COMMON_TOKENS))])
        words = [token.strip() for token in tokens if re.fullmatch(r" ?[^\W\d_]{4,}", token)]
        whole = {token[1:] for token in tokens if token.startswith(" ")}  # others may be parts of words
        words = [word for word in dict.fromkeys(words) if word.lower() not in RESERVED and (word in whole or not whole)]
        self.nouns = [word for word in words if word.islower()]
        self.names = [word for word in words if word.istitle()]

    def name(self) -> str:
        return self._word(self.names)

    def group(self, count: int, most_tokens: float = math.inf, wording: tuple[str, str] | None = None) -> list[Pair]:
        """Up to `count` facts in one wording, which only their keys tell apart. One is kept however long it is."""
        rng, topic = self.rng, self._word(self.nouns)
        stated, asked = wording or rng.choice(WORDINGS)
        asked = asked if rng.random() < 0.15 else stated
        keys, values = self._key_kind(), self._value_kind()
        before = rng.choice([" ", " ", "\n"])
        pairs = []
        for key in dict.fromkeys(keys() for _ in range(count)):
            cues, value = (" " + stated, before + asked), f" {values()}"
            pairs.append(Pair(*(Fact.of(cue.format(key=key, topic=topic), value, self.encoder) for cue in cues)))
        while len(pairs) > 1 and sum(len(fact.ids) for pair in pairs for fact in pair) > most_tokens:
            pairs.pop()
        return pairs

    def _key_kind(self) -> Callable[[], str]:
        return self.rng.choice(
            [
                lambda: self._word(self.names),
                lambda: self._word(self.names),
                lambda: self._word(self.nouns),
                lambda: self._word(self.nouns),
                lambda: self._word([]).title(),
                lambda: f"{self._word(self.names)} {self._word(self.names)}",
                lambda: f"{self._word(self.nouns)} {self._word(self.nouns)}",
            ]
        )

    def _value_kind(self) -> Callable[[], str]:
        rng, digits = self.rng, self.rng.choice(self.digits)
        if rng.random() < self.number_share:
            return lambda: str(rng.randrange(10 ** (digits - 1), 10**digits))
        return rng.choice(
            [
                lambda: self._word(self.names),
                lambda: self._word(self.nouns),
                lambda: "".join(rng.choices(string.ascii_uppercase + string.digits, k=4)),
            ]
        )

    def _word(self, words: list[str]) -> str:
        """One of `words`, or a made-up one if the vocabulary has too few."""
        if len(words) >= 100:
            return self.rng.choice(words)
        return "".join(self.rng.choice("bdghklmnprstw") + self.rng.choice("aeiou") for _ in range(3))
