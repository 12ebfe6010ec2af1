"""Turns a source into a data set of token ids, which is memory-mapped and cached, or streamed."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from transformers import PreTrainedTokenizerBase

from hf_longctx.compat import fingerprint_of
from hf_longctx.data.chats.turns import brief, whole_characters
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading import documents, read
from hf_longctx.data.reading.sources import SKIP_ADVICE, Source, as_source
from hf_longctx.data.shapes import Asked, Chat, Completion, Example, Preference, Text, Tokens, recognise
from hf_longctx.messages import InputError, check_known, logger
from hf_longctx.ops.logprobs import IGNORE

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset, IterableDataset

Objective = Literal["pretrain", "sft", "dpo"]
Columns = Mapping[str, list[int] | bool]  # the token ids of one document or pair

LEFT_OUT = {"bad": "are faulty", "rejected": "are marked label: false", "empty": "have nothing to supervise"}
_BATCH = 64
_MOST_NOTES = 20


@dataclass(frozen=True)
class Corpus:
    documents: "Dataset | IterableDataset"
    shapes: Counter[str]  # of the records; empty for a stream, as is the next
    left_out: Counter[str]
    faults: list[str] = field(default_factory=list)  # the place and the cause of the first records that were skipped


@dataclass(frozen=True)
class Row:
    """What became of one record."""

    shape: str
    left_out: str  # a key of LEFT_OUT, or nothing if the record is used
    notes: list[str]  # what it lost or had changed, or the place and the cause of its fault
    documents: list[Columns]  # one, or one for each round of a chat


def load_documents(
    source: object,
    tokenizer: PreTrainedTokenizerBase,
    *,
    objective: Objective = "sft",
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    streaming: bool = False,
) -> "Dataset | IterableDataset":
    """Read and tokenise a file, a folder, a Hub data set or a `datasets` object, in any shape of docs/guides/data.md.

    The rows have `input_ids`, `labels` and `is_chat`, ready for `pack_dataset`. Under "sft" only answers are labels,
    and under "pretrain" every token is. Under "dpo" they have `prompt_ids`, `chosen_ids` and `rejected_ids`.
    The log counts the records that were left out.
    """
    source = as_source(source, columns).open(streaming)
    return load_corpus(source, tokenizer, objective, skip_bad_rows, streaming).documents


def load_corpus(
    source: Source, tokenizer: PreTrainedTokenizerBase, objective: Objective, skip: bool, streaming: bool = False
) -> Corpus:
    import datasets
    import pyarrow.compute as pc

    check_known("objective", [objective], _LAYOUTS)
    ids, word = datasets.List(datasets.Value("int32")), datasets.Value("string")
    columns = {name: datasets.Value("bool") if name == "is_chat" else ids for name in _LAYOUTS[objective][0]}

    def stream() -> Iterator[Columns]:
        left_out, said = Counter[str](), set[str]()
        for row in _rows(source, tokenizer, objective, skip):
            left_out[row.left_out] += 1
            notes = set() if row.left_out == "bad" else set(row.notes)  # a fault has been logged already
            for note in sorted(notes - said):  # at once, since a stream may never reach its end
                logger.warning(f"{source}: in some records, {note}.")
            said |= notes
            yield from row.documents
        _report(source, left_out, [])

    if streaming or isinstance(source.path, datasets.IterableDataset):
        return Corpus(datasets.IterableDataset.from_generator(stream, datasets.Features(columns)), Counter(), Counter())

    # Records that are left out stay in the cache as empty rows, so that they are counted on every use. So do notes.
    features = datasets.Features(columns | {"shape": word, "left_out": word, "notes": datasets.List(word)})
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in source.files]
    vocabulary = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
    code = _code(), documents.versions()
    identity = files or fingerprint_of(source.path), source.repository and source.repository.resolve()
    key = datasets.fingerprint.Hasher.hash((identity, source.columns, vocabulary, objective, skip, code))

    def stored() -> Iterator[dict[str, object]]:
        for row in _rows(source, tokenizer, objective, skip):
            first = row.documents[0] if row.documents else dict.fromkeys(columns)
            yield {**first, "shape": row.shape, "left_out": row.left_out, "notes": row.notes}
            for further in row.documents[1:]:  # it has no shape, so it is not counted as a record
                yield {**further, "shape": "", "left_out": "", "notes": []}

    try:
        table = datasets.Dataset.from_generator(stored, features, fingerprint=key, writer_batch_size=_BATCH)
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    arrow = table.with_format("arrow")
    is_record = pc.or_(pc.not_equal(arrow["shape"], ""), pc.not_equal(arrow["left_out"], ""))
    found, left_out = _counts(arrow["shape"]), _counts(arrow["left_out"].filter(is_record))
    is_faulty = pc.equal(arrow["left_out"], "bad")
    faults = pc.list_flatten(arrow["notes"].filter(is_faulty))[:_MOST_NOTES].to_pylist()
    for note, count in _counts(pc.list_flatten(arrow["notes"].filter(pc.invert(is_faulty)))).most_common(_MOST_NOTES):
        logger.warning(f"{source}: in {count:,} of {left_out.total():,} records, {note}.")
    if _report(source, left_out, faults):
        table = table.filter(lambda notes: [not note for note in notes], input_columns="left_out", batched=True)
    del found[""], left_out[""]
    return Corpus(table.select_columns(list(columns)), found, left_out, faults)


def _code() -> list[bytes]:
    """The source of the data package. It is part of the cache's key, so that no other reader's corpus is used."""
    return [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]


def _counts(column: "pa.Array") -> Counter[str]:
    return Counter({entry["values"]: entry["counts"] for entry in column.value_counts().to_pylist()})


def examples(source: Source, skip: bool = False) -> Iterator[tuple[str, str, Example | str, set[str]]]:
    """Yield each record's place, shape, example and notes. A key of `LEFT_OUT` may stand for the example.

    The only note of a faulty record is its place and its fault.
    """
    is_arrow = hasattr(source.path, "features")
    for where, record in source.records():
        unread: set[str] = set()
        try:
            if isinstance(record, InputError):
                raise record
            shape, example = recognise(read.without_fillers(record) if is_arrow else record, source.columns, unread)
            if isinstance(example, Chat | Preference):  # tools and their arguments have not been looked at
                whole_characters(json.dumps(example, ensure_ascii=False, default=str))
        except InputError as error:
            yield where, "", "bad", {_skipped(where, error, skip)}
        else:
            blank = isinstance(example, Text) and not example.text.strip()
            names = ", ".join(map(brief, sorted(unread)[:8]))
            notes = {f"these fields are not read: {names}" if unread else "", getattr(record, "note", "")} - {""}
            if example is None:
                yield where, shape, "rejected", notes
            else:
                yield where, shape, "empty" if blank else example, notes


def texts_of(source: Source, skip: bool = False) -> list[str]:
    texts = [example.text for _, _, example, _ in examples(source, skip) if isinstance(example, Text)]
    if not texts:
        raise InputError(f"{source} holds no plain text.")
    return texts


def _skipped(where: str, error: InputError, skip: bool) -> str:
    """Raise a record's fault or, with `skip`, log and return it."""
    if not skip:
        raise InputError(f"{where}: {error} {SKIP_ADVICE}") from None
    logger.info(f"Skipped {where}: {error}")
    return f"{where}: {error}"


