"""Asks a model for a question about a passage, and keeps it only if the passage holds its answer."""

import re
import string
from typing import NamedTuple

from hf_longctx.data.chats.turns import SURROGATE
from hf_longctx.data.words import occurs, word_count, words

DROPPED = {
    "no_reply": "were empty or failed",
    "cut_off": "were cut off",
    "malformed": "held no question and answer",
    "ungrounded": "had an answer that is not a short quotation from the passage",
    "useless": "gave their answer away, asked for yes or no, or spoke of the passage",
    "repeated": "repeated a question",
}
_TASK = (
    "Write one question about each passage, and its answer. Ask for a name, a number, a place, a time or a thing. "
    "The question must make sense without the passage. The answer must be a few words copied exactly from the "
    "passage. Write both in the language of the passage."
)
_EXAMPLES = (  # small models follow these better than they follow the task
    (
        "The ferry to Skarne ran twice a day until the storm of 1904 carried off the pier. After that the islanders "
        "rowed across, and the post was left with the miller.",
        "Question: What did the storm of 1904 carry off?\nAnswer: the pier",
    ),
    (
        '"I shall not wait any longer," said Odile. She took her coat from the hook, gave the key of the shop to '
        "her cousin Bram, and went out into the rain.",
        "Question: To whom did Odile give the key of the shop?\nAnswer: her cousin Bram",
    ),
    (
        "Before you open the housing, let the pump cool. The filter must be changed every six weeks, and the seal "
        "whenever it shows cracks.",
        "Question: How often must the pump's filter be changed?\nAnswer: every six weeks",
    ),
)
_QUESTION, _ANSWER = (re.compile(rf"{label}\**[:\uff1a]", re.IGNORECASE) for label in ("Question", "Answer"))
_PADDING = "*\u3000" + string.whitespace
_MARKS = '"“”*`'  # that a writer puts around its answer
_MOST_WORDS = 16  # in an answer


class Pair(NamedTuple):
    question: str
    answer: str


def request_for(passage: str, instruction: str | None = None) -> list[str]:
    """Return a chat that asks for a question, as the turns of the user and the writer. The passage comes last."""
    said = [text for example, reply in _EXAMPLES for text in (f"Passage: {example}", reply)]
    said[0] = f"{_TASK} {instruction or ''}".rstrip() + f"\n\n{said[0]}"
    return [*said, f"Passage: {' '.join(passage.split())}"]


def grounded_pair(reply: str | None, passage: str) -> Pair | str:
    """Return the question and the answer of a writer's reply, or else the key in `DROPPED` that says why not."""
    if reply is None:
        return "cut_off"
    if not reply.strip():
        return "no_reply"
    if not (pair := _pair_in(reply)) or _has_broken_characters("".join(pair), passage):
        return "malformed"
    question, answer = pair
    if not 0 < word_count(answer) <= _MOST_WORDS or not occurs(answer, passage):
        return "ungrounded"
    if occurs(answer, question) or words(answer) in (["yes"], ["no"]) or occurs("passage", question):
        return "useless"
    return pair


def _pair_in(reply: str) -> Pair | None:
    """Find the first question and its answer, each of one line, outside the writer's reasoning."""
    text = reply.rpartition("</think>")[2].partition("<think>")[0]
    asked = _QUESTION.search(text)
    if not asked or not (answered := _ANSWER.search(text, asked.end())):
        return None
    question = text[asked.end() : answered.start()].strip(_PADDING)
    answer = text[answered.end() :].lstrip(_PADDING).partition("\n")[0].strip()
    if not question or not answer or "\n" in question:
        return None
    return Pair(question, answer.lstrip(_MARKS).rstrip(f"{_MARKS}.,;。।"))


def _has_broken_characters(text: str, passage: str) -> bool:
    """Half an emoji comes from a server as a surrogate, and from a tokenizer as the replacement character."""
    return bool(SURROGATE.search(text)) or ("\ufffd" in text and "\ufffd" not in passage)
