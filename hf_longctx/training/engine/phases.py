"""Runs phases of training, one after another, each with a `LongCtxTrainer`."""

import contextlib
import gc
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainingArguments, set_seed

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.messages import InputError
from hf_longctx.models.decoder import Decoder
from hf_longctx.models.memory.heap import release_freed_memory
from hf_longctx.training.edits.edit import Edit
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.arguments import LongCtxTrainingArguments
from hf_longctx.training.engine.history import History, runs_of
from hf_longctx.training.engine.losses import Loss, OpaqueCollator
from hf_longctx.training.engine.trainer import LongCtxTrainer

Numbers = dict[str, float]


@dataclass(frozen=True)
class Phase:
    """One stretch of training: an edit, data, a loss and an optimiser. Each but the data has a default."""

    data: Any  # a map-style data set of any examples, or an iterable one
    # Takes the edited model and a batch. By default the loss is the model's own, on the next token.
    loss: Loss | None = None
    # By default all weights train. An edit stays attached for as long as the following phases name the same one.
    edit: Edit | None = None
    # Takes the edited model and the phase's arguments. By default the argument `optim` names the optimiser.
    optimizer: Callable[[PreTrainedModel, TrainingArguments], torch.optim.Optimizer] | None = None
    # Gives the share of the learning rate for a step, counted from 0. By default `lr_scheduler_type` does.
    schedule: Callable[[int], float] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # training arguments, which win over the user's
    # By default a loss gets the list of examples. If the batch is a mapping, its tensors are moved to the device.
    collate: Callable[[list[Any]], Any] | None = None
    eval_data: Any = None
    evaluate_at_end: bool = False
    # Is called when the model lies on its devices, before any checkpoint is loaded.
    prepare: Callable[[LongCtxTrainer], None] | None = None


class PhaseRunner:
    """Trains a model through its phases. The first one's checkpoints go to `folder`, and the others' to `phase-N`.

    To resume, the same phases are given again. One that was finished loads its last checkpoint and takes no step.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        folder: Path,
        arguments: Callable[..., TrainingArguments],  # takes the changes to make
        callbacks: Sequence[TrainerCallback] = (),
        tokenizer: PreTrainedTokenizerBase | None = None,
        resume: bool = False,
    ) -> None:
        self.model = model  # with `edit` attached
        self.edit: Edit | None = None
        self.folder = folder
        self.arguments = arguments
        self.callbacks = callbacks
        self.tokenizer = tokenizer
        self.resume = resume
        self.phases = 0
        self.steps = 0
        self.metrics: Numbers = {}
        self.log: list[Numbers] = []
        self._trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def run(self, phase: Phase, before: Callable[[PreTrainedModel], None] | None = None) -> None:
        """Train one phase. `before` gets the model as it is before the first step, but edited and sharded."""
        self.phases += 1
        trainer = self._trainer_for(phase)
        if before:
            before(self.model)
        if phase.prepare:
            phase.prepare(trainer)
        ranks.reshard(self.model)
        if phase.optimizer:
            trainer.optimizer = phase.optimizer(self.model, trainer.args)
        if schedule := phase.schedule:
            trainer.lr_scheduler = LambdaLR(trainer.create_optimizer(), lambda step: schedule(step))
        try:
            self._train(trainer, phase)
        finally:
            if not trainer.args.fsdp:  # takes off the autocast
                trainer.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            trainer.accelerator.free_memory()
        del trainer
        gc.collect()  # the optimiser's states make room for what follows
        release_freed_memory()

    def detach(self, merge: bool) -> PreTrainedModel:
        """Merge the edit or drop it, and return the plain model."""
        if self.edit is not None:
            self.model = self.edit.merge(self.model) if merge else self.edit.remove(self.model)
            self.edit = None
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name in self._trainable)
        return self.model

    def _trainer_for(self, phase: Phase) -> LongCtxTrainer:
        folder = self.folder if self.phases == 1 else self.folder / f"phase-{self.phases}"
        args = self.arguments(output_dir=str(folder), **phase.arguments)
        if phase.edit is not self.edit:
            if ranks.is_sharded(self.model):
                raise InputError("This stage edits the model in several ways in turn, so it does not go with fsdp.")
            self.detach(merge=True)
            if phase.edit is not None:
                set_seed(args.seed)
                self.model = phase.edit.attach(self.model.requires_grad_(False))
                self.edit = phase.edit
        collate = OpaqueCollator(phase.collate or list) if phase.loss else phase.collate
        data = phase.data, phase.eval_data, self.tokenizer
        with _quantisation_hidden(self.model) if self._holds_edit() else contextlib.nullcontext():
            return LongCtxTrainer(self.model, args, collate, *data, callbacks=list(self.callbacks), loss=phase.loss)

    def _holds_edit(self) -> bool:
        """Whether the model has an edit other than peft's, the only one that `Trainer` knows."""
        return self.edit is not None and not Decoder(self.model).has_adapter

    def _train(self, trainer: LongCtxTrainer, phase: Phase) -> None:
        with _frozen_weights_unsaved(self.model) if self._holds_edit() else contextlib.nullcontext():
            metrics = trainer.train(resume_from_checkpoint=self.resume).metrics
        state = trainer.state
        if trainer.args.enable_jit_checkpoint and state.global_step < state.max_steps:
            raise InputError(f"A signal stopped the training after step {state.global_step}. Add --resume to go on.")
        if phase.evaluate_at_end:
            metrics |= trainer.evaluate()
        self.metrics = metrics | {"train_runtime": self.metrics.get("train_runtime", 0) + metrics["train_runtime"]}
        self.log += [line | {"step": self.steps + line["step"]} for line in state.log_history]
        self.steps += state.global_step


