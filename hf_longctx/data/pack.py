"""Packs tokenised documents into rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from hf_longctx.compat import fingerprint_of
from hf_longctx.data.rows import Ints, Overflow, PackingPlan, Strategy, plan_rows, ramps
from hf_longctx.messages import InputError, logger
from hf_longctx.ops.logprobs import IGNORE

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset, IterableDataset

Documents: TypeAlias = "Dataset | IterableDataset | Iterable[Mapping[str, object]]"

_TOKENS_PER_BATCH = 1 << 22
_DOCUMENTS_PER_BUFFER = 4096
_ACTIONS = {"split": "split", "split_texts": "split or truncated", "truncate": "truncated", "drop": "dropped"}
_COLUMNS = ("input_ids", "labels", "attention_mask", "is_chat", "completion_mask", "assistant_masks")


def pack_dataset(
    dataset: Documents,
    length: int,
    *,
    overflow: Overflow = "split",
    strategy: Strategy = "best_fit",
    cut_answers: bool = False,
) -> "Dataset | IterableDataset":
    """Make rows of at most `length` tokens from a `Dataset`, an `IterableDataset` or a list of examples.

    The documents have `input_ids`, and may have `labels` and an `attention_mask`. The rows have `input_ids`,
    `position_ids` that start again with each document, and `labels` if there were any. The rows of a memory-mapped
    data set are memory-mapped and cached too. A stream is packed some thousand documents at a time.

    Args:
        overflow: A document longer than a row is "split" into pieces that each count as a document, "truncate"d or
            "drop"ped. The log counts these documents and the tokens lost. A chat, which has a true `is_chat`, is
            never split: "split" refuses it, and "split_texts" truncates it after the last answer that fits.
        strategy: "best_fit" fills rows from the longest document down, and cuts none that fits in one.
            "concatenate" keeps the order, and cuts at every row's end.
        cut_answers: Cut and split chats as any other text.
    """
    import datasets

    if not isinstance(dataset, datasets.IterableDataset):
        source, plan = plan_packing(dataset, length, overflow, strategy, cut_answers)
        return build_rows(source, plan, length)

    def rows() -> Iterator[dict[str, list[int]]]:
        for batch in dataset.with_format(None).iter(_DOCUMENTS_PER_BUFFER):
            source, plan = plan_packing(datasets.Dataset.from_dict(batch), length, overflow, strategy, cut_answers)
            yield from build_rows(source, plan, length) if len(plan.sizes) else ()

    return datasets.IterableDataset.from_generator(rows)


def plan_packing(
    dataset: Documents, length: int, overflow: Overflow, strategy: Strategy, cut_answers: bool
) -> tuple["Dataset", PackingPlan]:
    """The real tokens of the documents, and where each goes."""
    source = _token_columns(dataset)
    lengths, chats = document_lengths(source), {}
    if {"is_chat", "labels"} <= set(source.column_names) and not cut_answers:
        chats = dict.fromkeys(np.flatnonzero(source["is_chat"].fill_null(False).to_numpy()).tolist(), lengths[:0])
        for document in chats.keys() & np.flatnonzero(lengths > length).tolist():
            taught = source[document]["labels"][0].values.to_numpy() != IGNORE
            chats[document] = np.flatnonzero(taught & ~np.append(taught[1:], False)) + 1
    plan = plan_rows(lengths, length, overflow, strategy, chats)
    if plan.too_long:
        action = _ACTIONS[overflow]
        logger.warning(
            f"{plan.too_long:,} of {len(source):,} documents are longer than {length:,} tokens and were {action}; "
            f"{plan.dropped_tokens:,} tokens were lost."
        )
    return source.select_columns([name for name in source.column_names if name != "is_chat"]), plan


def build_rows(source: "Dataset", plan: PackingPlan, length: int) -> "Dataset":
    import datasets

    if not len(plan.sizes):
        raise InputError(f"No tokens are left to pack in rows of {length:,}.")
    fingerprint = datasets.fingerprint.Hasher.hash((fingerprint_of(source), plan))
    stored = source.cache_files and datasets.is_caching_enabled()
    cache = str(Path(source.cache_files[0]["filename"]).with_name(f"cache-{fingerprint}.arrow")) if stored else None
    rows = datasets.Dataset.from_dict({"row": np.arange(len(plan.rows) - 1)}).with_format("arrow")
    return rows.map(
        lambda batch: _gather(source, plan, batch["row"][0].as_py(), len(batch)),
        batched=True,
        batch_size=max(1, _TOKENS_PER_BATCH // length),
        remove_columns="row",
        new_fingerprint=fingerprint,
        cache_file_name=cache,
        desc="Packing",
    ).with_format(None)


def document_lengths(dataset: "Dataset", column: str = "input_ids") -> Ints:
    import pyarrow.compute as pc

    batches = dataset.with_format("arrow").iter(batch_size=100_000)
    lengths = [pc.list_value_length(batch[column]).fill_null(0).to_numpy() for batch in batches]
    return np.concatenate([np.zeros(0, np.int64), *lengths])


def _token_columns(dataset: Documents) -> "Dataset":
    """The ids and labels of the real tokens, in Arrow format."""
    import datasets
    import pyarrow.compute as pc

    if isinstance(dataset, Mapping):
        raise InputError(f"pack_dataset takes one Dataset or a list of examples, not a {type(dataset).__name__}.")
    if not isinstance(dataset, datasets.Dataset):
        examples = list(dataset)
        keys = {key for example in examples for key in example} & {*_COLUMNS}
        fill: dict[str, Callable[..., object]] = dict.fromkeys(_COLUMNS, np.ones_like)
        fill |= {"labels": list, "is_chat": lambda _: False}
        dataset = datasets.Dataset.from_dict(
            {key: [e[key] if key in e else fill[key](e["input_ids"]) for e in examples] for key in keys}
        )
    if "input_ids" not in dataset.column_names:
        raise InputError(
            f"pack_dataset needs tokenised documents in input_ids. The columns are {dataset.column_names}."
        )
    for name in ("completion_mask", "assistant_masks"):
        if name in dataset.column_names and "labels" not in dataset.column_names:
            raise InputError(f"Packing would lose {name}. Turn it into labels, with -100 where it is 0.")
    names = [name for name in ("input_ids", "labels") if name in dataset.column_names]

    padded = False
    for batch in dataset.with_format("arrow").iter(batch_size=100_000):
        for name in {"labels", "attention_mask"} & set(batch.column_names):
            if not pc.list_value_length(batch[name]).equals(pc.list_value_length(batch["input_ids"])):
                raise InputError(f"Each document's {name} must be as long as its input_ids.")
        if "attention_mask" in batch.column_names:
            padded |= pc.min(pc.list_flatten(batch["attention_mask"])).as_py() == 0
    if padded:
        dataset = dataset.with_format("numpy").map(
            lambda row: {name: row[name][row["attention_mask"] != 0] for name in names}, desc="Removing padding"
        )
    return dataset.select_columns([*names, *{"is_chat"} & set(dataset.column_names)]).with_format("arrow")


def _gather(source: "Dataset", plan: PackingPlan, first_row: int, count: int) -> "pa.Table":
    import pyarrow as pa

    rows = plan.rows[first_row : first_row + count + 1]
    pieces = slice(rows[0], rows[-1])
    documents, slot = np.unique(plan.documents[pieces], return_inverse=True)
    table, sizes = source[documents], plan.sizes[pieces]
    positions = ramps(sizes)
    ends = np.concatenate([[0], sizes.cumsum()])

    columns = {}
    for name in table.column_names:
        lists = table[name].combine_chunks()
        lengths = pa.compute.list_value_length(lists).to_numpy().astype(np.int64)
        begins = (lengths.cumsum() - lengths)[slot] + plan.begins[pieces]
        columns[name] = lists.flatten().to_numpy()[np.repeat(begins, sizes) + positions].astype(np.int32)
    if "labels" in columns:
        columns["labels"][ends[:-1]] = IGNORE
    columns["position_ids"] = positions.astype(np.int32)
    offsets = pa.array(ends[rows - rows[0]], pa.int32())
    return pa.table({name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()})
