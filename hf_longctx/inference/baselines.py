"""Strategies for answering a question about a text. All but `read_whole` show the model `window` tokens at a time."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from hf_longctx.data.passages import split_text
from hf_longctx.data.shapes import Asked
from hf_longctx.inference.queries import Query
from hf_longctx.inference.reader import Reader
from hf_longctx.inference.replies import before_next_question
from hf_longctx.messages import InputError

_PASSAGE = 256  # tokens
_SLACK = 8  # pieces may take a few tokens more when they are tokenised together
_LEAST_ROOM = 32
_SUMMARISE = "{context}\n\nSummarise the text above in a few sentences, keeping what bears on this: {input}\nSummary:"
_PARTS = "A long text was read in parts, and each part gave an answer:\n"


@dataclass(frozen=True)
class Question:
    context: str
    question: str
    prompt: str = "{context}\n\nQuestion: {input}\nAnswer:"
    max_new_tokens: int = 64
    chat: bool = True  # through the chat template, if the reader uses one

    @classmethod
    def as_generate_asks(cls, text: str, question: str, max_new_tokens: int, chat: bool) -> "Question":
        layout = Asked("{context}" if text.strip() else "", "{input}").prompt(chat)
        return cls(text.strip(), question, layout, max_new_tokens)

    def tokens(self, reader: Reader) -> list[int]:
        fields = {"context": self.context, "input": self.question}
        text = re.sub(r"\{(context|input)\}", lambda found: fields[found[1]], self.prompt)
        return reader.encoder.prompt(text, self.chat and reader.chat)


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int  # in all of the calls
    cut_tokens: int = 0  # that the model never saw
    calls: int = 1

    def after(self, earlier: Sequence["Answer"]) -> "Answer":
        """Return this answer with the costs of the earlier ones added."""
        costs = ((a.prompt_tokens, a.cut_tokens, a.calls) for a in (self, *earlier))
        return Answer(self.text, *map(sum, zip(*costs)))


def read_whole(reader: Reader, question: Question, window: int | None = None) -> Answer:
    """Show the model all of the text, whatever the window."""
    prompt = question.tokens(reader)
    return Answer(reader.complete(prompt, question.max_new_tokens), len(prompt))


def truncate(reader: Reader, question: Question, window: int) -> Answer:
    """Cut the middle out of a prompt that does not fit, as LongBench does."""
    prompt, fits = question.tokens(reader), window - question.max_new_tokens
    if fits < 2:
        raise InputError(f"A window of {window:,} tokens leaves no room beside an answer of {question.max_new_tokens}.")
    cut = max(len(prompt) - fits, 0)
    prompt[fits // 2 : fits // 2 + cut] = []
    return Answer(reader.complete(prompt, question.max_new_tokens), len(prompt), cut)


def compress(reader: Reader, question: Question, window: int) -> Answer:
    """Keep the passages that are most relevant to the question by BM25, in their order."""
    if not (room := _room(reader, question, window)):
        return truncate(reader, question, window)
    passages, kept, cut = split_text(reader.encoder, question.context, min(_PASSAGE, room // 2)), [], 0
    relevance = _bm25([text for text, _ in passages], question.question)
    for index in sorted(range(len(passages)), key=lambda index: -relevance[index]):
        if (size := passages[index][1]) < room:
            kept.append(index)
            room -= size + 1  # and the line break that marks a gap
        else:
            cut += size
    context = "".join(("" if i == 0 or i - 1 in kept else "\n") + passages[i][0] for i in sorted(kept))
    return truncate(reader, replace(question, context=context), window).after([Answer("", 0, cut, 0)])


def summarize(reader: Reader, question: Question, window: int) -> Answer:
    """Have the model summarise each part with the question in mind, and then ask it about the summaries."""
    if not (room := _room(reader, question, window)):
        return truncate(reader, question, window)
    task = replace(question, prompt=_SUMMARISE, max_new_tokens=min(256, room // 4), chat=True)
    parts = split_text(reader.encoder, question.context, _room(reader, task, window) or room)
    task = replace(task, max_new_tokens=min(task.max_new_tokens, max(room // len(parts) - 2, _LEAST_ROOM)))
    summaries = [truncate(reader, replace(task, context=text), window) for text, _ in parts]
    return _go_on(summarize, reader, question, "\n\n".join(s.text.strip() for s in summaries), window).after(summaries)


def map_reduce(reader: Reader, question: Question, window: int) -> Answer:
    """Ask the model about each part, and then about its answers."""
    if not (room := _room(reader, question, window)):
        return truncate(reader, question, window)
    parts = split_text(reader.encoder, question.context, room)
    answers = [truncate(reader, replace(question, context=text), window) for text, _ in parts]
    lines = (" ".join(before_next_question(answer.text).split()) for answer in answers)
    listing = _PARTS + "\n".join(f"- {line}" for line in lines)
    return _go_on(map_reduce, reader, question, listing, window).after(answers)


Strategy = Callable[[Reader, Question, int], Answer]
STRATEGIES: dict[str, Strategy] = {
    "whole": read_whole,
    "truncate": truncate,
    "compress": compress,
    "summarize": summarize,
    "map_reduce": map_reduce,
}


def answer_together(reader: Reader, questions: Sequence[Question], strategy: str, window: int) -> list[str]:
    """Answer questions about one text. If the strategy shows them all the same text, the model reads that once.

    A truncated text then leaves room for the longest of the questions.
    """
    if strategy in ("whole", "truncate") and len(questions) > 1:
        prompts = [question.tokens(reader) for question in questions]
        text = list(os.path.commonprefix([prompt[:-1] for prompt in prompts]))
        queries = [Query(prompt[len(text) :], asked.max_new_tokens) for prompt, asked in zip(prompts, questions)]
        excess = len(text) + max(query.size for query in queries) - window
        cut = max(excess, 0) if strategy == "truncate" else 0
        if cut < len(text):
            begin = (len(text) - cut) // 2
            del text[begin : begin + cut]
            return [answer.text for answer in reader.ask(text, queries)]
    return [STRATEGIES[strategy](reader, question, window).text for question in questions]


def _go_on(strategy: Strategy, reader: Reader, question: Question, context: str, window: int) -> Answer:
    """Run another round on `context` if the last one shortened the text by a quarter, and else truncate it."""
    before, after = (len(reader.encoder.plain(text)) for text in (question.context, context))
    return (strategy if 4 * after <= 3 * before else truncate)(reader, replace(question, context=context), window)


def _room(reader: Reader, question: Question, window: int) -> int | None:
    """Return how many tokens a part may have, or None if the whole text fits or the question leaves no room."""
    fits = window - question.max_new_tokens
    room = fits - len(replace(question, context="").tokens(reader)) - _SLACK
    return room if room >= _LEAST_ROOM and len(question.tokens(reader)) > fits else None


def _bm25(passages: list[str], query: str, k: float = 1.5, b: float = 0.75) -> list[float]:
    """Score each passage against the query. In Chinese and Japanese, each character counts as a word."""
    word = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
    counts = [Counter(word.findall(passage.lower())) for passage in passages]
    mean = max(sum(count.total() for count in counts) / len(counts), 1)
    scores = [0.0] * len(counts)
    for term in sorted(set(word.findall(query.lower()))):
        holders = [index for index, count in enumerate(counts) if term in count]
        rarity = math.log(1 + (len(counts) - len(holders) + 0.5) / (len(holders) + 0.5))
        for i in holders:
            times, length = counts[i][term], counts[i].total()
            scores[i] += rarity * times * (k + 1) / (times + k * (1 - b + b * length / mean))
    return scores
