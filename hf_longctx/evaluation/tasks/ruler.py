"""Makes the puzzles of the passkey task and of RULER's generated tasks (Hsieh et al., 2024), in our own wording."""

import random
import statistics
import string
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from hf_longctx.evaluation.quiz.question import Problem, Question
from hf_longctx.evaluation.tasks.words import ADJECTIVES, NOUNS
from hf_longctx.inference.reader import Answered

Haystack = Callable[[int], str]  # makes a text of about that many entries
_NOISE = " The morning is mild. A road runs east. The wind moves the leaves. Some birds sing. The day goes on."
_DOTS = "..."


@dataclass(frozen=True)
class Needle(Question):
    """Scored as in RULER: by the share of the answers that occur anywhere in the output."""

    def score(self, answer: Answered) -> float:
        return statistics.fmean(right.lower() in answer.text.lower() for right in self.answers)


@dataclass(frozen=True)
class Puzzle:
    instruction: str
    needles: list[str]  # the first lies at the depth asked for, and the others anywhere
    question: str
    lead_in: str
    answers: list[str]
    haystack: Haystack | Literal["noise", "prose"] = "prose"

    def problem(self, new_tokens: int) -> Problem:
        question = Needle(self.question, self.lead_in, self.answers, [], new_tokens=new_tokens)
        return Problem([f" {needle}" for needle in self.needles], [question])

    def after_example(self, example: "Puzzle", text: str) -> "Puzzle":
        """This puzzle with a worked one before it, whose whole text is given."""
        answer = f"{example.lead_in} {', '.join(example.answers)}"
        worked = f"{example.instruction}\n\n{text.strip()}\n\nQuestion: {example.question}\nAnswer: {answer}"
        return replace(self, instruction=f"{worked}\n\n{self.instruction}")


@dataclass(frozen=True)
class Task:
    make: Callable[[random.Random], Puzzle]
    max_new_tokens: int
    has_depth: bool = True


def noise(count: int) -> str:
    return _NOISE * count


def _name(rng: random.Random) -> str:
    return f"{rng.choice(ADJECTIVES)}-{rng.choice(NOUNS)}"


def _number(rng: random.Random) -> str:
    return str(rng.randrange(10**6, 10**7))


def _uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _word(rng: random.Random) -> str:
    """Make up a word. All have one length, so that none is part of another."""
    return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3))


def _distinct(draw: Callable[[], str], count: int) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[draw()] = None
    return list(found)


def _passkey(rng: random.Random) -> Puzzle:
    key = str(rng.randrange(10**4, 10**5))
    needle = f"The pass key is the number {key}. Keep it in mind: {key} is the pass key."
    instruction = "A pass key is hidden in the text below. Find it, for you will be asked for it."
    # After "The pass key is" alone, a small base model describes the key even where it can see it.
    return Puzzle(instruction, [needle], "What is the pass key?", "The pass key is the number", [key], "noise")


def _needles(
    rng: random.Random,
    keys: int = 1,
    values: int = 1,
    asked: int = 1,
    key: Callable[[random.Random], str] = _name,
    value: Callable[[random.Random], str] = _number,
    among: Literal["noise", "prose", "needles"] = "prose",
) -> Puzzle:
    """Hide `values` codes for each of the `keys`, and ask about `asked` keys."""
    names = _distinct(partial(key, rng), keys)
    facts = list(zip((name for name in names for _ in range(values)), _distinct(partial(value, rng), keys * values)))
    answers = [code for name, code in facts if name in names[:asked]]
    sentence, topic = "The secret code for {} is {}.", ", ".join(names[:asked])
    noun, verb = ("code", "is") if len(answers) == 1 else ("codes", "are")

    def crowd(count: int) -> str:
        others = ((key(rng), value(rng)) for _ in range(count))
        return "".join(f" {sentence.format(name, code)}" for name, code in others if name not in names)

    return Puzzle(
        "Secret codes are hidden in the text below. Find them, for you will be asked about them.",
        [sentence.format(*fact) for fact in facts],
        f"What {verb} the secret {noun} for {topic}?",
        f"The secret {noun} for {topic} {verb}",
        answers,
        crowd if among == "needles" else among,
    )


