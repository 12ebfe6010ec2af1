"""Sets aside text to measure on, when the user names none."""

from typing import TYPE_CHECKING

import numpy as np

from hf_longctx.data.pack import document_lengths

if TYPE_CHECKING:
    from datasets import Dataset


def hold_out(dataset: "Dataset", count: int, length: int) -> tuple["Dataset", list[list[int]]]:
    """Cut up to `length` tokens off the end of each of the `count` longest documents, a fifth of all at most."""
    import datasets

    lengths = document_lengths(dataset)
    longest = np.argsort(-lengths, kind="stable")[:count]
    budget, held, shortened = int(lengths.sum()) // 5, [], []
    for ids in dataset[longest]["input_ids"]:
        cut = len(ids) - min(length, len(ids), budget)
        budget -= len(ids) - cut
        held.append(ids[cut:])
        shortened.append(ids[:cut])
    others = dataset.select(np.setdiff1d(np.arange(len(dataset)), longest))
    rest = datasets.Dataset.from_dict({"input_ids": shortened}, features=dataset.features)
    return datasets.concatenate_datasets([others, rest]), [ids for ids in held if len(ids) > 1]
