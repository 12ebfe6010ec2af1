"""Counts what a source holds, and how it will pack."""

import itertools
from typing import Any, TypedDict

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.corpus import LEFT_OUT, Corpus
from hf_longctx.data.pack import document_lengths, plan_packing
from hf_longctx.data.rows import Ints
from hf_longctx.ops.logprobs import IGNORE

_SAMPLE_TOKENS = 400  # from each end


class Run(TypedDict):
    text: str
    supervised: bool


class Summary(TypedDict):
    shapes: dict[str, int]
    documents: int
    left_out: dict[str, int]
    faults: list[str]  # the place and the cause of the first faulty records
    tokens: int  # before packing, as is the next
    supervised_tokens: int  # a document's first token never is
    dropped_tokens: int
    too_long: int
    row_length: int
    rows: int
    fill: float
    histogram: list[dict[str, int]]
    sample: list[Run]


def summarise(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, length: int, **packing: Any) -> Summary:
    """Describe a corpus in rows of `length` tokens. `packing` holds the options of `pack_dataset`."""
    import pyarrow.compute as pc

    documents, supervised = corpus.documents, 0
    lengths, plan = document_lengths(documents), plan_packing(documents, length, **packing)[1]
    for batch in documents.with_format("arrow").iter(1000):
        supervised += int((pc.list_flatten(pc.list_slice(batch["labels"], 1)).to_numpy() != IGNORE).sum())
    powers = np.bincount(np.ceil(np.log2(lengths)).astype(int))
    rows = len(plan.rows) - 1
    return {
        "shapes": dict(corpus.shapes.most_common()),
        "documents": len(documents),
        "left_out": {cause: corpus.left_out[cause] for cause in LEFT_OUT},
        "faults": corpus.faults,
        "tokens": int(lengths.sum()),
        "supervised_tokens": supervised,
        "dropped_tokens": plan.dropped_tokens,
        "too_long": plan.too_long,
        "row_length": length,
        "rows": rows,
        "fill": int(plan.sizes.sum()) / (rows * length) if rows else 0.0,
        "histogram": [{"up_to": 2**p, "documents": int(n)} for p, n in enumerate(powers) if powers[: p + 1].any()],
        "sample": _sample(documents.with_format("numpy")[0], tokenizer),
    }


def _sample(document: dict[str, Ints], tokenizer: PreTrainedTokenizerBase) -> list[Run]:
    """Return a document's runs of text that are or are not supervised. A long one loses its middle."""
    ids, labels, runs = document["input_ids"], document["labels"], list[Run]()
    ends = [slice(_SAMPLE_TOKENS), slice(-_SAMPLE_TOKENS, None)] if len(ids) > 2 * _SAMPLE_TOKENS else [slice(None)]
    for end in ends:
        if runs:
            runs.append({"text": " […] ", "supervised": False})
        for supervised, run in itertools.groupby(zip(ids[end], labels[end].tolist()), lambda pair: pair[1] != IGNORE):
            runs.append({"text": tokenizer.decode([int(token) for token, _ in run]), "supervised": supervised})
    return runs
