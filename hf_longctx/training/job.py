"""Runs a recipe: check and read everything, then for each stage extend, train, measure and save."""

import contextlib
import gc
import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed

from hf_longctx.checkpoints.load import from_checkpoint, read_config
from hf_longctx.checkpoints.output import save, write_json
from hf_longctx.data.collate import PackingCollator
from hf_longctx.data.sources import as_source
from hf_longctx.evaluation import Reader, measure_perplexity
from hf_longctx.evaluation.answer import stop_tokens
from hf_longctx.evaluation.reports import add_to_card
from hf_longctx.evaluation.saved_verdict import verdict_on
from hf_longctx.hub.names import public_name
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.messages import InputError, logger
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.extension import set_extension
from hf_longctx.training.arguments import LongCtxTrainingArguments
from hf_longctx.training.lora import add_lora, lora_config
from hf_longctx.training.prepare import (
    Outline,
    chat_stops,
    new_config,
    outline,
    prepare_data,
    warn_if_too_large,
    weight_dtype,
)
from hf_longctx.training.published import repository_for
from hf_longctx.training.recall.train import train_recall
from hf_longctx.training.recipe import Recipe, Stage
from hf_longctx.training.resume import check_folder, claim_folder, only_run_in, settle_precision
from hf_longctx.training.trainer import LongCtxTrainer

Report = dict[str, Any]
_REPORT = "report.json"  # written last, so it marks a stage as finished
_HELD_OUT = "held-out parts of the training data"
_SHUFFLED_ROWS, _SHUFFLED_TOKENS = 1000, 1 << 22  # the most of a stream that is held to be shuffled
_ON_THE_CARD = ("pose", "across_documents", "dpo_params", "lora_targets", "lora_also_train")


def run_recipe(stages: list[Stage]) -> Report:
    """The last stage is saved in `output_dir`, and the others in folders inside it. Returns the last one's report,
    on the first rank."""
    shared = LongCtxTrainingArguments(**stages[0].arguments)
    with only_run_in(Path(shared.output_dir)) if shared.should_save else contextlib.nullcontext():
        return _run_stages(stages, shared)


def _run_stages(stages: list[Stage], shared: LongCtxTrainingArguments) -> Report:
    first, output = stages[0].recipe, Path(shared.output_dir)
    stages = settle_precision(output, stages)
    check_folder(output, stages)
    config = read_config(first.model)[1] if first.model else None
    tokenizer = load_tokenizer(first.tokenizer or str(first.model))
    config = config or new_config(first, tokenizer)
    if len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, but the model only {config.vocab_size:,}.")

    folders = [*(output / f"stage-{number}" for number in range(1, len(stages))), output]
    outlines: list[Outline] = []
    for index, stage in enumerate(stages):
        earlier = (outlines[-1].config, stages[index - 1].recipe) if index else (config, None)
        outlines.append(outline(stage.recipe, *earlier))
        warn_if_too_large(stage.recipe, outlines[-1], _arguments(stage, folders[index]))
    with shared.main_process_first(desc="reading the data"):
        data = {
            folder: prepare_data(recipe, planned, tokenizer, arguments["seed"])
            for (recipe, arguments), planned, folder in zip(stages, outlines, folders)
            if not (folder / _REPORT).is_file()
        }
    shared.distributed_state.wait_for_everyone()  # every rank has seen the folder unused
    repository = repository_for(shared) if shared.push_to_hub and shared.process_index == 0 else None
    if shared.should_save:
        claim_folder(output, stages)

    reports: list[Report] = []
    for index, (stage, folder) in enumerate(zip(stages, folders)):
        if folder not in data:
            logger.info(f"Stage {index + 1} is finished already.")
            reports.append(json.loads((folder / _REPORT).read_bytes()))
            continue
        if len(stages) > 1:
            logger.info(f"Stage {index + 1} of {len(stages)}: {stage.recipe.objective}.")
        source = str(folders[index - 1]) if index else first.model  # from disk, so that resuming changes nothing
        args = _arguments(stage, folder)
        run = _run_recall if stage.recipe.objective == "recall" else _run_stage
        report = run(stage.recipe, args, outlines[index], source, tokenizer, *data[folder])
        reports.append(report | {"earlier_stages": list(reports) if folder == output else []})
        if args.should_save:
            write_json(folder / _REPORT, reports[-1])
        args.distributed_state.wait_for_everyone()
    if shared.should_save and "verdict" not in reports[-1]:  # apart from the stage, so that stopping it loses nothing
        reports[-1]["verdict"] = _verdict(stages, outlines, [data.get(folder) for folder in folders], tokenizer, shared)
        write_json(output / _REPORT, reports[-1])
    if repository:
        logger.info(f"Pushed: {repository.upload(output).commit_url}")
    return reports[-1] if shared.process_index == 0 else {}