def _variables(rng: random.Random) -> Puzzle:
    names = _distinct(lambda: "".join(rng.choices(string.ascii_uppercase, k=5)), 10)
    values = rng.sample(range(10**4, 10**5), 2)
    example, puzzle = _assignments(names[:5], values[0]), _assignments(names[5:], values[1])
    return puzzle.after_example(example, " ".join(example.needles))


def _assignments(names: list[str], value: int) -> Puzzle:
    return Puzzle(
        "Variables are assigned in the text below. Follow the assignments.",
        [f"Let {name} = {source}." for name, source in zip(names, [str(value), *names])],
        f"Which variables have the value {value}?",
        f"The 5 variables that have the value {value} are:",
        names,
        "noise",
    )


def _common_words(rng: random.Random) -> Puzzle:
    """Ten words occur 30 times and the others 3 times. In a short list both are rarer."""
    words = _distinct(partial(_word, rng), 20)

    def listing(common: list[str], count: int) -> str:
        often = max(min(count // 14, 30), 2)
        seldom = max(often // 10, 1)
        entries = common * often + _other_words(rng, words, (count - 10 * often) // seldom) * seldom
        return "".join(f" {n}. {word}" for n, word in enumerate(rng.sample(entries, len(entries)), 1))

    instruction = "Below is a numbered list of made-up words. Some of them occur more often than the others."
    question, lead_in = "Which 10 words occur most often?", "The 10 most frequent words are:"
    example = Puzzle(instruction, [], question, lead_in, words[:10])
    puzzle = Puzzle(instruction, [], question, lead_in, words[10:], partial(listing, words[10:]))
    return puzzle.after_example(example, listing(words[:10], 30))


def _frequent_words(rng: random.Random) -> Puzzle:
    """Words occur by Zipf's law with the exponent 2. The first rank is dots, and ranks 2 to 4 are asked for."""
    answers = _distinct(partial(_word, rng), 3)

    def coded(count: int) -> str:
        count = max(count, 54)  # in a shorter text, rank 4 would not outnumber rank 5
        counts = [int(0.6 * count / rank**2) for rank in range(1, int(count**0.5))]
        words = [_DOTS, *answers, *_other_words(rng, answers, len(counts))]
        entries = [word for word, times in zip(words, counts) for _ in range(times)]
        return "".join(f" {word}" for word in rng.sample(entries, len(entries)))

    instruction = "Below is a text of made-up words and dots. Count the words, and ignore the dots."
    return Puzzle(instruction, [], "Which 3 words occur most often?", "The 3 most frequent words are:", answers, coded)


def _other_words(rng: random.Random, taken: list[str], count: int) -> list[str]:
    drawn = _distinct(partial(_word, rng), min(max(count, 0), 100_000) + len(taken))
    return [word for word in drawn if word not in taken][: max(count, 0)]


TASKS = {
    "passkey": Task(_passkey, 12),
    "niah_single_1": Task(partial(_needles, among="noise"), 16),
    "niah_single": Task(_needles, 16),
    "niah_single_3": Task(partial(_needles, value=_uuid), 48),
    "niah_multikey": Task(partial(_needles, keys=4), 16),
    "niah_multikey_2": Task(partial(_needles, among="needles"), 16),
    "niah_multikey_3": Task(partial(_needles, among="needles", key=_uuid, value=_uuid), 48),
    "niah_multivalue": Task(partial(_needles, values=4), 64),
    "niah_multiquery": Task(partial(_needles, keys=4, asked=4), 96),
    "vt": Task(_variables, 48, has_depth=False),
    "cwe": Task(_common_words, 96, has_depth=False),
    "fwe": Task(_frequent_words, 48, has_depth=False),
}