def _rows(source: Source, tokenizer: PreTrainedTokenizerBase, objective: Objective, skip: bool) -> Iterator[Row]:
    records, seen = examples(source, skip), Counter[str]()
    first_fault = ""
    encoder, (_, make_columns) = Encoder(tokenizer, may_omit=skip), _LAYOUTS[objective]
    while batch := list(itertools.islice(records, _BATCH)):
        texts = {at: example.text for at, (_, _, example, _) in enumerate(batch) if isinstance(example, Text)}
        plain = {at: text for at, text in texts.items() if not encoder.is_formatted(text)}
        tokenised = dict(zip(plain, encoder.texts(list(plain.values()))))  # together, and so on all cores
        for at, (where, shape, example, notes) in enumerate(batch):
            encoder.notes.clear()
            try:
                if at in tokenised:
                    example = Tokens(tokenised[at], tokenised[at])
                parts = encoder.rounds(example) if objective == "sft" and isinstance(example, Chat) else [example]
                found = [part if isinstance(part, str) else make_columns(part, encoder) for part in parts]
            except InputError as error:
                found, notes = ["bad"], {_skipped(where, error, skip)}
                encoder.notes.clear()
            made = [columns for columns in found if not isinstance(columns, str)]
            left_out = "" if made else str(found[0])
            seen[left_out] += 1
            if left_out == "bad" and not first_fault:
                first_fault = f" The first fault: {min(notes)}"
            yield Row(shape, left_out, sorted(notes | encoder.notes), made)
    if not seen[""]:
        causes = ", ".join(f"{count:,} {LEFT_OUT[cause]}" for cause, count in seen.items())
        raise InputError(
            f"There is nothing to use in {source}: "
            + (f"of its records, {causes}.{first_fault}" if seen else "it is empty.")
        )


