"""What a source holds, and how it will pack."""

import itertools
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.corpus import LEFT_OUT, Corpus
from hf_longctx.data.pack import document_lengths, plan_packing
from hf_longctx.ops.logprobs import IGNORE

_SAMPLE_TOKENS = 400  # from each end


def summarise(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, length: int, **packing: Any) -> dict[str, Any]:
    """`tokens` and `supervised_tokens` are counted before packing. A document's first token is never supervised."""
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
        "tokens": int(lengths.sum()),
        "supervised_tokens": supervised,
        "dropped_tokens": plan.dropped_tokens,
        "too_long": plan.too_long,
        "row_length": length,
        "rows": rows,
        "fill": int(plan.sizes.sum()) / (rows * length) if rows else 0.0,
        "histogram": [{"up_to": 2**p, "documents": int(n)} for p, n in enumerate(powers) if powers[: p + 1].any()],
        "sample": _sample(documents[0], tokenizer),
    }


def _sample(document: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    """Runs of text that are or are not supervised. A long one loses its middle."""
    tokens = list(zip(document["input_ids"], document["labels"]))
    ends = [tokens] if len(tokens) <= 2 * _SAMPLE_TOKENS else [tokens[:_SAMPLE_TOKENS], tokens[-_SAMPLE_TOKENS:]]
    runs: list[dict[str, Any]] = []
    for end in ends:
        runs += [{"text": " […] ", "supervised": False}] * bool(runs)
        for supervised, run in itertools.groupby(end, lambda token: token[1] != IGNORE):
            runs.append({"text": tokenizer.decode([token for token, _ in run]), "supervised": supervised})
    return runs