def _arguments(stage: Stage, folder: Path) -> Any:
    arguments: dict[str, Any] = stage.arguments | {"output_dir": str(folder), "push_to_hub": False}  # only the result
    if stage.recipe.objective != "dpo":
        return LongCtxTrainingArguments(**arguments)
    from hf_longctx.training.dpo import dpo_arguments

    return dpo_arguments(Stage(stage.recipe, arguments))


def _run_stage(
    recipe: Recipe,
    args: Any,
    stage: Outline,
    source: str | None,
    tokenizer: PreTrainedTokenizerBase,
    rows: Any,
    held_out: list[dict[str, Any]],
) -> Report:
    set_seed(args.seed)
    model = _load_model(recipe, stage, source, args.device)
    measured: dict[str, Report] = {}
    names = _names(recipe.eval_data) or [_HELD_OUT]

    def measure(moment: str) -> None:
        if held_out and recipe.objective != "dpo":
            reader, longest = Reader(model, tokenizer, name=moment), max(len(row["input_ids"]) for row in held_out)
            measured[moment] = measure_perplexity(reader, held_out, length=longest, short_length=0, data=names)
            logger.info(f"Held-out perplexity, {moment}: {measured[moment]['perplexity']:,.2f}")

    measure("before")
    if stage.extension:
        set_extension(model, **stage.extension)
        measure("extended")
    stops = chat_stops(tokenizer, rows)
    if recipe.streaming and args.train_sampling_strategy != "sequential" and not getattr(args, "carry_state", False):
        rows = rows.shuffle(args.seed, buffer_size=max(2, min(_SHUFFLED_ROWS, _SHUFFLED_TOKENS // stage.row_length)))
    trainer = _trainer(recipe, args, stage, model, tokenizer, rows, held_out)
    trainer.data_names = tuple(_names(recipe.data))
    trainer.recipe_settings = {"objective": recipe.objective, "row_length": stage.row_length}
    trainer.recipe_settings |= {name: value for name in _ON_THE_CARD if (value := getattr(recipe, name))}
    metrics = trainer.train(resume_from_checkpoint=recipe.resume).metrics
    if held_out and recipe.objective == "dpo":
        metrics |= trainer.evaluate()

    trained, history = trainer.model, model.config.history
    if trainer.is_fsdp_enabled:  # one rank gathers the weights into a plain model, and finishes the stage alone
        weights = trainer.accelerator.get_state_dict(trained)
        if not args.should_save:
            return {}
        model = _load_model(recipe, stage, source, args.device)
        trained = _with_lora(recipe, set_extension(model, **stage.extension) if stage.extension else model)
        trained.load_state_dict(weights)
    else:  # take off the autocast, so that the last measurement has the precision of the first
        trained = trainer.accelerator.unwrap_model(trained, keep_fp32_wrapper=False)
    if recipe.lora_rank:
        model = trained.merge_and_unload()
    model.config.update({"use_cache": True, "history": history})  # Trainer turned the cache off
    known = stop_tokens(model)
    if new := sorted(stops - set(known)):  # a base model would write on past the end of its turn
        model.generation_config.eos_token_id = [*known, *new]
    if args.should_save:  # before the last measurement, so that stopping it loses nothing
        save(model, tokenizer, Path(args.output_dir), stage.length)
    measure("after")
    if args.should_save and measured:
        add_to_card(Path(args.output_dir), list(measured.values()), measured["after"])
    return _report(recipe, args, stage, metrics, trainer.state.log_history, measured)


def _run_recall(
    recipe: Recipe, args: Any, stage: Outline, source: str | None, tokenizer: Any, texts: Any, _: Any
) -> Report:
    """One process does it: a step is a few hundred tokens."""
    if not args.should_save:
        return {}
    model, began = _load_model(recipe, stage, source, args.device), time.perf_counter()
    options = {"method": recipe.method, "method_params": recipe.method_params, "seed": args.seed}
    options |= {"steps": args.max_steps} if args.max_steps > 0 else {}
    if args.learning_rate != LongCtxTrainingArguments.learning_rate:  # else recall training's own default holds
        options["learning_rate"] = args.learning_rate
    log = train_recall(model, tokenizer, texts, stage.length, **options)
    assert model.config.history is not None  # the run is recorded there
    model.config.history["runs"][-1]["data"] = _names(recipe.data)
    save(model, tokenizer, Path(args.output_dir), stage.length)
    return _report(recipe, args, stage, {"train_runtime": time.perf_counter() - began}, log, {})


def _report(
    recipe: Recipe, args: Any, stage: Outline, metrics: Report, log: list[Any], measured: dict[str, Report]
) -> Report:
    return {
        "output_dir": args.output_dir,
        "objective": recipe.objective,
        "max_length": stage.length,
        "row_length": stage.row_length,
        "training": metrics,
        "log": log,
        "perplexity": _by_position(measured),
    }


def _verdict(stages: list[Stage], outlines: list[Outline], data: list[Any], tokenizer: Any, args: Any) -> Report | None:
    """The user's model beside the final one, on the held-out text of the last stage that has any.

    `data` holds what `prepare_data` gave for each stage, or None for those that an earlier run finished.
    """
    source, samples = stages[0].recipe.model, stages[-1].recipe.eval_documents
    if source is None or not samples or not outlines[-1].config.extension:
        return None
    held_out, names = list[dict[str, Any]](), list[str]()
    for (recipe, arguments), stage, prepared in reversed([*zip(stages, outlines, data)]):
        if recipe.objective != "dpo" and not held_out:
            held_out = (prepared or prepare_data(recipe, stage, tokenizer, arguments["seed"]))[1]
            names = _names(recipe.eval_data) or [_HELD_OUT]
    gc.collect()  # the trainer and its model refer to each other
    return verdict_on(Path(args.output_dir), source, tokenizer, held_out, names, samples=samples, device=args.device)


def _load_model(recipe: Recipe, stage: Outline, source: str | None, device: torch.device) -> CausalLM:
    dtype = weight_dtype(recipe, device)
    if source is None:
        return AutoModelForCausalLM.from_config(stage.config, dtype=getattr(torch, dtype)).to(device)
    return from_checkpoint(source, dtype=dtype).to(device)


def _trainer(
    recipe: Recipe,
    args: Any,
    stage: Outline,
    model: CausalLM,
    tokenizer: Any,
    rows: Any,
    held_out: list[dict[str, Any]],
) -> Any:
    if recipe.objective == "dpo":
        from datasets import Dataset

        from hf_longctx.training.dpo import dpo_trainer

        lora = recipe.lora_rank and lora_config(
            model, recipe.lora_rank, recipe.lora_alpha, recipe.lora_targets, recipe.lora_also_train
        )
        return dpo_trainer(
            model, args, rows, Dataset.from_list(held_out) if held_out else None, tokenizer, lora or None
        )
    pose_length = stage.length if recipe.pose else None
    collator = PackingCollator(across_documents=recipe.across_documents, pose_length=pose_length, seed=args.seed)
    return LongCtxTrainer(_with_lora(recipe, model), args, collator, rows, held_out or None, processing_class=tokenizer)


def _with_lora(recipe: Recipe, model: CausalLM) -> Any:
    options: Any = {
        "alpha": recipe.lora_alpha,
        "targets": recipe.lora_targets,
        "also_train": recipe.lora_also_train or (),
    }
    return add_lora(model, recipe.lora_rank, **options) if recipe.lora_rank else model


def _names(sources: list[str] | None) -> list[str]:
    return [public_name(str(as_source(source))) for source in sources or []]


def _by_position(measured: dict[str, Report]) -> list[dict[str, float]]:
    return [
        {name: rows[0][name] for name in ("begin", "end", "tokens")}
        | {moment: row["perplexity"] for moment, row in zip(measured, rows)}
        for rows in zip(*(report["positions"] for report in measured.values()))
    ]
