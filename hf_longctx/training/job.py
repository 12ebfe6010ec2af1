"""Runs a recipe: check, read, extend, train, measure, save."""

import dataclasses
import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.checkpoints.output import check_unused, save
from hf_longctx.checkpoints.tokenizer import load_tokenizer
from hf_longctx.data.collate import PackingCollator
from hf_longctx.data.holdout import hold_out
from hf_longctx.data.pack import pack_dataset
from hf_longctx.data.read import find_files
from hf_longctx.data.tokenize import tokenize_files
from hf_longctx.evaluation.perplexity import PositionLosses, position_losses
from hf_longctx.messages import InputError, logger, unknown
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig, LongCtxConfig, LongCtxHybridConfig
from hf_longctx.models.extension import extend_context
from hf_longctx.training.arguments import LongCtxTrainingArguments
from hf_longctx.training.lora import add_lora
from hf_longctx.training.recipe import Recipe
from hf_longctx.training.trainer import LongCtxTrainer


def run_recipe(recipe: Recipe, args: LongCtxTrainingArguments) -> dict[str, Any]:
    """Returns the report, which is also saved as `report.json`. All that can be checked is, before weights load."""
    output = Path(args.output_dir)
    if not args.resume_from_checkpoint:
        check_unused(output)
    elif not Path(args.resume_from_checkpoint, "trainer_state.json").is_file():
        raise InputError(f"resume_from_checkpoint: {args.resume_from_checkpoint} is not a training checkpoint.")
    files, eval_files = find_files(recipe.data or []), find_files(recipe.eval_data or [])
    reserved = {path.resolve() for path in eval_files}  # not trained on, even if they lie in a folder of `data`
    if not (files := [path for path in files if path.resolve() not in reserved]):
        raise InputError("Every file of data is also in eval_data, which leaves nothing to train on.")
    config = read_config(recipe.model)[1] if recipe.model else None
    tokenizer = load_tokenizer(recipe.tokenizer or str(recipe.model))
    config = config or _new_config(recipe, tokenizer)
    if len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, but the model only {config.vocab_size:,}.")
    length = recipe.max_length or config.context_length
    row_length = recipe.row_length or length
    if row_length > length:
        raise InputError(f"row_length ({row_length:,}) must not exceed max_length ({length:,}).")
    if recipe.pose and not (config.uses_rope and row_length < length):
        raise InputError("pose needs a model with RoPE, and a row_length below max_length.")
    extends = _extend(deepcopy(config), recipe, length)

    documents = tokenize_files(files, tokenizer, recipe.text_field)
    if eval_files:
        measured = tokenize_files(eval_files, tokenizer, recipe.text_field)[: recipe.eval_documents]["input_ids"]
        held_out = [ids[:length] for ids in measured if len(ids) > 1]
    else:
        documents, held_out = hold_out(documents, recipe.eval_documents, length)
    rows = pack_dataset(documents, row_length, overflow=recipe.overflow)
    logger.info(f"Packed {len(documents):,} documents into {len(rows):,} rows of up to {row_length:,} tokens.")
    output.mkdir(parents=True, exist_ok=True)

    set_seed(args.seed)
    model = _load_model(recipe, config, args.device)
    trained = add_lora(model, recipe.lora_rank, recipe.lora_alpha, recipe.lora_targets) if recipe.lora_rank else model
    losses: dict[str, PositionLosses] = {}

    def measure(stage: str) -> None:
        if held_out:
            losses[stage] = position_losses(model, held_out, progress=f"Perplexity, {stage}")
            logger.info(f"Held-out perplexity, {stage}: {losses[stage].perplexity():,.2f}")

    measure("before")
    if extends:
        _extend(model.config, recipe, length)
        measure("extended")
    pose_length = length if recipe.pose else None
    collator = PackingCollator(across_documents=recipe.across_documents, pose_length=pose_length, seed=args.seed)
    eval_rows = [{"input_ids": ids} for ids in held_out] or None
    trainer = LongCtxTrainer(trained, args, collator, rows, eval_rows, processing_class=tokenizer)
    metrics = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics

    if recipe.lora_rank:
        model = trained.merge_and_unload()
    model.config.use_cache = True  # Trainer turned it off
    if args.should_save:  # before the last measurement, so that stopping it loses nothing
        save(model, tokenizer, output, length)
    measure("after")
    report = {"output_dir": str(output), "max_length": length, "training": metrics, "perplexity": _by_position(losses)}
    if args.should_save:
        (output / "report.json").write_text(json.dumps(report, indent=2), encoding="utf-8")
    return report


def _new_config(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> BackboneConfig:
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


def _extend(config: BackboneConfig, recipe: Recipe, length: int) -> bool:
    """Whether there was anything to extend."""
    if not (recipe.method or recipe.method_params or (config.uses_rope and length > config.context_length)):
        return False
    extend_context(config, length, recipe.method or "yarn", **recipe.method_params or {})
    return True


def _load_model(recipe: Recipe, config: BackboneConfig, device: torch.device) -> CausalLM:
    # Small updates vanish in half precision, and most CPUs are faster in float32 anyway.
    dtype = "float32" if recipe.dtype == "auto" and (device.type == "cpu" or not recipe.lora_rank) else recipe.dtype
    if recipe.model is None:
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).to(device)
    return from_checkpoint(recipe.model, dtype=dtype).to(device)


def _by_position(losses: dict[str, PositionLosses]) -> list[dict[str, float]]:
    if not losses:
        return []
    return [
        {"begin": begin, "end": end, "tokens": losses["before"].tokens(begin, end)}
        | {stage: measured.perplexity(begin, end) for stage, measured in losses.items()}
        for begin, end in losses["before"].ranges()
    ]
