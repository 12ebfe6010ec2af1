"""Runs recall training: it chooses the RoPE that keeps most, and then trains the heads' gains under it."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.models.extension import Extension, as_trained, extension_fields, fields_set, set_fields
from hf_longctx.models.windows import windows_lifted
from hf_longctx.training.engine import ranks
from hf_longctx.training.engine.phases import Numbers, Phase, train_in_memory
from hf_longctx.training.engine.trainer import LongCtxTrainer
from hf_longctx.training.recall.extension import practice_length, recall_extensions
from hf_longctx.training.recall.gains import HeadGains
from hf_longctx.training.recall.loss import RecallLoss
from hf_longctx.training.recall.practice import Practice
from hf_longctx.training.recall.precision import matrices_rounded, suits_bfloat16
from hf_longctx.training.recall.reading import stored_keys
from hf_longctx.training.recall.start import best_start
from hf_longctx.training.recall.text import Texts, own_count, own_size, own_texts

STEPS, LEARNING_RATE = 200, 8e-3
ARGUMENTS = {
    "max_steps": STEPS,
    "learning_rate": LEARNING_RATE,
    "warmup_steps": 4,
    "adam_beta1": 0.8,  # a run is short, so Adam's memory is too
    "adam_beta2": 0.98,
    "max_grad_norm": 0.0,  # each row is of one kind, and clipping would undo the weights between the kinds
    "gradient_checkpointing": False,  # the rows are short
}
STORED_TEXTS = 8  # whose keys fill the rows' gaps


def train_recall(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Any,
    max_length: int | None = None,
    *,
    method: str | None = None,
    method_params: dict[str, Any] | None = None,
    steps: int = STEPS,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
) -> list[Numbers]:
    """Extend `model` to `max_length` tokens and teach it to recall that far. Changes it in place, and returns the log.

    `documents` have `input_ids`, as `load_documents` gives them. The teacher is the model itself, as it was trained.
    The default `max_length` is the one that the model states. Up to its trained length, it keeps its RoPE. Beyond that,
    and without a `method`, it gets one that servers read for its family. Only attention's weights change.
    """
    _check(model, steps, learning_rate)
    extensions = recall_extensions(model.config, max_length, method, method_params)
    texts, before = Texts([documents]), extension_fields(model.config)
    arguments = ARGUMENTS | {"max_steps": steps, "learning_rate": learning_rate, "seed": seed}
    length = max_length or model.config.context_length
    phases = recall_phases(model, Encoder(tokenizer), texts, extensions, length, steps, seed)
    try:
        log = train_in_memory(model, phases, {"objective": "recall"}, **arguments)
    except BaseException:  # no weight has changed, so this leaves the model as it came
        phases.close()
        set_fields(model.config, before)
        raise
    return [line for line in log if "loss" in line]


def recall_phases(
    model: PreTrainedModel,
    encoder: Encoder,
    texts: Texts,
    extensions: Sequence[Extension],
    length: int,
    rows: int,
    seed: int,
    may_round: bool = True,
) -> Generator[Phase, None, None]:
    """Yield the one phase, which has that many rows. Before its first step, the model gets the best extension.

    With `may_round`, a CPU multiplies in bfloat16 if the model's predictions survive that.
    """
    with windows_lifted(model.config), ExitStack() as until_trained:
        run = _Run(model, encoder, texts, extensions, length, rows, seed, may_round, until_trained)
        yield Phase(range(rows), run.loss_of, run.loss.gains, prepare=run.prepare)


@dataclass
class _Run:
    """One run of training. All that needs a pass of the model waits for `prepare`, when its weights are in place."""

    model: PreTrainedModel
    encoder: Encoder
    texts: Texts
    extensions: Sequence[Extension]
    length: int
    rows: int
    seed: int
    may_round: bool
    until_trained: ExitStack

    def __post_init__(self) -> None:
        teacher = as_trained(self.model)
        self.teacher_length = practice_length(teacher)
        self.loss = RecallLoss(HeadGains(), extension_fields(teacher))

    def prepare(self, trainer: LongCtxTrainer) -> None:
        model, loss = self.model, self.loss
        with evaluating(model), trainer.accelerator.autocast():
            self._choose_precision()
            with loss.products():
                self._write_practice()
                if self.extensions:
                    best_start(model, self.extensions, loss, self.practice).apply(model, loss)
                loss.stored = stored_keys(model, self.practice.rows_to_store(min(STORED_TEXTS, self.rows)))

    def loss_of(self, model: PreTrainedModel, numbers: Sequence[int]) -> dict[str, Tensor]:
        return self.loss(model, [self.practice[number] for number in numbers])

    def _choose_precision(self) -> None:
        if self.may_round:
            self.loss.in_bfloat16 = suits_bfloat16(self.model, self.texts, self.teacher_length, self.seed)
        if self.loss.in_bfloat16 and not ranks.is_sharded(self.model):
            self.until_trained.enter_context(matrices_rounded(self.model))

    def _write_practice(self) -> None:
        size, count = own_size(self.teacher_length), own_count(self.rows)
        with fields_set(self.model.config, self.loss.original):
            written = own_texts(self.model, self.encoder, self.texts, size, count, self.seed)
        lengths = self.teacher_length, self.length
        self.practice = Practice(self.texts, written, self.encoder, lengths, self.rows, self.seed)


def _check(model: PreTrainedModel, steps: int, learning_rate: float) -> None:
    Decoder(model).require_merged()
    Decoder(model).require("extension", "train_recall")
    if getattr(model.config, "quantization_config", None):
        raise InputError(
            "train_recall changes the weights in place, so they must not be quantised. "
            "A recipe with load_in_4bit trains in 4 bits, and saves plain weights."
        )
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise InputError("train_recall needs the whole model on one device. A recipe can shard it with fsdp.")
    if steps < 1 or not 0 < learning_rate < math.inf:
        raise InputError("Recall training needs at least one step, and a learning_rate above 0.")
