"""Reads a stage's data, sets text aside to measure on, and mixes the rows of several sources."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from datasets import Dataset, IterableDataset, concatenate_datasets, interleave_datasets
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.corpus import Objective as Shape
from hf_longctx.data.corpus import load_corpus
from hf_longctx.data.holdout import hold_out
from hf_longctx.inference.losses import Document
from hf_longctx.messages import InputError, logger
from hf_longctx.training.recall.text import Texts
from hf_longctx.training.recipe.stage import StagePlan

Rows: TypeAlias = Dataset | IterableDataset
_MOST_REPEATED_ROWS = 10_000_000


class StageData(NamedTuple):
    parts: list[Rows]  # the documents to train on: one part for each weighted source, or else one in all
    held_out: Sequence[Document] = ()  # text to measure perplexity and the verdict on
    rows: Rows | None = None  # what the trainer trains on
    eval_rows: Rows | Sequence[Document] | None = None  # and what it evaluates
    verdict_text: Sequence[Document] = ()  # enough of `eval_data` for all rows of the verdict, which then reads this


def read_parts(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, shape: Shape) -> tuple[list[Rows], Dataset | None]:
    """Return the parts of the training data, and the documents of `eval_data` if there is any."""
    skip, streaming = plan.recipe.skip_bad_rows, plan.recipe.streaming
    parts = [load_corpus(source, tokenizer, shape, skip, streaming).documents for source in plan.sources]
    others = [load_corpus(source, tokenizer, shape, skip).documents for source in plan.eval_sources]
    parts = parts if plan.sources[0].weight else [concatenate_datasets(parts)]
    return parts, concatenate_datasets(others) if others else None


def read_texts(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, shape: Shape, length: int) -> StageData:
    """Read the documents, and hold out up to `length` tokens from each of `eval_documents` of them."""
    (parts, others), count = read_parts(plan, tokenizer, shape), plan.recipe.eval_documents
    if others is not None:
        others = others.with_format("numpy")
        first = [_cut(row, length) for row in others.select(range(min(len(others), count)))]
        return StageData(parts, first, verdict_text=_first_tokens(others, plan.length * count))
    held_out: list[Document] = []
    if not plan.recipe.streaming:
        for index, part in enumerate(parts):  # the sources take turns
            parts[index], held = hold_out(part, len(range(index, count, len(parts))), length)
            held_out += held
    return StageData(parts, held_out)


def _cut(row: dict[str, Any], length: int) -> Document:
    return {name: row[name][:length].tolist() for name in ("input_ids", "labels")}


def _first_tokens(documents: Dataset, count: int) -> list[Document]:
    """As many of the documents as hold `count` tokens together, with the last one cut."""
    taken: list[Document] = []
    for row in documents:
        if count <= 0:
            break
        taken.append(_cut(row, count))
        count -= len(row["input_ids"])
    return taken


def texts_of(plan: StagePlan, data: StageData) -> Texts:
    """The stage's documents, for drawing stretches of text by the sources' weights."""
    parts = [part.with_format("numpy") for part in data.parts]  # so that no draw makes a list of a whole book
    return Texts(parts, [source.weight for source in plan.sources if source.weight] or None)


def mix(plan: StagePlan, parts: list[Rows]) -> Rows:
    """Draw rows from the parts by their weights. The smaller parts repeat, so that none loses a row."""
    rows, seed, weights = parts[0], plan.arguments["seed"], [source.weight or 1 for source in plan.sources]
    if len(parts) > 1:
        shares = [weight / sum(weights) for weight in weights]
        if not plan.recipe.streaming:
            needed = max(len(part) / share for part, share in zip(parts, shares))
            if needed > max(_MOST_REPEATED_ROWS, 10 * sum(map(len, parts))):
                raise InputError(
                    f"Using every source once takes {needed:.1e} rows at these weights. Bring them closer."
                )
            parts = [part.shuffle(seed) for part in parts]
        rows = interleave_datasets(parts, shares, seed, stopping_strategy="all_exhausted")
    if plan.recipe.streaming:
        next(iter(rows), None)  # a fault at its beginning shows before the model loads
    else:
        logger.info(f"The data makes {len(rows):,} rows of up to {plan.row_length:,} tokens.")
    return rows


def may_have_trained_on(plan: StagePlan, data: StageData, other: StagePlan, held_out: Sequence[Document]) -> bool:
    """Whether a stage may have trained on text that `other` held out. Any two data sets on the Hub may be the same."""
    trained, measured = (
        {path.resolve() for source in sources for path in source.files} | {"hub" for s in sources if not s.files}
        for sources in (plan.sources, other.eval_sources or other.sources)
    )
    kept = [row["input_ids"] for row in data.held_out if not plan.eval_sources]  # the ends of its longest documents
    spared = all(any(ids[-len(row["input_ids"]) :] == row["input_ids"] for ids in kept) for row in held_out)
    return bool(trained & measured) and not spared and not (plan is other and plan.eval_sources)
