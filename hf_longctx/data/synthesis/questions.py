"""Makes samples of a long text, a question that a model wrote about a short passage of it, and the answer."""

import hashlib
import itertools
import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from hf_longctx.data.corpus import examples
from hf_longctx.data.encode import Encoder
from hf_longctx.data.passages import AT_PARAGRAPHS, split_text
from hf_longctx.data.reading.sources import Source
from hf_longctx.data.shapes import MODEL_WRITTEN, Asked, Text
from hf_longctx.data.synthesis.grounding import DROPPED, Pair, grounded_pair, request_for
from hf_longctx.data.synthesis.samples import Written, record_files, written
from hf_longctx.data.synthesis.writers import MORE_TOKENS
from hf_longctx.data.words import occurs, words
from hf_longctx.messages import InputError, logger, progress, say_once

NO_ANSWER = "The text does not say."
SHARES = {"one_passage": 0.7, "two_passages": 0.15, "unanswerable": 0.15}
_PER_TEXT = 8  # samples, by default
_PASSAGE, _FEWEST_CHARACTERS = 160, 60  # the most tokens in a passage, and the least text that is worth a question
_RESERVED = 128  # tokens of a sample, for its question and its answer
_TRIES = 5  # passages for each pair that is wanted
_FAR = 1 / 3  # of the text, between two distant passages
_HELD_OUT = 1 / 5  # of the documents

Span = tuple[int, int]  # of characters


class Writer(Protocol):
    name: str
    workers: int  # how many chats it may be given at a time

    def reply(self, said: list[str]) -> str | None:
        """Answer a chat in which the user has spoken first and last. Return None if the reply was cut off."""


@dataclass
class Context:
    """A document, or a part of one that is too long for a sample."""

    document: str
    text: str
    passages: list[Span]  # in the order in which they are tried
    held_out: bool
    kinds: list[str]  # of the samples that are wanted


class Found(NamedTuple):
    passage: Span
    pair: Pair


class Sample(NamedTuple):
    kind: str
    asked: Asked
    passages: list[Span]


class WrittenQuestions(Written):
    held_out: Written | None
    kinds: dict[str, int]
    replies: int
    dropped: dict[str, int]  # replies, by the keys of DROPPED


def plan_contexts(
    source: Source, encoder: Encoder, length: int, count: int | None, holds_out: bool, seed: int, skip: bool = False
) -> list[Context]:
    """Read the documents, set some aside, cut those that are too long, and share out the samples among them."""
    documents = _distinct_documents(source, seed, skip)
    if holds_out and len(documents) < 2:
        raise InputError(f"Whole documents are held out, but {source} has only one.")
    room = length - _RESERVED - _size(Asked("a", "a", "a"), encoder)
    if room < _PASSAGE:
        raise InputError(f"{length:,} tokens leave no room for text beside a question and its answer.")
    held, contexts, cut = math.ceil(_HELD_OUT * len(documents)) if holds_out else 0, [], 0
    for index, (where, document) in enumerate(documents):
        parts = split_text(encoder, document, room, AT_PARAGRAPHS)
        contexts += [Context(where, text, _passages(text, encoder), index < held, []) for text, _ in parts]
        cut += len(parts) > 1
    if cut:
        logger.warning(f"{cut:,} of {len(documents):,} documents are longer than a sample, and are cut into parts.")

    rng = random.Random(seed)
    rng.shuffle(contexts)
    for context in contexts:
        rng.shuffle(context.passages)
    # The texts take turns, and none gets more samples than it has passages.
    rounds = max(len(context.passages) for context in contexts) if count else _PER_TEXT
    turns = (context for done in range(rounds) for context in contexts if done < len(context.passages))
    for context in itertools.islice(turns, count):
        context.kinds += rng.choices(list(SHARES), list(SHARES.values()))
    contexts = [context for context in contexts if context.kinds]
    if {context.held_out for context in contexts} != {False, holds_out}:
        raise InputError(f"Too little of {source} would get a question. Give more text, or a greater --count.")
    return contexts


def write_questions(
    contexts: Sequence[Context],
    writer: Writer,
    encoder: Encoder,
    length: int,
    output: Path,
    held_out: Path | None = None,
    instruction: str | None = None,
) -> WrittenQuestions:
    """Have the writer ask about each text, and save the samples as JSONL."""
    paths = {False: output} | ({True: held_out} if held_out else {})
    sizes: dict[bool, list[int]] = {side: [] for side in paths}
    kinds, outcomes, too_long = dict.fromkeys(SHARES, 0), Counter[str](), 0
    with ExitStack() as stack:
        files = dict(zip(paths, stack.enter_context(record_files(*paths.values()))))
        bar = stack.enter_context(progress(None, "Writing", total=sum(map(_pairs_wanted, contexts)), unit="question"))
        asked = stack.enter_context(closing(_ask_about_each(contexts, writer, instruction, bar.update)))
        for context, (found, counts) in zip(contexts, asked):
            outcomes += counts
            for sample in _samples(context, found):
                if (size := _size(sample.asked, encoder)) > length:
                    too_long += 1
                    continue
                files[context.held_out](_record(sample, context, writer.name))
                sizes[context.held_out].append(size)
                kinds[sample.kind] += 1
        dropped = {cause: outcomes[cause] for cause in DROPPED if outcomes[cause]}
        causes = "; ".join(f"{count:,} {DROPPED[cause]}" for cause, count in dropped.items())
        if causes:
            logger.warning(f"Of the writer's {outcomes.total():,} replies, these were left out: {causes}.")
        if too_long:
            logger.warning(f"{too_long:,} samples came out longer than {length:,} tokens, and were left out.")
        if empty := [path for side, path in paths.items() if not sizes[side]]:
            advice = (
                f"Replies were cut off. {MORE_TOKENS}"
                if outcomes["cut_off"]
                else "Try a stronger writer, or more text."
            )
            raise InputError(f"No question was good enough for {empty[0]}. {advice}")
    return {
        **written(output, sizes[False]),
        "held_out": written(held_out, sizes[True]) if held_out else None,
        "kinds": kinds,
        "replies": outcomes.total(),
        "dropped": dropped,
    }


