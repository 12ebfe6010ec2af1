"""Writes checkpoints by time, and finds the last whole one."""

import json
import re
import shutil
import time
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_longctx.hub.contents import is_whole_safetensors
from hf_longctx.messages import InputError, logger

_KEPT_BY_TIME = 2  # the second takes the place of a last one that is damaged


class TimedCheckpoints(TrainerCallback):
    """Asks for a checkpoint when none was written for that many minutes, and keeps only the latest of these."""

    def __init__(self, minutes: float) -> None:
        self.seconds = 60 * minutes
        self.last_saved = time.monotonic()
        self.steps: list[int] = []  # at which it has asked

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self.last_saved = time.monotonic()
        self.steps = []

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        is_due = torch.tensor(int(time.monotonic() - self.last_saved >= self.seconds), device=args.device)
        if args.world_size > 1:  # all ranks save together, by the first one's clock
            dist.broadcast(is_due, 0)
        if is_due and not control.should_save:
            control.should_save = True
            self.steps.append(state.global_step)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self.last_saved = time.monotonic()
        outdated, self.steps = self.steps[:-_KEPT_BY_TIME], self.steps[-_KEPT_BY_TIME:]
        for step in outdated:
            if args.should_save and step != state.best_global_step:
                shutil.rmtree(Path(args.output_dir, f"checkpoint-{step}"), ignore_errors=True)


def steps_taken(checkpoint: str) -> int:
    return TrainerState.load_from_json(Path(checkpoint, "trainer_state.json")).global_step


def last_whole_checkpoint(folder: Path) -> str | None:
    """Find the checkpoint to resume from. `Trainer` writes its state last, so a folder without one is removed."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for path in sorted(found, key=lambda path: -int(path.name.partition("-")[2])):
        try:
            json.loads((path / "trainer_state.json").read_bytes())
        except (FileNotFoundError, ValueError):
            logger.warning(f"Removing {path}: the run was stopped while saving it.")
            shutil.rmtree(path)
            continue
        if damaged := _damaged_file(path):
            logger.warning(f"Passing over {path}: {damaged.name} is damaged or incomplete.")
            continue
        if not any(path.glob("optimizer*")) and not any(path.glob("global_step*")):  # the second is DeepSpeed's
            raise InputError(
                f"{path} has no optimiser state, as with save_only_model, so its run cannot go on exactly. "
                "Start a new run with that folder as the model."
            )
        logger.info(f"Resuming from {path}.")
        return str(path)
    return None


def _damaged_file(checkpoint: Path) -> Path | None:
    """Find a file that was cut short. Both formats state their own extent, so no tensor has to be read."""
    for path in sorted(checkpoint.iterdir()):
        if path.suffix in (".pt", ".pth") and not zipfile.is_zipfile(path):
            return path
        if path.suffix == ".safetensors" and not is_whole_safetensors(path):
            return path
    return None