@contextlib.contextmanager
def _quantisation_hidden(model: PreTrainedModel) -> Iterator[None]:
    """`Trainer` takes a quantised model without a peft adapter to have nothing to train, and refuses it."""
    is_quantised = vars(model).pop("is_quantized", False)
    try:
        yield
    finally:
        if is_quantised:
            model.is_quantized = True


@contextlib.contextmanager
def _frozen_weights_unsaved(model: PreTrainedModel) -> Iterator[None]:
    """Let checkpoints hold only the edit's weights, under the names that they have here."""
    usual = model._keys_to_ignore_on_save, getattr(model, "_weight_conversions", None)
    frozen = {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}
    frozen |= {name for name in model.state_dict() if ".weight." in name}  # the scales of quantised ones
    model._keys_to_ignore_on_save, model._weight_conversions = frozen, []
    try:
        yield
    finally:
        model._keys_to_ignore_on_save, model._weight_conversions = usual


def train_in_memory(
    model: PreTrainedModel, phases: Iterable[Phase], settings: Mapping[str, object] | None = None, **arguments: Any
) -> list[Numbers]:
    """Train the model in place, merge any edit, and return the log. Nothing is written.

    `settings` go into the model's history, and `arguments` are training arguments. If training fails, the edit is
    dropped, and the history is as it was.
    """
    config, device = model.config, model.device
    history, use_cache = config.history, getattr(config, "use_cache", True)
    was_training, was_checkpointing = model.training, getattr(model, f"is_{CHECKPOINTING}")
    usual = {"save_strategy": "no", "report_to": "none", "use_cpu": device.type == "cpu"}
    callbacks = [History(settings=settings, keep=len(runs_of(config)))]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):  # Trainer logs to stdout
        runner = PhaseRunner(model, Path(scratch), partial(LongCtxTrainingArguments, **usual | arguments), callbacks)
        try:
            for phase in phases:
                runner.run(phase)
            runner.detach(merge=True)
        except BaseException:
            runner.detach(merge=False)
            config.history = history
            raise
        finally:
            config.use_cache = use_cache
            if getattr(model, f"is_{CHECKPOINTING}") and not was_checkpointing:
                getattr(model, f"{CHECKPOINTING}_disable")()
            model.train(was_training)
            if model.device != device:
                model.to(device)
    return runner.log
