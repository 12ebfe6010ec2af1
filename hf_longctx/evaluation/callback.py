"""Tracks the measures while a model trains."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase, Trainer, TrainerCallback, TrainerState, TrainingArguments

from hf_longctx.evaluation.reports.files import headline
from hf_longctx.inference.reader import Reader, Report
from hf_longctx.messages import InputError


class EvaluationCallback(TrainerCallback):
    """Logs each measure's numbers as `longctx/…`: before training, `every` so many steps, and at the end.

    A measure takes a `Reader` and returns a report, as `partial(measure_retrieval, lengths=[16_384])` does. Every
    rank runs it whole. The tokenizer is by default the trainer's `processing_class`.
    """

    def __init__(
        self,
        trainer: Trainer,
        *measures: Callable[[Reader], Report],
        every: int | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        self.trainer, self.measures, self.every = trainer, measures, every
        self.tokenizer = trainer.processing_class if tokenizer is None else tokenizer
        if self.tokenizer is None or not measures or (every is not None and every < 1):
            raise InputError("EvaluationCallback needs a tokenizer and a measure, and `every` must be positive.")

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: object, **kwargs: object) -> None:
        """Measure before a step. After one, logging would clear the flag that asks for the loss to be logged."""
        if state.global_step == 0 or (self.every and state.global_step % self.every == 0):
            self._measure()

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._measure()

    def _measure(self) -> None:
        reader = Reader(self.trainer.model, self.tokenizer, name=f"step {self.trainer.state.global_step}")
        numbers = [headline(measure(reader)) for measure in self.measures]
        self.trainer.log({f"longctx/{name}": value for found in numbers for name, value in found.items()})
