"""Sends what a run measures outside its trainer to the trackers of `report_to`, such as TensorBoard."""

import math

from transformers import TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks

from hf_longctx.planning.steps import skeleton
from hf_longctx.training.engine.phases import Numbers
from hf_longctx.training.stages.base.plan import StagePlan, StageReport


def track(plan: StagePlan, report: StageReport, numbers: Numbers) -> None:
    """Send the numbers at the stage's last step."""
    if not numbers or plan.arguments.report_to == "none":
        return
    args, control = plan.training_arguments(), TrainerControl()
    state = TrainerState(global_step=int(max((line.get("step", 0) for line in report["log"]), default=0)))
    for kind in get_reporting_integration_callbacks(args.report_to):
        tracker, model = kind(), skeleton(plan.config)
        tracker.on_train_begin(args, state, control, model=model)
        logs = {f"longctx/{name}": value for name, value in numbers.items()}
        tracker.on_log(args, state, control, model=model, logs=logs)


def perplexities(report: StageReport) -> Numbers:
    """Return the perplexity of all the held-out text at each moment of the stage."""
    spans, found = report["perplexity"], {}
    for moment in (name for name in ("before", "extended", "after") if spans and name in spans[0]):
        loss = sum(span["tokens"] * math.log(span[moment]) for span in spans) / sum(span["tokens"] for span in spans)
        found[f"perplexity_{moment}"] = math.exp(loss)
    return found
