"""Measures recall: whether a model finds what lies far back. One pass over a row scores all of its questions."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, TypedDict

from tqdm.auto import tqdm

from hf_longctx.data.encode import Encoder
from hf_longctx.evaluation.quiz import Quiz, Size, build_quiz
from hf_longctx.evaluation.retrieval import Score, check_grid, mean_score
from hf_longctx.inference.losses import Document
from hf_longctx.inference.reader import DEFAULT_LENGTH, DataNames, Reader, Report, UnreadError
from hf_longctx.messages import InputError, say_once
from hf_longctx.ops.logprobs import IGNORE

KINDS: tuple[Literal["facts", "passages"], ...] = ("facts", "passages")
DEPTH_BINS = 4


class Scored(TypedDict):
    row: int
    kind: str
    depth: float
    score: float
    loss: float


class DepthScore(Score):
    begin: float
    end: float


class KindScore(Score):
    depths: list[DepthScore]


class Recall(TypedDict):
    length: int
    facts: KindScore
    passages: KindScore
    last_tokens: int
    last_perplexity: float | None
    perplexity: float | None
    unread: dict[str, int]
    results: list[Scored]


class RecallReport(Report):
    samples: int
    lengths: list[Recall]


def measure_recall(
    reader: Reader,
    documents: Iterable[Document],
    *,
    lengths: Sequence[int] | None = None,
    samples: int = 4,
    seed: int = 0,
    data: DataNames = None,
) -> RecallReport:
    """Score `samples` rows of each length, cut from `documents`. The default length is the one that the model states.

    A fact counts if every token of its value is the model's first choice. A passage that comes again scores the share
    of its tokens that are. `data` names the documents in the report.
    """
    lengths = sorted(set(lengths or [reader.context_length or DEFAULT_LENGTH]))
    check_grid(lengths, samples)
    texts, size = cut_texts(documents, lengths[-1], samples), Size.fitting(lengths[0])
    rows = [recall_on(reader, build_quizzes(texts, length, size, reader.encoder, seed), size) for length in lengths]
    return {**reader.describe("recall", data, seed), "samples": samples, "lengths": rows}


def cut_texts(documents: Iterable[Document], length: int, count: int) -> list[list[int]]:
    """Cut `count` texts of `length` tokens from the documents, laid end to end. The texts overlap if they have to."""
    every = itertools.chain.from_iterable(document["input_ids"] for document in documents)
    tokens = [int(token) for token in itertools.islice(every, length * count)]
    if len(tokens) < length:
        raise InputError(f"The text has {len(tokens):,} tokens, and a row needs {length:,}. Give more text.")
    if len(tokens) < length * count:
        say_once(f"The text has only {len(tokens):,} tokens, so the {count} rows of the recall measure overlap.")
    step = (len(tokens) - length) // max(count - 1, 1)
    return [tokens[number * step :][:length] for number in range(count)]


def build_quizzes(texts: Sequence[list[int]], length: int, size: Size, encoder: Encoder, seed: int) -> list[Quiz]:
    return [build_quiz(text, length, size, encoder, number, seed) for number, text in enumerate(texts)]


def recall_on(reader: Reader, quizzes: Sequence[Quiz], size: Size, whole_text: bool = False) -> Recall:
    """Score rows of one length. Also measure perplexity on each text's last tokens, or on the `whole_text` too."""
    length = len(quizzes[0].ids)
    results, last, every, unread = list[Scored](), list[float](), list[float](), Counter[str]()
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
            score = 100 * (float(all(right)) if kind == "facts" else statistics.fmean(right))
            results.append({"row": number, "kind": kind, "depth": depth, "score": score, "loss": sum(losses)})
    return {
        "length": length,
        "facts": _by_depth([result for result in results if result["kind"] == "facts"]),
        "passages": _by_depth([result for result in results if result["kind"] == "passages"]),
        "last_tokens": size.last,
        "last_perplexity": math.exp(statistics.fmean(last)) if last else None,
        "perplexity": math.exp(statistics.fmean(every)) if every and whole_text else None,
        "unread": dict(unread),
        "results": results,
    }


def _guesses(reader: Reader, quiz: Quiz, text: list[int]) -> dict[int, tuple[float, bool]]:
    """Map the place of each answer's token, and each place in `text`, to its loss and whether it was guessed."""
    places = sorted(itertools.chain(text, *(question.answer for question in quiz.questions)))
    labels = [IGNORE] * len(quiz.ids)
    for place in places:
        labels[place] = quiz.ids[place]
    return dict(zip(places, reader.guesses({"input_ids": quiz.ids, "labels": labels})))


def _by_depth(results: list[Scored]) -> KindScore:
    bins = [mean_score([r["score"] for r in results if int(r["depth"] * DEPTH_BINS) == i]) for i in range(DEPTH_BINS)]
    depths: list[DepthScore] = [{"begin": i / DEPTH_BINS, "end": (i + 1) / DEPTH_BINS, **s} for i, s in enumerate(bins)]
    return {**mean_score([result["score"] for result in results]), "depths": depths}
