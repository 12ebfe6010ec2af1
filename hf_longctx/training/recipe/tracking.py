"""Sends what a run measures outside its trainer to the trackers of `report_to`, such as TensorBoard."""

import math
from collections.abc import Sequence

from transformers import TrainerControl, TrainerState
from transformers.integrations import get_reporting_integration_callbacks

from hf_longctx.planning.steps import skeleton
from hf_longctx.training.engine.arguments import LongCtxTrainingArguments
from hf_longctx.training.recipe.stage import Numbers, StagePlan, StageReport


def track(plan: StagePlan, report: StageReport, numbers: Numbers, log: Sequence[Numbers] = ()) -> None:
    """Send the lines of a `log` that no trainer has sent, and then the `numbers` at the stage's last step."""
    last = max((line.get("step", 0) for line in report["log"]), default=0)
    lines = [*log, *([{f"longctx/{name}": value for name, value in numbers.items()}] if numbers else [])]
    args, state, control = LongCtxTrainingArguments(**plan.arguments), TrainerState(), TrainerControl()
    for kind in get_reporting_integration_callbacks(args.report_to) if lines else ():
        tracker, model = kind(), skeleton(plan.config)
        tracker.on_train_begin(args, state, control, model=model)
        for line in lines:
            state.global_step = int(line.get("step", last))
            tracker.on_log(args, state, control, model=model, logs={k: v for k, v in line.items() if k != "step"})


def perplexities(report: StageReport) -> Numbers:
    """Return the perplexity of all the held-out text at each moment of the stage."""
    spans, found = report["perplexity"], {}
    for moment in (name for name in ("before", "extended", "after") if spans and name in spans[0]):
        loss = sum(span["tokens"] * math.log(span[moment]) for span in spans) / sum(span["tokens"] for span in spans)
        found[f"perplexity_{moment}"] = math.exp(loss)
    return found
