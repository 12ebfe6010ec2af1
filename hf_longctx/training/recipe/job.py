"""Runs a recipe: it checks all settings and reads all data, runs each stage, and gives the verdict."""

import contextlib
import gc
import json
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from hf_longctx.checkpoints.load import read_config
from hf_longctx.evaluation.reports.files import REPORT, headline
from hf_longctx.evaluation.saved_verdict import verdict_on
from hf_longctx.evaluation.verdict import VerdictReport
from hf_longctx.hub.tokenizer import load_tokenizer
from hf_longctx.messages import InputError, logger
from hf_longctx.outputs.whole import write_json
from hf_longctx.training.engine.arguments import LongCtxTrainingArguments
from hf_longctx.training.engine.publishing_trainer import repository_for
from hf_longctx.training.objectives import OBJECTIVES
from hf_longctx.training.recipe.fields import Stage
from hf_longctx.training.recipe.forecast import Forecast, forecast
from hf_longctx.training.recipe.plan import new_config, plan_stages
from hf_longctx.training.recipe.resume import check_folder, claim_folder, only_run_in, settle_precision
from hf_longctx.training.recipe.stage import StagePlan, StageReport
from hf_longctx.training.recipe.stage_data import StageData, may_have_trained_on
from hf_longctx.training.recipe.tracking import perplexities, track


def run_recipe(stages: list[Stage]) -> StageReport | None:
    """Run the stages that are not finished yet. The first rank returns the last one's report."""
    shared = LongCtxTrainingArguments(**stages[0].arguments)
    with only_run_in(Path(shared.output_dir)) if shared.should_save else contextlib.nullcontext():
        return _run_stages(stages, shared)


def dry_run(stages: list[Stage]) -> dict[str, list[Forecast]] | None:
    """Check all that a run checks, and forecast its unfinished stages. Nothing is written to `output_dir`."""
    shared = LongCtxTrainingArguments(**stages[0].arguments)
    _, tokenizer, plans, data = _prepare(stages, shared)
    found = [forecast(plan, tokenizer, own_data) for plan, own_data in zip(plans, data) if own_data]
    return {"stages": found} if shared.process_index == 0 else None


def _prepare(
    stages: list[Stage], shared: LongCtxTrainingArguments
) -> tuple[list[Stage], PreTrainedTokenizerBase, list[StagePlan], list[StageData | None]]:
    """Settle and check the settings, plan the stages, and read the data of those that are not finished."""
    first, output = stages[0].recipe, Path(shared.output_dir)
    stages = settle_precision(output, stages)
    check_folder(output, stages)
    config = read_config(first.model)[1] if first.model else None
    tokenizer = load_tokenizer(first.tokenizer or str(first.model))
    config = config or new_config(first, tokenizer)
    if len(tokenizer) > config.vocab_size:
        raise InputError(f"The tokenizer has {len(tokenizer):,} tokens, but the model only {config.vocab_size:,}.")
    plans = plan_stages(stages, config, output)
    with shared.main_process_first(desc="reading the data"):  # a stage's report is written last, when it is finished
        data = [None if (plan.folder / REPORT).is_file() else _read_data(plan, tokenizer) for plan in plans]
    return stages, tokenizer, plans, data


def _run_stages(stages: list[Stage], shared: LongCtxTrainingArguments) -> StageReport | None:
    output = Path(shared.output_dir)
    stages, tokenizer, plans, data = _prepare(stages, shared)
    shared.distributed_state.wait_for_everyone()  # every rank has seen the folder unused
    repository = repository_for(shared) if shared.push_to_hub and shared.process_index == 0 else None
    if shared.should_save:
        claim_folder(output, stages)

    reports: list[StageReport] = []
    for number, (plan, own_data) in enumerate(zip(plans, data), 1):
        logger.info(f"Stage {number} " + (f"of {len(plans)}: {plan.recipe.objective}." if own_data else "is finished."))
        if own_data is None:
            reports.append(json.loads((plan.folder / REPORT).read_bytes()))
            continue
        objective = OBJECTIVES[plan.recipe.objective]
        report = objective.run(plan, tokenizer, own_data)
        reports.append(report | {"earlier_stages": list(reports) if plan.folder == output else []})
        if shared.should_save:
            write_json(plan.folder / REPORT, reports[-1])
            track(plan, report, perplexities(report), () if objective.uses_trainer else report["log"])
        shared.distributed_state.wait_for_everyone()
    if shared.should_save and "verdict" not in reports[-1]:  # apart from the stage, so that stopping it loses nothing
        reports[-1]["verdict"] = verdict = _verdict(plans, data, tokenizer, shared.device)
        write_json(output / REPORT, reports[-1])
        track(plans[-1], reports[-1], headline(verdict) if verdict else {})
    if repository:
        logger.info(f"Pushed: {repository.upload(output).commit_url}")
    return reports[-1] if shared.process_index == 0 else None


def _read_data(plan: StagePlan, tokenizer: PreTrainedTokenizerBase) -> StageData:
    data, arguments = OBJECTIVES[plan.recipe.objective].data(plan, tokenizer), plan.arguments
    evaluates = arguments["eval_strategy"] != "no" or arguments["eval_on_start"]
    if evaluates and data.rows is not None and not data.eval_rows:
        raise InputError("eval_strategy and eval_on_start need held-out data, and there is none. Give eval_data.")
    return data


def _verdict(
    plans: list[StagePlan], data: list[StageData | None], tokenizer: PreTrainedTokenizerBase, device: torch.device
) -> VerdictReport | None:
    """Compare the user's model with the final one, on the latest held-out text that no stage has trained on."""
    source, last = plans[0].recipe.model, plans[-1]
    if source is None or not last.recipe.eval_documents or not last.config.extension:
        return None
    stages = [(plan, own_data or _read_data(plan, tokenizer)) for plan, own_data in zip(plans, data)]
    texts = [(plan, own_data.verdict_text or own_data.held_out) for plan, own_data in stages]
    unseen = [
        (text, plan.held_out_names)
        for plan, text in texts
        if text and not any(may_have_trained_on(*stage, plan, text) for stage in stages)
    ]
    gc.collect()  # the trainer and its model refer to each other
    held_out, names = unseen[-1] if unseen else ((), [])
    try:
        return verdict_on(
            last.folder, source, tokenizer, held_out, names, samples=last.recipe.eval_documents, device=device
        )
    except torch.OutOfMemoryError:  # it may have fitted only in shards, or in 4 bits
        logger.warning("The model is saved, but there is no verdict: it does not fit on one device.")
        return None
