"""Everything about a stage that needs no weights: its config, its lengths and its data. Bad input ends here."""

import dataclasses
import itertools
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedTokenizerBase

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.data.corpus import Objective, load_corpus
from hf_longctx.data.encode import Encoder
from hf_longctx.data.holdout import hold_out
from hf_longctx.data.pack import pack_dataset
from hf_longctx.data.sources import Source, as_source
from hf_longctx.messages import InputError, logger, unknown
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.extension import extend_context, make_plan
from hf_longctx.planning.memory import Setup, training_bytes
from hf_longctx.planning.steps import skeleton
from hf_longctx.training.lora import lora_config
from hf_longctx.training.recall.extension import recall_extension
from hf_longctx.training.recall.text import Texts
from hf_longctx.training.recipe import Recipe

_MOST_REPEATED_ROWS, _SAMPLED_ROWS = 10_000_000, 16


@dataclass(frozen=True)
class Outline:
    config: BackboneConfig  # after any extension
    extension: dict[str, Any] | None  # the arguments of extend_context
    length: int
    row_length: int
    sources: list[Source]
    eval_sources: list[Source]


def new_config(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> BackboneConfig:
    if recipe.lora_rank or recipe.method or recipe.method_params:
        raise InputError("lora_rank and method adapt a trained model. A new architecture takes neither.")
    given = recipe.architecture or {}
    known = [field.name for field in dataclasses.fields(LongCtxHybridConfig)]
    kind = LongCtxHybridConfig if "mixers" in given else LongCtxConfig
    for name in given:
        if name not in (*known, "rms_norm_eps", "rope_theta"):
            raise unknown("architecture field", name, known)
        if name in known and name not in kind.__dataclass_fields__:
            raise InputError(f"architecture: {name} belongs to a hybrid, which also needs `mixers`.")
    fields = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    fields |= {"vocab_size": len(tokenizer)} | ({"max_position_embeddings": n} if (n := recipe.max_length) else {})
    try:
        return kind(**fields | given)
    except StrictDataclassError as error:
        raise InputError(f"architecture: {error.__cause__}") from error


def outline(recipe: Recipe, config: BackboneConfig, earlier: Recipe | None) -> Outline:
    """`config` is the model as the stage finds it, and `earlier` is the stage before."""
    config, length, extension = deepcopy(config), recipe.max_length or config.context_length, None
    asked = recipe.method, recipe.method_params
    is_new = any(asked) and (earlier is None or asked != (earlier.method, earlier.method_params))
    if recipe.objective == "recall":
        if extension := recall_extension(config, length, *asked):
            extend_context(config, **extension)
    elif is_new or (config.uses_rope and length > config.context_length):
        method = recipe.method or (config.extension or {}).get("method", "yarn")
        extension = {"max_length": length, "method": method, **(recipe.method_params or {})}
        extend_context(config, **extension)

    row_length = recipe.row_length or length
    if recipe.objective == "dpo" and config.extension and not recipe.row_length:
        row_length = min(length, make_plan(config, config.context_length).length)
    if row_length > length:
        raise InputError(f"row_length ({row_length:,}) must not exceed max_length ({length:,}).")
    if recipe.pose and not (config.uses_rope and row_length < length):
        raise InputError("pose needs a model with RoPE, and a row_length below max_length.")
    if recipe.pose and config.self_extend:
        raise InputError("pose does not go with self_extend, which groups positions only in rows that are long.")
    if recipe.lora_rank:
        empty: Any = skeleton(config)
        lora_config(empty, recipe.lora_rank, recipe.lora_alpha, recipe.lora_targets, recipe.lora_also_train)

    sources = [as_source(given, recipe.columns).open(recipe.streaming) for given in recipe.data or []]
    eval_sources = [as_source(given, recipe.columns).open() for given in recipe.eval_data or []]
    if len({source.weight is None for source in sources}) > 1:
        raise InputError("Give a weight to every source of data, or to none.")
    reserved = {path.resolve() for source in eval_sources for path in source.files}
    for index, source in enumerate(sources):  # held-out files are not trained on, even if they lie in a folder of data
        sources[index] = replace(source, files=tuple(path for path in source.files if path.resolve() not in reserved))
        if source.files and not sources[index].files:
            raise InputError(f"Every file of {source} is also in eval_data, which leaves nothing to train on.")
    return Outline(config, extension, length, row_length, sources, eval_sources)


def weight_dtype(recipe: Recipe, device: torch.device) -> str:
    """Small updates vanish in half precision, and most CPUs are faster in float32 anyway."""
    return "float32" if recipe.dtype == "auto" and (device.type == "cpu" or not recipe.lora_rank) else recipe.dtype


def warn_if_too_large(recipe: Recipe, stage: Outline, args: Any) -> None:
    if args.device.type not in ("cpu", "cuda") or recipe.objective == "recall":  # its steps hold no long row
        return
    on_cpu, dtype = args.device.type == "cpu", weight_dtype(recipe, args.device)
    weights = ((stage.config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)).itemsize
    setup = Setup(
        itemsize=2 if args.mixed_precision in ("bf16", "fp16") else weights,
        weight_itemsize=weights,
        lora_rank=recipe.lora_rank,
        checkpointing=bool(getattr(args, CHECKPOINTING)),
        offload=getattr(args, "offload_checkpoints", False),
        chunk_size=getattr(args, "chunk_size", None),
        shards=args.world_size if args.fsdp else 1,
        sequence_parallel_size=getattr(args, "sequence_parallel_size", 1),
        on_cpu=on_cpu,
    )
    tokens = stage.row_length * args.per_device_train_batch_size * (2 if recipe.objective == "dpo" else 1)
    needed = sum(training_bytes(skeleton(stage.config), tokens, 0, setup).values())
    present = psutil.virtual_memory().total if on_cpu else torch.cuda.get_device_properties(args.device).total_memory
    if needed > present:
        logger.warning(
            f"This run will not fit: a step of {tokens:,} tokens needs about {needed / 1e9:,.0f} GB, and the device "
            f"has {present / 1e9:,.0f} GB. `hf-longctx plan` with --memory shows what would."
        )


def prepare_data(
    recipe: Recipe, stage: Outline, tokenizer: PreTrainedTokenizerBase, seed: int
) -> tuple[Any, list[dict[str, Any]]]:
    """The rows to train on, or for recall training its `Texts`, and the held-out documents."""
    import datasets

    objective: Objective = "pretrain" if recipe.objective == "recall" else recipe.objective
    is_recall = recipe.objective == "recall"
    held_length = stage.length * recipe.eval_documents if is_recall else stage.length  # one book can give every row

    def load(sources: list[Source], streaming: bool = False) -> list[Any]:
        return [load_corpus(s, tokenizer, objective, recipe.skip_bad_rows, streaming).documents for s in sources]

    def to_rows(documents: Any) -> Any:
        if recipe.objective == "dpo":
            return _pairs_that_fit(documents, stage.row_length)
        options: Any = {"overflow": recipe.overflow, "strategy": recipe.packing, "cut_answers": recipe.cut_answers}
        return pack_dataset(documents, stage.row_length, **options)

    weights = [source.weight for source in stage.sources if source.weight]
    parts, held_out = load(stage.sources, recipe.streaming), []
    parts = parts if weights else [datasets.concatenate_datasets(parts)]
    if stage.eval_sources and recipe.objective == "dpo":
        held_out = list(to_rows(datasets.concatenate_datasets(load(stage.eval_sources))))
    elif stage.eval_sources:
        measured = datasets.concatenate_datasets(load(stage.eval_sources))
        measured = measured.select(range(min(len(measured), recipe.eval_documents)))
        held_out = [{name: row[name][:held_length] for name in ("input_ids", "labels")} for row in measured]
    elif not recipe.streaming and recipe.objective != "dpo":
        for index, part in enumerate(parts):  # the sources take turns
            parts[index], held = hold_out(part, len(range(index, recipe.eval_documents, len(parts))), held_length)
            held_out += held

    if is_recall:
        return Texts(parts, weights or None), held_out
    rows = [to_rows(part) for part in parts]
    if len(rows) > 1:  # the smaller sources repeat, so that none loses a row
        shares = [weight / sum(weights) for weight in weights]
        if not recipe.streaming:
            _check_repeats(list(map(len, rows)), shares)
            rows = [part.shuffle(seed) for part in rows]
        rows = [datasets.interleave_datasets(rows, shares, seed, stopping_strategy="all_exhausted")]
    if recipe.streaming:
        next(iter(rows[0]), None)  # a fault at its beginning shows before the model loads
    else:
        if objective != "dpo" and not any(max(row["labels"]) >= 0 for row in rows[0]):
            raise InputError(f"No answer is left in rows of {stage.row_length:,} tokens. Raise the length.")
        logger.info(
            f"{sum(map(len, parts)):,} documents make {len(rows[0]):,} rows of up to {stage.row_length:,} tokens."
        )
    return rows[0], held_out


def _check_repeats(sizes: list[int], shares: list[float]) -> None:
    needed = max(size / share for size, share in zip(sizes, shares))
    if needed > max(_MOST_REPEATED_ROWS, 10 * sum(sizes)):
        raise InputError(f"With these weights, using every source once takes {needed:.1e} rows. Bring them closer.")


def chat_stops(tokenizer: PreTrainedTokenizerBase, rows: Any) -> set[int]:
    """The tokens with which the chat template ends an answer, of those that the first rows teach."""
    encoder = Encoder(tokenizer)
    try:
        template = encoder.template
    except InputError:  # there is none, so there are no chats
        return set()
    taught = {i for row in itertools.islice(rows, _SAMPLED_ROWS) for i in row.get("labels") or row["chosen_ids"]}
    return taught & set(tokenizer.convert_tokens_to_ids(template.stop_tokens()))


def _pairs_that_fit(pairs: Any, length: int) -> Any:
    def fits(pair: dict[str, list[int]]) -> bool:
        return len(pair["prompt_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"])) <= length

    kept = pairs.filter(fits)
    if not hasattr(pairs, "__len__"):
        logger.warning(f"Pairs in the stream that are longer than {length:,} tokens are dropped.")
    elif not len(kept):
        raise InputError(f"No pair fits in {length:,} tokens. Raise row_length.")
    elif len(kept) < len(pairs):
        logger.warning(
            f"{len(pairs) - len(kept):,} of {len(pairs):,} pairs are longer than {length:,} tokens and were dropped."
        )
    return kept
