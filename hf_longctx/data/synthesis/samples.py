"""Makes long chats from short pairs, or from documents with a fact planted in them."""

import bisect
import contextlib
import functools
import io
import itertools
import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TextIO, TypedDict

from hf_longctx.data.chats.turns import Turn
from hf_longctx.data.corpus import examples
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.read import read_text
from hf_longctx.data.reading.sources import Source
from hf_longctx.data.shapes import Asked, Chat, Completion, Preference, Text
from hf_longctx.data.synthesis.planting import plant
from hf_longctx.messages import InputError, logger
from hf_longctx.outputs.whole import locked, whole_file

Pair = tuple[str, str]
Form = Literal["batch", "chat", "retrieval", "questions"]
Sample = tuple[list[Turn], int]  # and its length in tokens

_INSTRUCTIONS = {
    "batch": "Respond to each numbered item, in order and under the same number.",
    "chat": "Respond to each of my messages.",
    "retrieval": "Read the text, then answer the question after it.",
}
_LONGEST_WORD = 32  # characters
_THINGS = ("archive", "cellar", "garden", "harbour", "library", "orchard", "stable", "tower", "vault", "workshop")
_KINDS = ("east", "high", "inner", "lower", "new", "north", "old", "outer", "south", "west")


class Token(NamedTuple):
    id: int
    text: str  # the characters of the document that it stands for


class Written(TypedDict):
    output: str
    samples: int
    tokens: int
    shortest: int
    longest: int


def aligned_pairs(first: Path, second: Path, document_ids: Path | None = None) -> list[list[Pair]]:
    """Pair line n of one file with line n of the other. Neighbouring lines with one document id form a group."""
    paths = [path for path in (first, second, document_ids) if path]
    columns = [[line.strip() for line in io.StringIO(read_text(path).rstrip())] for path in paths]
    if len(set(map(len, columns))) > 1:
        counts = ", ".join(f"{path} has {len(lines):,}" for path, lines in zip(paths, columns))
        raise InputError(f"Aligned files need equally many lines, but {counts}.")
    ids = columns[2] if document_ids else map(str, itertools.count())
    rows = [row for row in zip(columns[0], columns[1], ids) if row[0] or row[1]]
    if halves := sum(not (row[0] and row[1]) for row in rows):
        logger.warning(f"{halves:,} of {len(rows):,} pairs are blank on one side and were left out.")
    documents = itertools.groupby((row for row in rows if row[0] and row[1]), lambda row: row[2].split("\t")[0])
    if not (groups := [[(row[0], row[1]) for row in group] for _, group in documents]):
        raise InputError(f"{first} and {second} hold no pairs.")
    return groups


def recorded_pairs(source: Source, skip: bool = False) -> list[list[Pair]]:
    """Each record's questions and answers, as a group."""
    groups, records = [], 0
    for _, _, example, _ in examples(source, skip):
        example, records = example.chosen if isinstance(example, Preference) else example, records + 1
        example = example.laid_out(chat=True) if isinstance(example, Asked) else example
        if isinstance(example, Completion):
            groups.append([(example.prompt, example.completion)])
        elif isinstance(example, Chat) and not any("tool_calls" in turn for turn in example.turns):
            steps = itertools.pairwise(example.turns)
            taught = [
                (q, a) for q, a in steps if (q["role"], a["role"]) == ("user", "assistant") and a.get("weight", 1)
            ]
            groups += [[(q["content"], a["content"]) for q, a in taught]] if taught else []
    if not groups:
        raise InputError(f"{source} holds no pairs. Give two aligned files, or records with questions and answers.")
    if len(groups) < records:
        logger.warning(f"{records - len(groups):,} of {records:,} records hold no pair to imitate and were left out.")
    return groups


def from_pairs(
    groups: Sequence[Sequence[Pair]], encoder: Encoder, length: int, form: Form, instruction: str | None, seed: int
) -> Iterator[Iterator[Sample]]:
    """Passes over the pairs without end, each in a new order. A group's pairs stay together and in order."""
    rng, instruction = random.Random(seed), instruction or _INSTRUCTIONS[form]

    def write(pairs: Sequence[Pair]) -> list[Turn]:
        if form == "batch":
            questions, answers = ("\n".join(f"{n}. {text}" for n, text in enumerate(side, 1)) for side in zip(*pairs))
            pairs = [(questions, answers)]
        turns = [Turn(role=role, content=text) for pair in pairs for role, text in zip(("user", "assistant"), pair)]
        turns[0]["content"] = f"{instruction}\n\n{turns[0]['content']}"
        return turns

    def one_pass() -> Iterator[Sample]:
        order = rng.sample(groups, len(groups))
        pairs, edges = list(itertools.chain(*order)), list(itertools.accumulate(map(len, order)))
        at, too_long = 0, 0
        while at < len(pairs):
            count = _most_that_fit(pairs, at, write, encoder, length)
            whole = bisect.bisect_right(edges, at + count)
            if whole and edges[whole - 1] > at:  # else the group is longer than a sample, and has to be cut
                count = edges[whole - 1] - at
            if count:
                yield (turns := write(pairs[at : at + count])), _size(turns, encoder)
            else:
                too_long += 1
            at += max(count, 1)
        if too_long == len(pairs):
            raise InputError(f"No pair fits in {length:,} tokens.")
        if too_long:
            logger.warning(f"{too_long:,} of {len(pairs):,} pairs are longer than {length:,} tokens and were left out.")

    return (one_pass() for _ in itertools.count())


