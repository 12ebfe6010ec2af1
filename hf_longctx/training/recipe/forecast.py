"""Tells what a stage will cost: its tokens and steps, its memory, and its time from a few trial steps."""

import math
import tempfile
import time
from dataclasses import replace
from typing import TypedDict

from transformers import PreTrainedTokenizerBase, PrinterCallback, TrainerCallback, TrainerControl, TrainingArguments

from hf_longctx.data.pack import document_lengths
from hf_longctx.training.objectives import OBJECTIVES
from hf_longctx.training.recipe.plan import step_memory
from hf_longctx.training.recipe.stage import StagePlan
from hf_longctx.training.recipe.stage_data import Rows, StageData

_MOST_STEPS, _ENOUGH_SECONDS = 5, 20
_WITHOUT_TRACE = {"save_strategy": "no", "eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}
_WITHOUT_TRACE |= {"report_to": "none", "logging_strategy": "no", "lr_scheduler_type": "constant"}


class Forecast(TypedDict):
    """What cannot be known beforehand is None."""

    objective: str
    max_length: int
    tokens: int | None  # in one pass over the data
    rows: int | None
    steps: int | None
    memory_bytes: int | None  # on each device
    device_bytes: int | None
    seconds: float | None


def forecast(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> Forecast:
    objective = OBJECTIVES[plan.recipe.objective]
    args, is_stream = objective.arguments(plan), plan.recipe.streaming
    rows, memory = None if is_stream or data.rows is None else len(data.rows), step_memory(plan, args)
    steps = args.max_steps if args.max_steps > 0 else _steps_for(rows, args) if rows else None
    can_try = objective.uses_trainer and (memory is None or memory.needed <= memory.present)
    return {
        "objective": plan.recipe.objective,
        "max_length": plan.length,
        "tokens": None if is_stream else sum(map(_tokens_in, data.parts if data.rows is None else [data.rows])),
        "rows": rows,
        "steps": steps,
        "memory_bytes": memory.needed if memory else None,
        "device_bytes": memory.present if memory else None,
        "seconds": steps * _seconds_per_step(plan, tokenizer, data) if steps and can_try else None,
    }


def _tokens_in(rows: Rows) -> int:
    names = [name for name in rows.column_names if name.endswith("_ids") and name != "position_ids"]
    return sum(int(document_lengths(rows, name).sum()) for name in names)


def _steps_for(rows: int, args: TrainingArguments) -> int:
    rounded = math.floor if args.dataloader_drop_last else math.ceil
    batches = rounded(rows / (args.train_batch_size * args.world_size))
    return math.ceil(args.num_train_epochs * max(math.ceil(batches / args.gradient_accumulation_steps), 1))


def _seconds_per_step(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> float:
    """Time the stage's own trainer. Its model has random weights, since an earlier stage has not made the real ones."""
    pairs = {name: value for name, value in (plan.recipe.dpo_params or {}).items() if "precompute" not in name}
    pairs["precompute_ref_log_probs"] = False  # so that each step's time holds the reference's
    with tempfile.TemporaryDirectory() as scratch:
        changes = {"output_dir": scratch, "max_steps": _MOST_STEPS, "lr_scheduler_kwargs": None, "disable_tqdm": True}
        arguments = plan.arguments | _WITHOUT_TRACE | changes
        trial = replace(plan, recipe=replace(plan.recipe, dpo_params=pairs), arguments=arguments, start=None)
        objective, clock = OBJECTIVES[plan.recipe.objective], _Clock()
        args = objective.arguments(trial)
        trainer = objective.trainer(trial, tokenizer, data, trial.load_model(args.device, by_layer=bool(args.fsdp)))
        trainer.remove_callback(PrinterCallback)  # the loss of random weights means nothing
        trainer.add_callback(clock)
        trainer.train()
    return (clock.ends[-1] - clock.ends[0]) / (len(clock.ends) - 1)  # the first step also compiles the kernels


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, args: TrainingArguments, state: object, control: TrainerControl, **kwargs: object) -> None:
        self.ends.append(time.perf_counter())
        if args.world_size == 1 and self.ends[-1] - self.ends[0] > _ENOUGH_SECONDS:  # ranks must stop together
            control.should_training_stop = True
