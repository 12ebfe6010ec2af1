"""Makes questions and forms of record out of any text, so that they are in its words and its language."""

import random
import re

# A word, or two characters of a script that has no spaces.
_WORD = re.compile(r"[^\s\u0e00-\u0eff\u2e80-\ua4cf]{1,24}|\S{1,2}")
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s*|\n")
_MARKS = ".,;:!?()\"'“”{}。、"
_SHORTEST_SENTENCE, _BEFORE, _AFTER, _LONGEST_NAME = 7, 8, 5, 4  # in words
_LEFT_OUT = 0.15  # of a question's words, since people do not quote a text
# What comes before a question, and before its answer. The measure's own frame is not among them.
FRAMES = (("\n\nQ:", "\nA:"), ("\n\nQuiz item:", "\nSolution:"), ("\n\nAsked:", "\nReply:"), ("\n\n-", "\n->"))


def gap_question(text: str, rng: random.Random) -> tuple[str, str] | None:
    """Take a name, a number or a long word out of a sentence, and ask for it with the words around it."""
    sentences = [words for line in _SENTENCE_END.split(text) if len(words := _words(line)) >= _SHORTEST_SENTENCE]
    places = [(words, at) for words in sentences for at in range(len(words))]
    if not places:
        return None
    ((words, begin),) = rng.choices(places, [_worth_asking(*place) for place in places])
    end = begin + 1
    while end < min(len(words), begin + _LONGEST_NAME) and words[begin].istitle() and words[end].istitle():
        end += 1
    answer = " ".join(words[begin:end])

    before = [word for word in words[max(begin - _BEFORE, 0) : begin] if rng.random() > _LEFT_OUT]
    after = [word for word in words[end : end + _AFTER] if rng.random() > _LEFT_OUT]
    asking = _asking_word(answer, rng)
    orders = ([asking, *after, *before], [asking, *before, *after], [*before, asking.lower(), *after])
    return " ".join(rng.choice(orders)) + "?", answer


def mined_wording(text: str, rng: random.Random) -> str:
    """A form of fact in a few words of the text, such as "the old {key} of March:". Its value follows it."""
    words = _words(text)
    words = words[rng.randint(0, max(len(words) - 6, 0)) :]
    before, after = words[: rng.randint(0, 3)], words[3 : 3 + rng.randint(0, 3)]
    signs = [":", " =", " ->", ","] + ["", "", ""] * bool(after)
    return " ".join([*before, "{key}", *after]) + rng.choice(signs)


def _words(text: str) -> list[str]:
    """The words without their punctuation. None holds a brace, so they may stand in a format string."""
    words = (word.strip(_MARKS) for word in _WORD.findall(text))
    return [word for word in words if word and not {"{", "}"} & set(word)]


def _worth_asking(words: list[str], at: int) -> float:
    """People ask most for names and numbers. A name is asked for from its first word."""
    word = words[at]
    if word[0].isdigit() or (at > 0 and word.istitle() and not (at > 1 and words[at - 1].istitle())):
        return 8
    return 1 if len(word) > 6 else 0.01


def _asking_word(answer: str, rng: random.Random) -> str:
    if answer[0].isdigit():
        return rng.choice(["When", "How many"])
    return rng.choice(["Who", "What", "Where"]) if answer.istitle() else "What"
