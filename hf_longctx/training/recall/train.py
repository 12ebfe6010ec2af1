"""Runs recall training: it chooses the RoPE that keeps most, and then trains the heads' gains under it."""

import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError, logger, progress
from hf_longctx.models import rope
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.models.extension import as_trained, extension_fields, fields_set, set_extension
from hf_longctx.models.windows import windows_lifted
from hf_longctx.training.engine.phases import Numbers, Phase, train_in_memory
from hf_longctx.training.recall.extension import Extension, recall_extensions
from hf_longctx.training.recall.gains import HeadGains
from hf_longctx.training.recall.loss import RecallLoss
from hf_longctx.training.recall.practice import Practice
from hf_longctx.training.recall.reading import SAMPLED_KEYS, stored_keys
from hf_longctx.training.recall.text import Texts, own_texts

STEPS, LEARNING_RATE = 200, 1e-2
ARGUMENTS = {
    "max_steps": STEPS,
    "learning_rate": LEARNING_RATE,
    "warmup_steps": 4,
    "adam_beta1": 0.8,  # a run is short, so Adam's memory is too
    "adam_beta2": 0.98,
    "max_grad_norm": 0.0,  # each row is of one kind, and clipping would undo the weights between the kinds
    "gradient_checkpointing": False,  # the rows are short
}
_TRIAL_ROWS = 12  # on which each RoPE is tried
_STORED_TEXTS = 8  # each as long as a row's sample of keys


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
    An untrained extension only supplies the default `max_length`. Without a `method`, the RoPE is one that servers
    read for the model's family. Only attention's weights change.
    """
    _check(model, steps, learning_rate)
    extensions = recall_extensions(model.config, max_length, method, method_params)
    texts, before = Texts([documents]), extension_fields(model.config)
    arguments = ARGUMENTS | {"max_steps": steps, "learning_rate": learning_rate, "seed": seed}
    phases = recall_phases(model, Encoder(tokenizer), texts, extensions, steps, seed)
    try:
        log = train_in_memory(model, phases, {"objective": "recall"}, **arguments)
    except BaseException:  # no weight has changed, so this leaves the model as it came
        phases.close()
        model.config.update(before)
        raise
    return [line for line in log if "loss" in line]


def recall_phases(
    model: PreTrainedModel, encoder: Encoder, texts: Texts, extensions: Sequence[Extension], rows: int, seed: int
) -> Generator[Phase, None, None]:
    """Give the model the best of the extensions, and yield the one phase, which has that many rows."""
    config = model.config
    with windows_lifted(config):
        original = as_trained(model)
        teacher_length = original.rope_fixed_up_to or original.context_length
        lengths = teacher_length, extensions[0]["max_length"] if extensions else config.context_length
        with evaluating(model), fields_set(config, extension_fields(original)):
            written = own_texts(model, encoder, texts, teacher_length, rows, seed)
            practice = Practice(texts, written, encoder, lengths, rows, seed)
            stored = stored_keys(model, practice.texts_to_store(min(_STORED_TEXTS, rows), SAMPLED_KEYS))

        def loss_under(extension: Extension | None) -> RecallLoss:
            if extension:
                set_extension(model, **extension)
            return RecallLoss(HeadGains(_first_gains(config, original)), extension_fields(original), stored)

        best = _best(model, extensions, loss_under, practice) if len(extensions) > 1 else next(iter(extensions), None)
        loss = loss_under(best)
        yield Phase(practice, loss, loss.gains)


def _check(model: PreTrainedModel, steps: int, learning_rate: float) -> None:
    Decoder(model).require_merged()
    Decoder(model).require("layers", "train_recall")
    if getattr(model.config, "quantization_config", None):
        raise InputError("Recall training changes the weights, so it needs a model that is not quantised.")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise InputError("train_recall needs the whole model on one device.")
    if steps < 1 or not 0 < learning_rate < math.inf:
        raise InputError("Recall training needs at least one step, and a learning_rate above 0.")


def _first_gains(config: BackboneConfig, original: BackboneConfig) -> Tensor:
    """The gain on each feature of a query that sharpens its scores as YaRN does, whatever the RoPE's own factor is.

    Slower pairs tell near keys from far ones less clearly, and without this the heads lose their aim.
    """
    cpu, gains = torch.device("cpu"), torch.ones(config.head_dim)
    (_, before), (_, now) = rope.frequencies_on(cpu, original), rope.frequencies_on(cpu, config)  # on cos and sin
    wanted = before * (1 + 0.1 * math.log(config.context_length / original.context_length))
    gains[: config.rotary_dim] = (wanted / now) ** 2
    return gains


def _best(
    model: PreTrainedModel,
    extensions: Sequence[Extension],
    loss_under: Callable[[Extension], RecallLoss],
    practice: Practice,
) -> Extension:
    """The extension under which the untrained model has the least loss."""
    rows = [practice[number] for number in range(min(_TRIAL_ROWS, len(practice)))]
    taught, losses = list[Tensor](), list[float]()
    for extension in progress(extensions, "Choosing the RoPE", unit="RoPE", leave=False):
        loss = loss_under(extension)
        loss.gains.attach(model)
        try:
            with evaluating(model):
                taught = taught or [loss.taught(model, row) for row in rows]
                losses.append(loss.against(model, rows, taught)["loss"].item())
        finally:
            loss.gains.remove(model)
        logger.info(f"Loss {losses[-1]:.3f} with " + ", ".join(f"{name} {v}" for name, v in extension.items()))
    best = [extensions[losses.index(min(losses))]]
    if dist.is_initialized():  # rounding must not let the ranks choose differently
        dist.broadcast_object_list(best)
    return best[0]