def _every_token(example: Example, encoder: Encoder) -> Columns | str:
    ids = encoder.encode(example.chosen if isinstance(example, Preference) else example).input_ids
    return {"input_ids": ids, "labels": ids, "is_chat": False} if len(ids) > 1 else "empty"


def _answers(example: Example, encoder: Encoder) -> Columns | str:
    example = example.chosen if isinstance(example, Preference) else example
    ids, labels = encoder.encode(example)
    if all(label == IGNORE for label in itertools.islice(labels, 1, None)):
        return "empty"
    has_prompt = isinstance(example, Chat | Completion | Asked) or IGNORE in itertools.islice(labels, 1, None)
    return {"input_ids": ids, "labels": labels, "is_chat": has_prompt}


def _pair(example: Example, encoder: Encoder) -> Columns:
    if not isinstance(example, Preference):
        raise InputError("DPO needs records with a chosen and a rejected answer.")
    return encoder.pair(example)


# For each objective: the names of its columns, and what makes them from an example or returns a key of LEFT_OUT.
_LAYOUTS: dict[str, tuple[tuple[str, ...], Callable[[Example, Encoder], Columns | str]]] = {
    "pretrain": (("input_ids", "labels", "is_chat"), _every_token),
    "sft": (("input_ids", "labels", "is_chat"), _answers),
    "dpo": (("prompt_ids", "chosen_ids", "rejected_ids"), _pair),
}


def _report(source: Source, left_out: Counter[str], faults: list[str]) -> bool:
    causes = [f"{left_out[cause]:,} {words}" for cause, words in LEFT_OUT.items() if left_out[cause]]
    if causes:
        first = f" The first fault: {faults[0]}" if faults else ""
        logger.warning(f"{source}: of {left_out.total():,} records, these were left out: {', '.join(causes)}.{first}")
    return bool(causes)


def long_documents(
    sources: list[Source], tokenizer: PreTrainedTokenizerBase, length: int, count: int, skip: bool
) -> list[dict[str, list[int]]]:
    """The beginnings of the first `count` documents that have `length` tokens."""
    rows = (row for source in sources for row in _rows(source, tokenizer, "pretrain", skip))
    read_ids = (document["input_ids"] for row in rows for document in row.documents)
    long = (ids[:length] for ids in read_ids if isinstance(ids, list) and len(ids) >= length)
    if not (found := [{"input_ids": ids} for ids in itertools.islice(long, count)]):
        raise InputError(f"No document in {', '.join(map(str, sources))} has {length:,} tokens.")
    return found
