"""Asks a model for a question about a passage, and keeps it only if the passage holds its answer."""

import re
import unicodedata
from typing import NamedTuple

DROPPED = {
    "no_reply": "were empty or failed",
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
_REPLY = re.compile(r"Question\**[:\uff1a][*\s]*(.+?)[*\s]*Answer\**[:\uff1a][*\s]*(.+)", re.IGNORECASE)
# A number is one word, so that 3 is not found in 3.5. In Chinese and Japanese, each character is a word.
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+")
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


def grounded_pair(reply: str, passage: str) -> Pair | str:
    """Return the question and the answer of a writer's reply, or else the key in `DROPPED` that says why not."""
    if not reply.strip():
        return "no_reply"
    if not (found := _REPLY.search(reply.rpartition("</think>")[2])):
        return "malformed"
    question, answer = found[1].strip("* "), found[2].strip().lstrip(_MARKS).rstrip(f"{_MARKS}.,;。")
    if not 0 < len(words(answer)) <= _MOST_WORDS or not occurs(answer, passage):
        return "ungrounded"
    if occurs(answer, question) or words(answer) in (["yes"], ["no"]) or occurs("passage", question):
        return "useless"
    return Pair(question, answer)


def occurs(phrase: str, text: str) -> bool:
    """Whether the text has the phrase's words in a row, whatever their case and the punctuation between them."""
    return f" {' '.join(words(phrase))} " in f" {' '.join(words(text))} "


def words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