def from_documents(
    source: Source, encoder: Encoder, length: int, instruction: str | None, seed: int, skip: bool = False
) -> Iterator[Iterator[Sample]]:
    """Passes over the documents without end. Each stretch of text gets one fact, at a random depth, and a question."""
    rng, instruction = random.Random(seed), instruction or _INSTRUCTIONS["retrieval"]

    def chat(before: str, after: str, place: str, code: int) -> list[Turn]:
        fact = f"The code for the {place} is {code}."
        space = "" if after[:1].isspace() else " "
        text = f"{before} {fact}{space}{after}".strip()
        question = f"{instruction}\n\n{text}\n\nWhat is the code for the {place}?"
        return [{"role": "user", "content": question}, {"role": "assistant", "content": fact}]

    def one_pass() -> Iterator[Sample]:
        texts = (example.text for _, _, example, _ in examples(source, skip) if isinstance(example, Text))
        stream = itertools.chain.from_iterable(_tokens_of(f"{text}\n\n", encoder) for text in texts)
        if not (hay := list(itertools.islice(stream, length))):
            raise InputError(f"{source} holds no plain text to plant facts in.")
        while any(token.text.strip() for token in hay):
            depth, code = rng.random(), rng.randrange(10**6, 10**7)
            place = f"{rng.choice(_KINDS)} {rng.choice(_THINGS)}"
            count = length - _size(chat("", "", place, code), encoder)
            while count > 0:
                turns = chat(*_divided(hay[:count], depth, encoder), place, code)
                if (size := _size(turns, encoder)) <= length:
                    break
                count -= size - length  # text may be tokenised in another way where it is joined
            else:
                raise InputError(f"{length:,} tokens leave no room for text beside the question.")
            yield turns, size
            hay = hay[count:] + list(itertools.islice(stream, count))

    return (one_pass() for _ in itertools.count())


def _tokens_of(text: str, encoder: Encoder) -> Iterator[Token]:
    edges = itertools.chain([0], itertools.islice(encoder.begins(text), 1, None), [len(text)])
    for token, (begin, end) in zip(encoder.plain(text), itertools.pairwise(edges)):
        yield Token(token, text[begin:end])


def _divided(hay: list[Token], depth: float, encoder: Encoder) -> tuple[str, str]:
    """The text before and after the place at which a fact is planted. Decoded ids might not give the same text."""
    _, (place,) = plant([token.id for token in hay], [[]], [depth], encoder)
    text = "".join(token.text for token in hay)
    cut = sum(len(token.text) for token in hay[: place.start])
    if text[:cut][-1:].isalnum() and (space := text.rfind(" ", max(cut - _LONGEST_WORD, 0), cut + 1)) >= 0:
        cut = space  # no sentence ended nearby
    return text[:cut], text[cut:]


def write_samples(passes: Iterator[Iterable[Sample]], count: int | None, output: Path) -> Written:
    """Write `count` samples, or those of one pass, as JSONL."""
    samples = itertools.islice(itertools.chain.from_iterable(passes), count) if count else next(passes)
    sizes = []
    with record_files(output) as (write,):
        for turns, size in samples:
            write({"messages": turns})
            sizes.append(size)
    return written(output, sizes)


def written(path: Path, sizes: list[int]) -> Written:
    return Written(output=str(path), samples=len(sizes), tokens=sum(sizes), shortest=min(sizes), longest=max(sizes))


@contextlib.contextmanager
def reserved(*paths: Path) -> Iterator[None]:
    """Keep other runs away from these outputs, and refuse any that exists."""
    with contextlib.ExitStack() as stack:
        for path in paths:
            stack.enter_context(locked(path))
            if path.exists():
                raise InputError(f"{path} exists already. Choose another file; nothing was changed.")
        yield


@contextlib.contextmanager
def record_files(*paths: Path) -> Iterator[list[Callable[[object], None]]]:
    """Yield for each JSONL file a function that adds a record. No file appears until all have been written."""
    with contextlib.ExitStack() as stack:
        parts = [stack.enter_context(whole_file(path)) for path in paths]
        files = [stack.enter_context(part.open("w", encoding="utf-8")) for part in parts]  # so these are closed first
        yield [functools.partial(_add_record, file) for file in files]


def _add_record(file: TextIO, record: object) -> None:
    file.write(json.dumps(record, ensure_ascii=False) + "\n")


def _size(turns: list[Turn], encoder: Encoder) -> int:
    return len(encoder.encode(Chat(turns)).input_ids)


def _most_that_fit(
    items: list[Pair], at: int, write: Callable[[list[Pair]], list[Turn]], encoder: Encoder, room: int
) -> int:
    """How many items from `at` on fit in `room` tokens. Doubling first keeps each try near the size of a sample."""

    def fits(count: int) -> bool:
        return _size(write(items[at : at + count]), encoder) <= room

    low, limit = 0, len(items) - at
    while (high := min(2 * low + 1, limit)) > low and fits(high):
        low = high
    return low + bisect.bisect_left(range(low + 1, high), True, key=lambda count: not fits(count))
