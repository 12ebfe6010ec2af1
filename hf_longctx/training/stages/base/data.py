"""Reads a stage's data, sets text aside to measure on, and mixes the rows of several sources."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset, concatenate_datasets, interleave_datasets
from transformers import PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.data.corpus import load_corpus
from hf_longctx.data.holdout import has_labels, hold_out, mask_seen, without_copies, without_endings
from hf_longctx.inference.losses import Document
from hf_longctx.messages import InputError, logger
from hf_longctx.training.stages.base.plan import StagePlan

Rows: TypeAlias = Dataset | IterableDataset
_MOST_REPEATED_ROWS = 10_000_000
_SHUFFLED_ROWS, _SHUFFLED_TOKENS = 1000, 1 << 22  # the most of a stream that is held to be shuffled


@dataclass(frozen=True)
class StageData:
    parts: list[Rows]  # the documents to train on: one part for each weighted source, or else one in all
    held_out: Sequence[Document] = ()  # text to measure perplexity on. What training also sees of it is no label.
    set_aside: Sequence[Document] = ()  # all that is not trained on, as far as a verdict may read it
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
    if not plan.is_first_format:
        parts = [without_copies(part, others) for part in parts]
    return StageData(parts, eval_documents=others)


def read_texts(plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
    """Read the documents, and set text aside: a row's length of `eval_documents` of them, and more for a verdict."""
    data, count, length = read_documents(plan, tokenizer), plan.stage.eval_documents, plan.length
    if (given := data.eval_documents) is not None:
        rows = given.with_format("numpy")
        first = [_cut(row, length) for row in rows.select(range(min(len(rows), count)))]
        measured = first if plan.stage.streams() else mask_seen(first, data.parts)
        return StageData(data.parts, measured, _first_tokens(rows, plan.verdict_tokens), given)
    if plan.stage.streams():
        return data

    parts, aside = _set_aside(plan, [without_endings(part, plan.reserved) for part in data.parts])
    ends = ({name: tokens[-length:] for name, tokens in document.items()} for document in aside)
    return StageData(parts, list(filter(has_labels, ends)), aside)


def _set_aside(plan: StagePlan, parts: list[Dataset]) -> tuple[list[Dataset], list[Document]]:
    """Take the ends of the longest documents from the parts, which take turns."""
    count, is_old = plan.stage.eval_documents, plan.is_first_format
    aside: list[Document] = []
    for index in range(min(len(parts), count)):
        own = len(range(index, count, len(parts)))
        wanted = 0 if is_old else plan.verdict_tokens * own // count
        parts[index], held = hold_out(parts[index], own, plan.length, wanted, keep_copies=is_old)
        others = [other for other in range(len(parts)) if other != index]
        if not is_old:
            for other in others:
                parts[other] = without_endings(parts[other], held)
        aside += mask_seen(held, [parts[other] for other in others])
    return parts, aside


def _cut(row: dict[str, Any], length: int) -> Document:
    return {name: row[name][:length].tolist() for name in ("input_ids", "labels")}


def _first_tokens(documents: Dataset, count: int) -> list[Document]:
    """Return as many of the documents as hold `count` tokens together, with the last one cut."""
    taken: list[Document] = []
    for row in documents:
        if count <= 0:
            break
        taken.append(_cut(row, count))
        count -= len(row["input_ids"])
    return taken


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
