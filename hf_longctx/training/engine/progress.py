"""Counts what goes into the training log, and shows the progress where no bar can be drawn."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor
from transformers import PrinterCallback, TrainerState, TrainingArguments

from hf_longctx.messages import progress


class Throughput:
    """Counts the tokens that were trained on since the last log line."""

    def __init__(self) -> None:
        self.tokens: Tensor | int = 0
        self.since: float | None = None

    def add(self, batch: Mapping[str, Tensor]) -> None:
        if "input_ids" in batch or "attention_mask" in batch:
            self.since = self.since or time.perf_counter()
            mask = batch.get("attention_mask")
            self.tokens += batch["input_ids"].numel() if mask is None else mask.count_nonzero()

    def rate(self, accelerator: Accelerator) -> dict[str, float]:
        if self.since is None:
            return {}
        tokens = accelerator.reduce(torch.as_tensor(self.tokens, device=accelerator.device), "sum")
        return {"tokens_per_second": int(tokens) / (time.perf_counter() - self.since)}


class LossParts:
    """Collects the parts of a loss from one log line to the next."""

    def __init__(self) -> None:
        self.values = defaultdict[str, list[float]](list)

    def add(self, parts: Mapping[str, Tensor | float]) -> None:
        for name, value in parts.items():
            self.values[name].append(value.item() if isinstance(value, Tensor) else value)

    def take_means(self) -> dict[str, float]:
        """Return each part's mean over all ranks, and start again. Every rank must call this."""
        ranks = gather_object([dict(self.values)])
        self.values.clear()
        names = dict.fromkeys(name for found in ranks for name in found)
        return {name: statistics.fmean(value for found in ranks for value in found.get(name, ())) for name in names}


class ProgressLines(PrinterCallback):
    """Takes the place of `Trainer`'s bar in a log file. It prints plain lines, with the time spent and left."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: object, **_: object) -> None:
        is_quiet = not state.is_world_process_zero
        self.steps = progress(None, "Training", total=state.max_steps, initial=state.global_step, disable=is_quiet)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.steps.update()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self.steps.close()
