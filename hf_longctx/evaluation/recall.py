"""Recall: whether a model finds what lies far back. One pass over a row scores all of its questions."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm.auto import tqdm

from hf_longctx.evaluation.losses import Document
from hf_longctx.evaluation.perplexity import DEFAULT_LENGTH
from hf_longctx.evaluation.quiz import Quiz, Size, build_quiz
from hf_longctx.evaluation.reader import LONGEST, Reader, Report, UnreadError
from hf_longctx.evaluation.retrieval import wilson
from hf_longctx.messages import InputError, say_once
from hf_longctx.ops.logprobs import IGNORE

KINDS = ("facts", "passages")
DEPTH_BINS = 4


def measure_recall(
    reader: Reader,
    documents: Iterable[Document],
    *,
    lengths: Sequence[int] | None = None,
    samples: int = 4,
    seed: int = 0,
    data: Any = None,
) -> Report:
    """Score `samples` rows of each length, cut from `documents`. The default length is the one that the model states.

    A fact counts if every token of its value is the model's first choice. A passage that comes again scores the share
    of its tokens that are. `data` names the documents in the report.
    """
    lengths = sorted(set(lengths or [reader.context_length or DEFAULT_LENGTH]))
    if samples < 1 or not all(0 < length <= LONGEST for length in lengths):
        raise InputError(f"samples must be positive, and a length must lie between 1 and {LONGEST:,} tokens.")
    texts, size = cut_texts(documents, lengths[-1], samples), Size.fitting(lengths[0])
    rows = [recall_at(reader, texts, length, size, seed) for length in lengths]
    return reader.describe("recall", data, seed) | {"samples": samples, "lengths": rows}


def cut_texts(documents: Iterable[Document], length: int, count: int) -> list[list[int]]:
    """`count` texts of `length` tokens, from the documents laid end to end. They overlap if they have to."""
    every = itertools.chain.from_iterable(document["input_ids"] for document in documents)
    tokens = [int(token) for token in itertools.islice(every, length * count)]
    if len(tokens) < length:
        raise InputError(f"The text has {len(tokens):,} tokens, and a row needs {length:,}. Give more text.")
    if len(tokens) < length * count:
        say_once(f"The text has only {len(tokens):,} tokens, so the {count} rows of the recall measure overlap.")
    step = (len(tokens) - length) // max(count - 1, 1)
    return [tokens[number * step :][:length] for number in range(count)]


def recall_at(
    reader: Reader, texts: Sequence[list[int]], length: int, size: Size, seed: int, whole_text: bool = False
) -> Report:
    """The scores at one length, with the perplexity of each text's last tokens, and on request of all of them."""
    quizzes = [build_quiz(text, length, size, reader.encoder, number, seed) for number, text in enumerate(texts)]
    results, last, every, unread = list[dict[str, Any]](), list[float](), list[float](), Counter[str]()
    for number, quiz in enumerate(tqdm(quizzes, f"Recall at {length:,}, {reader.name}", unit="row", leave=False)):
        text = quiz.text[1:] if whole_text else quiz.text[1:][-size.last :]
        try:
            guesses = _guesses(reader, quiz, text)
        except UnreadError as error:
            unread[error.reason] += 1
            continue
        every += [guesses[place][0] for place in text]
        last += [guesses[place][0] for place in text[-size.last :]]
        for kind, depth, answer in quiz.questions:
            losses, right = zip(*(guesses[place] for place in answer))
            score = 100.0 * all(right) if kind == "facts" else 100 * statistics.fmean(right)
            results.append({"row": number, "kind": kind, "depth": depth, "score": score, "loss": sum(losses)})
    return {
        "length": length,
        **{kind: _summary([result for result in results if result["kind"] == kind]) for kind in KINDS},
        "last_tokens": size.last,
        "last_perplexity": math.exp(statistics.fmean(last)) if last else None,
        "perplexity": math.exp(statistics.fmean(every)) if every and whole_text else None,
        "unread": dict(unread),
        "results": results,
    }


def _guesses(reader: Reader, quiz: Quiz, text: list[int]) -> dict[int, tuple[float, bool]]:
    """The loss of each answer's token and each of `text`, and whether it was guessed, by its place in the row."""
    places = sorted(itertools.chain(text, *(question.answer for question in quiz.questions)))
    labels = [IGNORE] * len(quiz.ids)
    for place in places:
        labels[place] = quiz.ids[place]
    return dict(zip(places, reader.guesses({"input_ids": quiz.ids, "labels": labels})))


def _summary(results: list[dict[str, Any]]) -> Report:
    bins = [[r for r in results if int(r["depth"] * DEPTH_BINS) == index] for index in range(DEPTH_BINS)]
    depths = [{"begin": i / DEPTH_BINS, "end": (i + 1) / DEPTH_BINS} | _score(found) for i, found in enumerate(bins)]
    return _score(results) | {"depths": depths}


def _score(results: list[dict[str, Any]]) -> Report:
    if not results:
        return {"score": None, "samples": 0, "interval": None}
    score = statistics.fmean(result["score"] for result in results)
    return {"score": score, "samples": len(results), "interval": wilson(score, len(results))}
