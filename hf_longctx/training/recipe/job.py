"""Runs a recipe: it checks all settings and reads all data, runs each stage, gives the verdict and pushes the model."""

import contextlib
from dataclasses import replace
from typing import cast

from transformers import TrainingArguments

from hf_longctx.checkpoints.load import read_config
from hf_longctx.evaluation.quiz.items import load_questions
from hf_longctx.evaluation.reports.files import REPORT, headline
from hf_longctx.hub.folder import read_json
from hf_longctx.inference.reader import tokenizer_for
from hf_longctx.messages import InputError, logger
from hf_longctx.models.extension import as_trained, awaits_training
from hf_longctx.outputs.whole import locked, write_json
from hf_longctx.training.engine.publishing import repository_for
from hf_longctx.training.recipe import resume
from hf_longctx.training.recipe.forecast import Forecast, forecast, warn_if_too_large
from hf_longctx.training.recipe.plan import new_config, plan_stages
from hf_longctx.training.recipe.settings import Recipe
from hf_longctx.training.recipe.tracking import perplexities, track
from hf_longctx.training.recipe.verdict import give_verdict, has_failed
from hf_longctx.training.stages.base.data import StageData
from hf_longctx.training.stages.base.plan import StageReport
from hf_longctx.training.stages.base.run import run_stage


def run_recipe(recipe: Recipe) -> StageReport | None:
    """Run the stages that are not finished yet. The first rank returns the last one's report."""
    args = _shared_arguments(recipe)
    with locked(recipe.run.output) if args.should_save else contextlib.nullcontext():
        report = Job(recipe, args).run()
    return report if args.process_index == 0 else None


def dry_run(recipe: Recipe) -> dict[str, list[Forecast]] | None:
    """Check all that a run checks, and forecast its unfinished stages. Nothing is written to `output_dir`."""
    job = Job(recipe, _shared_arguments(recipe))
    found = [forecast(job.plans[index], job.tokenizer, job.data_of(index)) for index in job.unfinished]
    return {"stages": found} if job.args.process_index == 0 else None


def _shared_arguments(recipe: Recipe) -> TrainingArguments:
    return recipe.stages[0].arguments.build(output_dir=recipe.run.output_dir)


class Job:
    """A recipe whose settings are checked, whose stages are planned, and whose data is read."""

    def __init__(self, recipe: Recipe, args: TrainingArguments) -> None:
        stored = resume.read_stored(recipe)
        self.is_new = stored is None
        self.recipe = resume.settle(recipe, stored)
        self.args = args

        run = recipe.run
        for path in run.eval_questions or []:
            load_questions(path)  # a fault in them shows before any training
        config = read_config(run.model)[1] if run.model else None
        self.tokenizer = tokenizer_for(run.tokenizer or str(run.model))
        config = config or new_config(recipe, self.tokenizer)
        if len(self.tokenizer) > config.vocab_size:
            sizes = f"{len(self.tokenizer):,} tokens, but the model only {config.vocab_size:,}"
            raise InputError(f"The tokenizer has {sizes}.")

        if stored and stored["format_version"] == 1:
            self.plans = resume.as_in_first_format(plan_stages(self.recipe, config, adds_recall=False))
        else:
            self.plans = plan_stages(self.recipe, config)
        # A stage's report is written last, when it is finished.
        self.unfinished = [index for index, plan in enumerate(self.plans) if not (plan.folder / REPORT).is_file()]
        self._data: dict[int, StageData] = {}
        with args.main_process_first(desc="reading the data"):
            for index in self.unfinished:
                self.data_of(index)
        for index in self.unfinished:
            warn_if_too_large(self.plans[index], self.data_of(index))
            if self.is_new:
                self._check_reach(index)

    def data_of(self, index: int) -> StageData:
        if index in self._data:
            return self._data[index]
        plan = self.plans[index]
        if plan.is_added:
            plan = replace(plan, reserved=self.data_of(index + 1).set_aside)
        data = self._data[index] = plan.stage.read_data(plan, self.tokenizer)
        evaluates = plan.arguments.eval_strategy != "no" or plan.arguments.eval_on_start
        if evaluates and data.rows is not None and not data.eval_rows:
            raise InputError("eval_strategy and eval_on_start need held-out data, and there is none. Give eval_data.")
        return data

    def run(self) -> StageReport:
        args, output = self.args, self.recipe.run.output
        args.distributed_state.wait_for_everyone()  # every rank has seen the folder unused
        repository = repository_for(args) if args.push_to_hub and args.process_index == 0 else None
        if args.should_save and self.is_new:
            resume.claim_folder(self.recipe)

        reports: list[StageReport] = []
        for index in range(len(self.plans)):
            reports.append(self._report_of(index, reports))
        report = reports[-1]
        if args.should_save and "verdict" not in report:  # apart from the stage, so that stopping it loses nothing
            report["verdict"] = verdict = give_verdict(self.plans, self.data_of, self.tokenizer, args.device)
            write_json(output / REPORT, report)
            track(self.plans[-1], report, headline(verdict) if verdict else {})

        if repository and has_failed(report) and not self.recipe.run.push_failed:
            logger.warning("The model is not pushed, since its verdict failed. To push it, add --resume --push_failed.")
        elif repository:
            logger.info(f"Pushed: {repository.upload(output).commit_url}")
        return report

    def _report_of(self, index: int, earlier: list[StageReport]) -> StageReport:
        """Run a stage, unless it is finished, and return its report."""
        plan = self.plans[index]
        if index not in self.unfinished:
            logger.info(f"Stage {index + 1} is finished.")
            return cast(StageReport, read_json(plan.folder / REPORT))
        cause = ", since the recipe extends the model and names no method" if plan.is_added else ""
        logger.info(f"Stage {index + 1} of {len(self.plans)}: {plan.stage.objective}{cause}.")
        report = run_stage(plan, self.tokenizer, self.data_of(index))
        report["earlier_stages"] = list(earlier) if plan is self.plans[-1] else []
        if self.args.should_save:
            write_json(plan.folder / REPORT, report)
            track(plan, report, perplexities(report))
        self.args.distributed_state.wait_for_everyone()
        return report

    def _check_reach(self, index: int) -> None:
        """Refuse to train for a longer context if no token of this stage or a later one sees into the new part."""
        plan, reach = self.plans[index], self.data_of(index).reach
        if reach is None or not (plan.stage.max_length or awaits_training(plan.config)):
            return
        trained_length = as_trained(plan.original).context_length
        near = min(trained_length, plan.length // 2)
        later = [self.data_of(i).reach for i in range(index, len(self.plans)) if self.plans[i].stage.trains]
        if plan.row_length <= near or any(found is None or found > near for found in later):
            return
        fault = f"No token would see further back than {reach:,} tokens, since no document is longer"
        if plan.config.length_limit and trained_length < plan.length:
            raise InputError(
                f"{fault}, so the model would not learn to read {plan.length:,}. Give longer documents, put a recall "
                f"stage first, set across_documents or pose, or accept it with row_length: {near}."
            )
        logger.warning(f"{fault}, in a stage whose max_length is {plan.length:,}.")
