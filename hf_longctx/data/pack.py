"""Packs tokenised documents into rows."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_longctx.data.best_fit import Ints, Overflow, PackingPlan, plan_rows, ramps
from hf_longctx.messages import InputError, logger
from hf_longctx.ops.logprobs import IGNORE

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset

_TOKENS_PER_BATCH = 1 << 22


def pack_dataset(
    dataset: "Dataset | Iterable[Mapping[str, Any]]", length: int, *, overflow: Overflow = "split"
) -> "Dataset":
    """Rows of at most `length` tokens, filled best-fit from the longest document down.

    `dataset` has `input_ids`, and may have `labels` and an `attention_mask`. The rows have `input_ids`,
    `position_ids` that start again with each document, and `labels` if there were any. A document longer than a row
    is split into pieces that each count as a document, truncated or dropped; the log says how many were. The rows
    of a memory-mapped data set are memory-mapped and cached too.
    """
    import datasets

    source = _token_columns(dataset)
    plan = plan_rows(document_lengths(source), length, overflow)
    if plan.too_long:
        action = {"split": "split", "truncate": "truncated", "drop": "dropped"}[overflow]
        logger.warning(
            f"{plan.too_long:,} of {len(source):,} documents are longer than {length:,} tokens and were {action}; "
            f"{plan.dropped_tokens:,} tokens were lost."
        )
    if not len(plan.sizes):
        raise InputError("No tokens are left to pack.")

    fingerprint = datasets.fingerprint.Hasher.hash(("best fit", source._fingerprint, length, overflow))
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


def document_lengths(dataset: "Dataset") -> Ints:
    import pyarrow.compute as pc

    batches = dataset.with_format("arrow").iter(batch_size=100_000)
    lengths = [pc.list_value_length(batch["input_ids"]).fill_null(0).to_numpy() for batch in batches]
    return np.concatenate([np.zeros(0, np.int64), *lengths])


def _token_columns(dataset: Any) -> "Dataset":
    """The ids and labels of the real tokens, in Arrow format."""
    import datasets
    import pyarrow.compute as pc

    if isinstance(dataset, datasets.IterableDataset | Mapping):
        raise InputError(f"pack_dataset takes one Dataset or a list of examples, not a {type(dataset).__name__}.")
    if not isinstance(dataset, datasets.Dataset):
        examples = list(dataset)
        keys = {key for example in examples for key in example} & {"input_ids", "labels", "attention_mask"}
        fill = {"labels": lambda ids: ids, "attention_mask": np.ones_like}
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
    return dataset.select_columns(names).with_format("arrow")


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