def _distinct_documents(source: Source, seed: int, skip: bool) -> list[tuple[str, str]]:
    """Return each text with its place, in an order that the seed and the texts fix. A copy could undo a hold-out."""
    documents, records = dict[bytes, tuple[str, str]](), 0
    for where, _, example, notes in examples(source, skip):
        records += 1
        for note in sorted(notes) if example != "bad" else []:
            say_once(f"{source}: in some records, {note}.")
        if isinstance(example, Text):
            digest = hashlib.sha256(f"{seed} {' '.join(example.text.split())}".encode()).digest()
            documents.setdefault(digest, (where, example.text))
    if not documents:
        raise InputError(f"{source} holds no plain text to ask about.")
    if others := records - len(documents):
        logger.warning(f"{others:,} of {records:,} records are copies or hold no plain text, and were left out.")
    return [documents[digest] for digest in sorted(documents)]


def _passages(text: str, encoder: Encoder) -> list[Span]:
    parts = split_text(encoder, text, _PASSAGE, AT_PARAGRAPHS)
    spans = itertools.pairwise(itertools.accumulate((len(part) for part, _ in parts), initial=0))
    return [(begin, end) for begin, end in spans if len(text[begin:end].strip()) >= _FEWEST_CHARACTERS]


def _pairs_wanted(context: Context) -> int:
    return len(context.kinds) + context.kinds.count("two_passages")


def _ask_about_each(
    contexts: Sequence[Context], writer: Writer, instruction: str | None, advance: Callable[[int], object]
) -> Generator[tuple[list[Found], Counter[str]], None, None]:
    """Find the pairs of each text, in order. Once this ends, as after an error, no worker makes another request."""
    ended, pool = threading.Event(), ThreadPoolExecutor(writer.workers)

    def ask(passage: str) -> str | None:
        if ended.is_set():
            raise CancelledError
        return writer.reply(request_for(passage, instruction))

    each = pool.map if writer.workers > 1 else map  # Ctrl-C reaches only the main thread
    try:
        yield from each(lambda context: _find_pairs(context, ask, advance), contexts)
    finally:
        ended.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _find_pairs(
    context: Context, ask: Callable[[str], str | None], advance: Callable[[int], object]
) -> tuple[list[Found], Counter[str]]:
    """Ask about one passage after another until there are enough pairs. Also count what became of the replies."""
    wanted, found, outcomes = _pairs_wanted(context), list[Found](), Counter[str]()
    for begin, end in context.passages[: _TRIES * wanted]:
        passage = context.text[begin:end]
        pair = grounded_pair(ask(passage), passage)
        if isinstance(pair, str):
            outcomes[pair] += 1
        elif any(words(pair.question) == words(other.pair.question) for other in found):
            outcomes["repeated"] += 1
        else:
            outcomes["kept"] += 1
            found.append(Found((begin, end), pair))
            advance(1)
        if len(found) == wanted:
            break
    advance(wanted - len(found))
    return found, outcomes


def _samples(context: Context, found: list[Found]) -> Iterator[Sample]:
    """Use each pair once. If no pair suits a kind of sample, that sample is about one passage."""
    text, left, made = context.text, list(found), 0
    for kind in context.kinds[: len(found)]:  # with too few pairs, the kinds keep their shares
        if kind == "two_passages" and len(left) > 1:
            first, last = min(left), max(left)
            if last.passage[0] - first.passage[1] >= _FAR * len(text):
                questions, answers = zip(first.pair, last.pair)
                yield Sample(kind, Asked(text, " ".join(questions), "; ".join(answers)), [first.passage, last.passage])
                left, made = [other for other in left if other not in (first, last)], made + 1
        elif kind == "unanswerable":
            for one in left:
                rest = text[: one.passage[0]] + text[one.passage[1] :]
                if rest.strip() and not occurs(one.pair.answer, rest, whole=False):
                    yield Sample(kind, Asked(rest, one.pair.question, NO_ANSWER), [one.passage])
                    left, made = [other for other in left if other != one], made + 1
                    break
    for one in left[: len(context.kinds) - made]:
        yield Sample("one_passage", Asked(text, *one.pair), [one.passage])


def _record(sample: Sample, context: Context, writer: str) -> dict[str, object]:
    passages = [context.text[begin:end].strip() for begin, end in sample.passages]
    origin = {"writer": writer, "kind": sample.kind, "document": context.document, "passages": passages}
    text, question, answer = sample.asked
    return {"question": question, "answer": answer, MODEL_WRITTEN: origin, "context": text}  # the long field last


def _size(asked: Asked, encoder: Encoder) -> int:
    return len(encoder.encode(asked).input_ids)
