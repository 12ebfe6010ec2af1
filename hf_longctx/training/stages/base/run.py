"""Runs one stage: it loads and extends the model, trains its phases, measures it and saves it."""

import time
from functools import partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from hf_longctx.evaluation.perplexity import PerplexityReport, measure_perplexity
from hf_longctx.evaluation.reports.files import add_to_card, is_mostly_chance
from hf_longctx.inference.reader import Reader
from hf_longctx.messages import logger
from hf_longctx.models.extension import extension_fields, fields_set, set_extension
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.history import History, record_run, runs_of
from hf_longctx.training.engine.phases import Numbers, PhaseRunner
from hf_longctx.training.stages.base.data import StageData
from hf_longctx.training.stages.base.plan import StagePlan, StageReport
from hf_longctx.training.stages.base.stage import Stage, Work
from hf_longctx.training.stages.base.weights import load_model, measured_folder, save_trained


def begin_work(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData, is_trial: bool = False) -> Work:
    """Load the stage's model, and extend it."""
    args = plan.training_arguments()
    set_seed(args.seed)
    model = load_model(plan, args)
    original = extension_fields(model.config)
    if plan.extension:
        set_extension(model, **plan.extension)
    return Work(plan, model, tokenizer, data, args, original, is_trial)


def run_stage(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> StageReport:
    """Do all of a stage, and return its report. Every rank must call this."""
    work, began = begin_work(plan, tokenizer, data), time.perf_counter()
    config, perplexities = work.model.config, _Perplexities(work)
    history = History(plan.data_names, _recorded_settings(plan, data), keep=len(runs_of(config)))
    results = plan.stage.change_model(work)
    runner = PhaseRunner(work.model, plan.folder, plan.training_arguments, [history], tokenizer, plan.run.resume)
    for phase in plan.stage.phases(work):
        runner.run(phase, before=None if runner.phases else perplexities.measure_untrained)
    if len(runs_of(config)) == history.keep:
        record_run(config, trained=plan.stage.trains, data=history.data, settings=history.settings, results=results)
    metrics = {"train_runtime": time.perf_counter() - began} | results | runner.metrics

    # The model is saved before the last measurement, so that stopping that loses nothing.
    config.use_cache = True  # Trainer turned the cache off
    save_trained(runner, plan, tokenizer, work.args.should_save)
    perplexities.measure("after", runner.model)
    if work.args.should_save:
        perplexities.add_to_card()
    return {
        "output_dir": str(plan.folder),
        "objective": plan.stage.objective,
        "max_length": plan.length,
        "row_length": plan.row_length,
        "training": metrics,
        "log": runner.log,
        "perplexity": perplexities.by_position(),
        "earlier_stages": [],
    }


def _recorded_settings(plan: StagePlan, data: StageData) -> dict[str, object]:
    """Return the kind of stage, those of its own settings that were changed, and how long its rows really were."""
    own = plan.stage.model_dump(mode="json", exclude=set(Stage.model_fields), exclude_defaults=True)
    rows = {} if data.reach is None else {"row_length": min(plan.row_length, data.reach)}
    return {"objective": plan.stage.objective} | own | rows


class _Perplexities:
    """The perplexity of the held-out text at each moment of a stage."""

    def __init__(self, work: Work) -> None:
        self.plan = work.plan
        self.original = work.original
        self.tokenizer = work.tokenizer
        self.rows = work.data.held_out if work.plan.stage.measures_perplexity else ()
        self.reports: dict[str, PerplexityReport] = {}

    def measure_untrained(self, model: PreTrainedModel) -> None:
        """Measure before and after the extension. A new edit changes no logit."""
        if self.plan.extension:
            with fields_set(model.config, self.original):
                self.measure("before", model)
        self.measure("extended" if self.plan.extension else "before", model)

    def measure(self, moment: str, model: PreTrainedModel) -> None:
        if not self.rows:
            return
        longest = max(len(row["input_ids"]) for row in self.rows)
        measure = partial(measure_perplexity, length=longest, short_length=0, data=self.plan.held_out_names)
        self.reports[moment] = report = measure(Reader(model, self.tokenizer, name=moment), self.rows)
        logger.info(f"Held-out perplexity, {moment}: {report['perplexity']:,.2f} on {report['tokens']:,} tokens")
        ranks.reshard(model)

    def add_to_card(self) -> None:
        if not self.reports:
            return
        reports = list(self.reports.values())
        if is_mostly_chance(reports[-1]):
            logger.info("The card gets no perplexity, since too few tokens are held out. Give eval_data.")
        else:
            add_to_card(measured_folder(self.plan), reports, reports[-1])

    def by_position(self) -> list[Numbers]:
        return [
            {"begin": spans[0]["begin"], "end": spans[0]["end"], "tokens": spans[0]["tokens"]}
            | {moment: span["perplexity"] for moment, span in zip(self.reports, spans)}
            for spans in zip(*(report["positions"] for report in self.reports.values()))
        ]
