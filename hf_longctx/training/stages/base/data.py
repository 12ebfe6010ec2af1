"""Reads a stage's data, sets text aside to measure on, and mixes the rows of several sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset, concatenate_datasets, interleave_datasets
from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.data.corpus import load_corpus
from hf_longctx.data.holdout import hold_out, mask_seen, without_copies, without_endings
from hf_longctx.inference.losses import Document
from hf_longctx.messages import InputError, logger
from hf_longctx.training.stages.base.plan import StagePlan

Rows: TypeAlias = Dataset | IterableDataset
_MOST_REPEATED_ROWS = 10_000_000
_SHUFFLED_ROWS, _SHUFFLED_TOKENS = 1000, 1 << 22  # the most of a stream that is held to be shuffled


@dataclass(frozen=True)
class StageData:
    parts: list[Rows]  # the documents to train on: one part for each weighted source, or else one in all
    held_out: Sequence[Document] = ()  # text to measure on. What training also sees of it is no label.
    eval_documents: Dataset | None = None  # all of `eval_data`
    rows: Rows | None = None  # what the trainer trains on, if that is known beforehand
    eval_rows: Rows | Sequence[Document] | None = None  # and what it evaluates
    reach: int | None = None  # the most tokens of those rows that see each other


def read_documents(plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
    """Read `data` and `eval_data`. A document of the second is not trained on, under whatever name it comes."""
    stage = plan.stage
    options = stage.shape, stage.skip_bad_rows
    parts = [load_corpus(source, tokenizer, *options, stage.streams()).documents for source in plan.sources]
    if not plan.sources[0].weight:
        parts = [concatenate_datasets(parts)]
    if not plan.eval_sources:
        return StageData(parts)
    others = concatenate_datasets([load_corpus(source, tokenizer, *options).documents for source in plan.eval_sources])
    if not plan.keeps_copies:
        parts = [without_copies(part, others) for part in parts]
    return StageData(parts, eval_documents=others)


def read_texts(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, length: int) -> StageData:
    """Read the documents, and hold out up to `length` tokens from each of `eval_documents` of them."""
    data, count = read_documents(plan, tokenizer), plan.stage.eval_documents
    if (given := data.eval_documents) is not None:
        first = [cut(row, length) for row in given.with_format("numpy").select(range(min(len(given), count)))]
        return StageData(data.parts, first if plan.stage.streams() else mask_seen(first, data.parts), given)
    if plan.stage.streams():
        return data

    parts = [without_endings(part, plan.reserved) for part in data.parts]
    held_out: list[Document] = []
    for index in range(len(parts)):  # the sources take turns
        parts[index], held = hold_out(parts[index], len(range(index, count, len(parts))), length, plan.keeps_copies)
        others = [other for other in range(len(parts)) if other != index]
        for other in () if plan.keeps_copies else others:
            parts[other] = without_endings(parts[other], held)
        held_out += mask_seen(held, [parts[other] for other in others])
    return StageData(parts, held_out)


def cut(row: dict[str, Any], length: int) -> Document:
    return {name: row[name][:length].tolist() for name in ("input_ids", "labels")}


def mix(plan: StagePlan, parts: list[Rows]) -> Rows:
    """Draw rows from the parts by their weights. The smaller parts repeat, so that none loses a row."""
    rows, seed, weights = parts[0], plan.arguments.seed, [source.weight or 1 for source in plan.sources]
    if len(parts) > 1:
        shares = [weight / sum(weights) for weight in weights]
        if not plan.stage.streams():
            needed = max(len(part) / share for part, share in zip(parts, shares))
            if needed > max(_MOST_REPEATED_ROWS, 10 * sum(map(len, parts))):
                raise InputError(
                    f"Using every source once takes {needed:.1e} rows at these weights. Bring them closer."
                )
            parts = [part.shuffle(seed) for part in parts]
        rows = interleave_datasets(parts, shares, seed, stopping_strategy="all_exhausted")
    if plan.stage.streams():
        next(iter(rows), None)  # a fault at its beginning shows before the model loads
    else:
        logger.info(f"The data makes {len(rows):,} rows of up to {plan.row_length:,} tokens.")
    return rows


def shuffled(rows: Rows, plan: StagePlan, args: TrainingArguments) -> Rows:
    """Shuffle a stream, which `Trainer` would read in its order."""
    if not plan.stage.streams() or args.train_sampling_strategy == "sequential" or args.carry_state:
        return rows
    size = max(2, min(_SHUFFLED_ROWS, _SHUFFLED_TOKENS // plan.row_length))
    return rows.shuffle(args.seed if args.data_seed is None else args.data_seed, buffer_size=size)
