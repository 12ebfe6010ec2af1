"""Tells what a stage will cost: its tokens and steps, its memory, and its time from trial steps or from FLOPs."""

import contextlib
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import torch
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.data.pack import document_lengths
from hf_longctx.messages import logger
from hf_longctx.planning.cost import device_bytes, flops_of
from hf_longctx.planning.devices import memory_of, rate_of
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.steps import skeleton
from hf_longctx.training.engine.phases import PhaseRunner
from hf_longctx.training.stages.base.data import Rows, StageData
from hf_longctx.training.stages.base.plan import StagePlan
from hf_longctx.training.stages.base.run import begin_work
from hf_longctx.training.stages.base.weights import weight_dtype

_MOST_STEPS, _ENOUGH_SECONDS = 5, 20
_WITHOUT_TRACE = {"save_strategy": "no", "eval_strategy": "no", "eval_on_start": False, "load_best_model_at_end": False}
_WITHOUT_TRACE |= {"report_to": "none", "logging_strategy": "no", "logging_first_step": False, "disable_tqdm": True}
_WITHOUT_TRACE |= {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": None, "enable_jit_checkpoint": False}


class Forecast(TypedDict):
    """What cannot be known beforehand is None."""

    objective: str
    max_length: int
    tokens: int | None  # in one pass over the data
    rows: int | None
    steps: int | None
    memory_bytes: int  # on each device
    device_bytes: int | None
    seconds: float | None


def forecast(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> Forecast:
    args, is_stream = plan.training_arguments(), plan.stage.streams()
    cost, setup, model = plan.stage.cost(plan, data, args), _setup_of(plan, args), skeleton(plan.config)
    needed, present = device_bytes(model, cost, setup), memory_of(args.device)
    fits = present is None or needed <= present
    clock = _try_phases(plan, tokenizer, data) if plan.stage.trains and fits else _Clock()
    untimed = [*cost.besides, *(() if clock.steps else cost.in_steps)]
    seconds = clock.seconds
    if untimed:
        seconds += flops_of(model, untimed, setup) / rate_of(args.device, cost.under(setup).dtype)
    return {
        "objective": plan.stage.objective,
        "max_length": plan.length,
        "tokens": None if is_stream else sum(map(_tokens_in, data.parts if data.rows is None else [data.rows])),
        "rows": None if is_stream or data.rows is None else len(data.rows),
        "steps": clock.steps or cost.steps,
        "memory_bytes": needed,
        "device_bytes": present,
        "seconds": seconds or None,
    }


def _tokens_in(rows: Rows) -> int:
    names = [name for name in rows.column_names if name.endswith("_ids") and name != "position_ids"]
    return sum(int(document_lengths(rows, name).sum()) for name in names)


class _Clock(TrainerCallback):
    """Stops each phase after a few steps, and adds up the steps and the time that the whole phases would take."""

    def __init__(self) -> None:
        self.steps = 0
        self.seconds = 0.0
        self.times: list[float] = []  # when the present phase began, and when each of its steps ended

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.times = [time.perf_counter()]

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.times.append(time.perf_counter())
        is_late = args.world_size == 1 and self.times[-1] - self.times[1] > _ENOUGH_SECONDS  # ranks must stop together
        if is_late or state.global_step >= _MOST_STEPS:
            control.should_training_stop = True

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: object, **_: object) -> None:
        times = self.times[1:] if state.global_step > 1 else self.times  # the first step also compiles the kernels
        self.steps += state.max_steps
        self.seconds += state.max_steps * (times[-1] - times[0]) / (len(times) - 1)


def _try_phases(plan: StagePlan, tokenizer: PreTrainedTokenizerBase, data: StageData) -> _Clock:
    """Time the stage's own phases. The model has random weights, since an earlier stage has not made the real ones."""
    clock = _Clock()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None):  # their loss means nothing
        trial = replace(plan, folder=Path(scratch), start=None)
        work = begin_work(trial, tokenizer, data, is_trial=True)
        runner = PhaseRunner(work.model, trial.folder, trial.training_arguments, [clock])
        for phase in plan.stage.phases(work):
            runner.run(replace(phase, arguments={**phase.arguments, **_WITHOUT_TRACE}, evaluate_at_end=False))
    return clock


def _setup_of(plan: StagePlan, args: TrainingArguments) -> Setup:
    """Describe the stage's settings to the planner."""
    dtype, lora = weight_dtype(plan, args.device), plan.stage.lora()
    weights = ((plan.config.dtype or torch.float32) if dtype == "auto" else getattr(torch, dtype)).itemsize
    return Setup(
        itemsize=2 if args.mixed_precision in ("bf16", "fp16") else weights,
        weight_itemsize=weights,
        lora_rank=lora.rank if lora else 0,
        checkpointing=bool(getattr(args, CHECKPOINTING)),
        offload=args.offload_checkpoints,
        chunk_size=args.chunk_size,
        shards=args.world_size if args.fsdp else 1,
        sequence_parallel_size=args.sequence_parallel_size,
        on_cpu=args.device.type == "cpu",
        bits=plan.bits,
        frozen=plan.stage.freezes_weights(),
    )


def warn_if_too_large(plan: StagePlan, data: StageData) -> None:
    args = plan.training_arguments()
    needed = device_bytes(skeleton(plan.config), plan.stage.cost(plan, data, args), _setup_of(plan, args))
    if (present := memory_of(args.device)) and needed > present:
        logger.warning(
            f"This run will not fit: its {plan.stage.objective} stage needs about {needed / 1e9:,.0f} GB, and "
            f"the device has {present / 1e9:,.0f} GB. `hf-longctx plan` with --gpu or --cpu shows what would."
        )
