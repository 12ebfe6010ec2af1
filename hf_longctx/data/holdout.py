"""Sets aside text to measure on, and keeps it apart from the training text. Texts are compared by their tokens."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hf_longctx.data.pack import document_lengths
from hf_longctx.data.rows import Ints
from hf_longctx.messages import InputError, logger
from hf_longctx.ops.logprobs import IGNORE

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

Document = Mapping[str, Any]  # has `input_ids` and `labels`
Marks = NDArray[np.bool_]  # one for each token

_COLUMNS = ("input_ids", "labels")
_STRETCH = 32  # tokens. Two texts that share so many in a row are taken for copies there.
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 64, size=_STRETCH, dtype=np.uint64)  # of a stretch's hash
_DOCUMENTS_AT_A_TIME, _TOKENS_AT_A_TIME = 256, 1 << 20


def hold_out(
    dataset: "Dataset", count: int, length: int, wanted: int = 0, keep_copies: bool = False
) -> tuple["Dataset", list[Document]]:
    """From the `count` longest documents, take the last `length` tokens of a text, or a whole chat that fits.

    Texts give more if `wanted` tokens are needed in all, but no more than a fifth of all tokens is taken. The copies
    of a document lose the same ending, and what still stands in another document is no label of the held-out text.
    """
    lengths = document_lengths(dataset)
    usable = ~dataset.with_format("arrow")["is_chat"].to_numpy() | (lengths <= length)
    longest = [i for i in np.argsort(np.where(usable, -lengths, 0), kind="stable")[:count].tolist() if usable[i]]
    budget = int(lengths.sum()) // 5
    each = max(length, min(wanted, budget) // max(len(longest), 1))
    held: dict[int, Document] = {}
    kept: dict[int, int] = {}  # the tokens that stay of each of these documents
    for index, row in zip(longest, dataset.with_format("numpy").select(longest)):  # as lists, a token takes 80 bytes
        size = len(row["input_ids"])
        taken = (size if size <= budget else 0) if row["is_chat"] else min(each, size, budget)
        if taken < 2:  # one token has nothing to predict
            taken = 0
        else:
            held[index] = {name: row[name][-taken:].tolist() for name in _COLUMNS}
        budget -= taken
        kept[index] = size - taken

    endings = {} if keep_copies else _before_endings(dataset, held.values())
    copies = {index: size for index, size in endings.items() if size < kept.get(index, lengths[index])}
    kept |= copies
    if not held or sum(lengths[index] - size for index, size in kept.items()) == lengths.sum():
        return dataset, []
    _report_copies(len(copies))

    rest, unchanged = _shortened(dataset, kept), len(dataset) - len(kept)
    masked = mask_seen(list(held.values()), [rest.select(range(unchanged))], keep_empty=True)
    for place, (index, document) in enumerate(zip(held, masked)):
        others = [unchanged + row for row, other in enumerate(kept) if other != index]
        (masked[place],) = mask_seen([document], [rest.select(others)], keep_empty=True)
    return rest, _with_labels(masked)


def without_endings(dataset: "Dataset", held_out: Sequence[Document]) -> "Dataset":
    """Cut text that was held out elsewhere off every document that ends with it."""
    kept = _before_endings(dataset, held_out)
    return _shortened(dataset, kept) if kept else dataset


def without_copies(documents: "Dataset | IterableDataset", held_out: "Dataset") -> "Dataset | IterableDataset":
    """Leave out the documents, or the pairs, that have the same tokens as one of `held_out`."""
    names = [name for name in held_out.column_names if name.endswith("_ids")]

    def digest(row: Document) -> bytes:
        parts = (np.asarray(row[name], np.int32).tobytes() for name in names)
        return b"".join(hashlib.blake2b(part, digest_size=16).digest() for part in parts)

    known = set(map(digest, held_out.with_format("numpy")))
    if not hasattr(documents, "__len__"):
        return documents.filter(lambda row: digest(row) not in known)
    alike = np.flatnonzero(np.isin(document_lengths(documents, names[0]), document_lengths(held_out, names[0])))
    copies = [index for index, row in zip(alike, documents.with_format("numpy").select(alike)) if digest(row) in known]
    if len(copies) == len(documents):
        raise InputError(
            "Every document of a source is also in eval_data, as a copy, which leaves nothing to train on."
        )
    _report_copies(len(copies))
    return documents.select(np.setdiff1d(np.arange(len(documents)), copies)) if copies else documents


def mask_seen(held_out: Sequence[Document], trained: Sequence["Dataset"], keep_empty: bool = False) -> list[Document]:
    """Take the labels off the stretches that also stand in `trained`, and drop a document that has none left."""
    masked: list[Document] = [
        {"input_ids": document["input_ids"], "labels": np.where(seen, IGNORE, document["labels"]).tolist()}
        for document, seen in zip(held_out, _seen(held_out, trained))
    ]
    return masked if keep_empty else _with_labels(masked)


def unseen_tokens(held_out: Sequence[Document], trained: Sequence["Dataset"]) -> list[Document]:
    """Cut the stretches that also stand in `trained` out of the documents."""
    return [
        {name: np.asarray(document[name])[~seen].tolist() for name in _COLUMNS}
        for document, seen in zip(held_out, _seen(held_out, trained))
        if not seen.all()
    ]


def has_labels(document: Document) -> bool:
    return any(label != IGNORE for label in document["labels"][1:])


def _with_labels(documents: list[Document]) -> list[Document]:
    kept = list(filter(has_labels, documents))
    if dropped := len(documents) - len(kept):
        logger.warning(
            f"{dropped:,} held-out documents are not measured, since the training data holds copies of them."
        )
    return kept


def _report_copies(count: int) -> None:
    if count:
        logger.warning(f"{count:,} documents hold a copy of held-out text, which is not trained on.")


def _shortened(dataset: "Dataset", kept: Mapping[int, int]) -> "Dataset":
    """Keep only so many tokens of these documents, which then follow all others."""
    import datasets
    import pyarrow as pa

    rows = dataset.with_format("numpy").select(list(kept))
    cut = [
        {name: row[name][:size] for name in _COLUMNS} | {"is_chat": bool(row["is_chat"])}
        for row, size in zip(rows, kept.values())
    ]
    others = dataset.select(np.setdiff1d(np.arange(len(dataset)), list(kept)))
    return datasets.concatenate_datasets(
        [others, datasets.Dataset(pa.Table.from_pylist(cut, dataset.features.arrow_schema))]
    )


def _before_endings(dataset: "Dataset", held_out: Iterable[Document]) -> dict[int, int]:
    """Find the documents that end with one of `held_out`. Return how many tokens come before that in each."""
    endings = [np.array(document["input_ids"]) for document in held_out]
    found: dict[int, int] = {}
    first = 0
    for tokens, lengths in _batches(dataset, "input_ids") if endings else ():
        ends = lengths.cumsum()
        for ending in endings:
            size = len(ending)
            alike = np.flatnonzero(lengths >= size if size >= _STRETCH else lengths == size)
            alike = alike[tokens[ends[alike] - size] == ending[0]]
            for row in alike.tolist():
                if np.array_equal(tokens[ends[row] - size : ends[row]], ending):
                    found[first + row] = min(found.get(first + row, lengths[row]), int(lengths[row]) - size)
        first += len(lengths)
    return found


def _seen(held_out: Sequence[Document], trained: Sequence["Dataset"]) -> list[Marks]:
    """Mark the tokens of each document that lie in a stretch which `trained` holds too."""
    hashes = [_hashes(np.asarray(document["input_ids"])) for document in held_out]
    wanted = np.unique(np.concatenate([np.zeros(0, np.uint64), *hashes]))
    is_found = np.zeros(len(wanted), bool)
    for piece in _pieces(trained) if len(wanted) else ():
        theirs = _hashes(piece)
        places = np.searchsorted(wanted, theirs).clip(max=len(wanted) - 1)
        is_found[places[wanted[places] == theirs]] = True
    marks = []
    for document, own in zip(held_out, hashes):
        begins = is_found[np.searchsorted(wanted, own)]
        is_short = not len(own)
        marks.append(
            np.zeros(len(document["input_ids"]), bool) if is_short else np.convolve(begins, [1] * _STRETCH) > 0
        )
    return marks


def _hashes(tokens: Ints) -> NDArray[np.uint64]:
    """Return the hash of the stretch that begins at each token, as far as one fits."""
    if len(tokens) < _STRETCH:
        return np.zeros(0, np.uint64)
    return sliding_window_view(tokens.astype(np.uint64), _STRETCH) @ _MULTIPLIERS


def _pieces(parts: Sequence["Dataset"]) -> Iterator[Ints]:
    """Yield all tokens of the documents or pairs, in pieces that overlap so that no stretch is lost."""
    for part in parts:
        for column in (name for name in part.column_names if name.endswith("_ids")):
            for tokens, _ in _batches(part, column):
                for begin in range(0, len(tokens), _TOKENS_AT_A_TIME):
                    yield tokens[begin : begin + _TOKENS_AT_A_TIME + _STRETCH - 1]


def _batches(dataset: "Dataset", column: str) -> Iterator[tuple[Ints, Ints]]:
    """Yield the tokens of some documents at a time, end to end, and the documents' lengths."""
    import pyarrow.compute as pc

    for batch in dataset.with_format("arrow").iter(_DOCUMENTS_AT_A_TIME):
        lengths = pc.list_value_length(batch[column]).fill_null(0).to_numpy().astype(np.int64)
        yield pc.list_flatten(batch[column]).to_numpy(), lengths
