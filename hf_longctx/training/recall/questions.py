"""Makes questions and forms of record out of any text, so that they are in its words and its language."""

import random
import re
from typing import NamedTuple

# A word, or two characters of a script that has no spaces.
_WORD = re.compile(r"[^\s\u0e00-\u0eff\u2e80-\ua4cf]{1,24}|\S{1,2}")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=。)|\n")
_MARKS = ".,;:!?()\"'“”{}。、"
_SHORTEST_SENTENCE, _BEFORE, _AFTER, _LONGEST_NAME, _LONG_WORD = 7, 7, 4, 4, 7
_LEFT_OUT = 0.15  # of a question's words, since people do not quote a text
# What comes before a question, and before its answer. The measure's own frame is not among them.
FRAMES = (("\n\nQ:", "\nA:"), ("\n\nQuiz item:", "\nSolution:"), ("\n\nAsked:", "\nReply:"), ("\n\n-", "\n->"))


class Gap(NamedTuple):
    """Some words of a sentence that can be asked for."""

    sentence: int
    before: list[str]
    answer: str
    after: list[str]
    worth: float


def gaps_in(text: str) -> list[Gap]:
    """All that can be asked for in a text. People ask most for names and numbers."""
    gaps = []
    for sentence, words in enumerate(map(_WORD.findall, _SENTENCE_END.split(text))):
        if len(words) < _SHORTEST_SENTENCE:
            continue
        begin = 0
        while begin < len(words):
            end = _end_of_name(words, begin)
            answer = " ".join(words[begin:end]).strip(_MARKS)
            if answer and end > 1:  # a sentence's first word has a capital whatever it is
                gaps.append(Gap(sentence, _bare(words[:begin]), answer, _bare(words[end:]), _worth(answer)))
            begin = end
    return gaps


def gap_questions(gaps: list[Gap], count: int, rng: random.Random) -> list[tuple[str, str]]:
    """Up to `count` questions with their answers. Each asks for a gap with the words around it.

    No two are about one sentence, since the first would give away the answer to the second.
    """
    questions: list[tuple[str, str]] = []
    while gaps and len(questions) < count:
        (gap,) = rng.choices(gaps, [gap.worth for gap in gaps])
        gaps = [other for other in gaps if other.sentence != gap.sentence and other.answer != gap.answer]
        questions.append((_question(gap, rng), gap.answer))
    return questions


def mined_wording(text: str, rng: random.Random) -> str:
    """A form of fact in a few words of the text, such as "the old {key} of March:". Its value follows it."""
    words = _bare(_WORD.findall(text))
    words = words[rng.randint(0, max(len(words) - 6, 0)) :]
    before, after = words[: rng.randint(0, 3)], words[3 : 3 + rng.randint(0, 3)]
    signs = [":", " =", " ->", ","] + ["", "", ""] * bool(after)
    return " ".join([*before, "{key}", *after]) + rng.choice(signs)


def _question(gap: Gap, rng: random.Random) -> str:
    before = [word for word in gap.before[-_BEFORE:] if rng.random() > _LEFT_OUT]
    after = [word for word in gap.after[:_AFTER] if rng.random() > _LEFT_OUT]
    asking = _asking_word(gap, rng)
    if len(gap.before) < 3:  # the answer is the sentence's subject
        return " ".join([asking, *(word for word in gap.after[:_BEFORE] if rng.random() > _LEFT_OUT)]) + "?"
    orders = ([asking, *after, *before], [asking, *before, *after], [asking, *before], [*before, asking.lower()])
    return " ".join(rng.choice(orders)) + "?"


def _bare(words: list[str]) -> list[str]:
    """The words without their punctuation. None holds a brace, so they may stand in a format string."""
    stripped = (word.strip(_MARKS) for word in words)
    return [word for word in stripped if word and not {"{", "}"} & set(word)]


def _end_of_name(words: list[str], begin: int) -> int:
    """Where the name that begins at a word ends. Any other word stands alone."""
    end, last = begin + 1, min(len(words), begin + _LONGEST_NAME)
    while end < last and words[end - 1].istitle() and words[end - 1][-1] not in _MARKS and words[end].istitle():
        end += 1
    return end


def _worth(answer: str) -> float:
    if answer[0].isdigit() or (answer.istitle() and len(answer) > 2):
        return 8
    return 1 if len(answer) >= _LONG_WORD and answer.isalpha() else 0.01


def _asking_word(gap: Gap, rng: random.Random) -> str:
    if gap.answer[0].isdigit():
        return "When" if re.fullmatch(r"[12]\d{3}s?", gap.answer) else "How many"
    return rng.choice(["Who", "What", "Which", "Where"]) if gap.answer.istitle() else "What"
