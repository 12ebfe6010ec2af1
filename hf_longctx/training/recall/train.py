"""Runs recall training: the layers match the teacher's attention, the model practises, and they match it again."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError, logger, say_once
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import evaluating
from hf_longctx.models.extension import as_trained, extension_fields, set_extension
from hf_longctx.models.publishing import NO_HISTORY, extension_of
from hf_longctx.models.windows import windows_lifted
from hf_longctx.training.backbone_only import check_backbone
from hf_longctx.training.recall.episodes import Episode
from hf_longctx.training.recall.extension import recall_extension
from hf_longctx.training.recall.facts import FactMaker
from hf_longctx.training.recall.matching import Effort, match
from hf_longctx.training.recall.optimizer import RotatedAdam, optimising
from hf_longctx.training.recall.rows import Rows, RowWriter
from hf_longctx.training.recall.student import Student
from hf_longctx.training.recall.text import OWN_TEXTS, Texts, own_texts

STEPS = 100
LEARNING_RATE = 1.5e-3

_MOST_STEPS_PER_ROUND = 100  # the rows' keys grow stale as the student changes
_FIRST_MATCH = Effort(steps=40, recalling_steps=120, rate=1.2e-2, question_weight=0.5)
_LATER_MATCH = Effort(steps=90, recalling_steps=180, rate=8e-3, question_weight=1.4)
# Two full rounds leave recall to spare. So a long run closes with a finer match, which gives text more weight.
_LONG_RUN = 2 * _MOST_STEPS_PER_ROUND
_CLOSING_MATCH = Effort(steps=240, recalling_steps=400, rate=5e-3, question_weight=0.9)
_FIRST_SHORT_ROWS, _LATER_SHORT_ROWS, _CLOSING_SHORT_ROWS = 4, 6, 16
_OWN_TEXTS_OF_LONG_RUN = 64
_LATER_ROUNDS_RATE = 0.6  # of the learning rate
_RECALLING_RATE, _OTHER_RATE = 2.0, 0.5  # of the learning rate, for the layers that recall and for the others
_GAIN_RATE = 0.2  # of a layer's rate. Gains act on the large constant features too.
_FACTS = 10
_WEIGHTS = {"facts": 2.0, "passages": 1.0, "far_text": 3.0, "short_text": 5.0}
_LOG_EVERY = 10

Log = list[dict[str, float]]


def train_recall(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    documents: Any,
    max_length: int | None = None,
    *,
    method: str | None = None,
    method_params: dict[str, Any] | None = None,
    steps: int = STEPS,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
) -> Log:
    """Extend `model` to `max_length` tokens and teach it to recall that far. Changes it in place, and returns the log.

    `documents` have `input_ids`, as `load_documents` gives them. The teacher is the model itself, as it was trained.
    An untrained extension only supplies the default `max_length`. Without a `method`, the RoPE is one that servers
    read for the model's family. Only the weights of queries and keys change.
    """
    _check(model, steps, learning_rate)
    texts = documents if isinstance(documents, Texts) else Texts([documents])
    extension, original = recall_extension(model.config, max_length, method, method_params), as_trained(model.config)
    before = extension_fields(model.config)
    wanted_gradients = [parameter for parameter in model.parameters() if parameter.requires_grad]
    encoder, rng = Encoder(tokenizer), random.Random(seed)
    try:
        model.requires_grad_(False)
        with windows_lifted(model.config), evaluating(model), torch.enable_grad():
            count = _OWN_TEXTS_OF_LONG_RUN if steps >= _LONG_RUN else OWN_TEXTS
            written = own_texts(model, encoder, original.context_length, seed, count)
            if extension:
                set_extension(model, **extension)
            student = Student(model, original, rng)
            log = _train(student, RowWriter(texts, written, FactMaker(encoder, rng), rng), steps, learning_rate)
    except BaseException:  # no weight has changed yet, so this leaves the model as it came
        model.config.update(before)
        raise
    finally:
        for parameter in wanted_gradients:
            parameter.requires_grad_(True)
    student.fold()
    settings = {"objective": "recall", "learning_rate": learning_rate, "seed": seed}
    _record(model.config, settings, {"steps": f"{steps} of {steps}"})
    return log


def _check(model: CausalLM, steps: int, learning_rate: float) -> None:
    check_backbone(model, "train_recall")
    if getattr(model.config, "quantization_config", None):
        raise InputError("Recall training changes the weights, so it needs a model that is not quantised.")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise InputError("Recall training needs the whole model on one device.")
    if steps < 1 or not 0 < learning_rate < math.inf:
        raise InputError("Recall training needs at least one step, and a learning_rate above 0.")


def _train(student: Student, writer: RowWriter, steps: int, learning_rate: float) -> Log:
    """Match once, and then take rounds of practice, each followed by a match on new rows."""
    lengths, log = (student.teacher.length, student.positions.length), Log()
    rows = writer.write(*lengths, _FIRST_SHORT_ROWS)
    if len(writer.texts) < 2 * len(rows.long[0]):
        say_once(f"The text has only {len(writer.texts):,} tokens, so its rows repeat. More would hold up better.")
    match(student, rows, _at_most(_FIRST_MATCH, steps), practised=False)
    if student.recalling:
        logger.info(f"The layers that recall are {', '.join(map(str, sorted(student.recalling)))}.")

    rounds = math.ceil(steps / _MOST_STEPS_PER_ROUND)
    for number in range(rounds):
        taken = range(number * steps // rounds, (number + 1) * steps // rounds)
        rate = learning_rate if number == 0 else _LATER_ROUNDS_RATE * learning_rate
        log += _practise(student, rows, writer.facts, taken, rate)
        is_closing = steps >= _LONG_RUN and number == rounds - 1
        rows = writer.write(*lengths, _CLOSING_SHORT_ROWS if is_closing else _LATER_SHORT_ROWS)
        match(student, rows, _at_most(_CLOSING_MATCH if is_closing else _LATER_MATCH, steps), practised=True)
    _check_finite(student.parameters(), steps)
    return log


def _at_most(effort: Effort, steps: int) -> Effort:
    """A trial run of a few steps matches only briefly too."""
    return effort._replace(steps=min(effort.steps, 3 * steps), recalling_steps=min(effort.recalling_steps, 5 * steps))


def _practise(student: Student, rows: Rows, facts: FactMaker, taken: range, learning_rate: float) -> Log:
    """Each step is one episode, through the whole model."""
    groups, log, recent = [], Log(), defaultdict[str, list[float]](list)
    for index, mixing in student.mixings.items():
        rate = learning_rate * (_RECALLING_RATE if index in student.recalling else _OTHER_RATE)
        groups += [{"params": [p], "lr": rate if p.ndim == 3 else _GAIN_RATE * rate} for p in mixing.learnt()]
    steps = optimising(RotatedAdam(groups, learning_rate), len(taken), decay=0.5)
    for done in tqdm(steps, "Practising recall", len(taken), leave=False, unit="step"):
        step = taken.start + done
        losses = Episode(student, rows, facts.group(_FACTS, most_tokens=len(rows.long[0]) // 8)).losses()
        torch.stack([_WEIGHTS[name] * loss for name, loss in losses.items()]).sum().backward()
        _check_finite([nn.utils.clip_grad_norm_(student.parameters(), 1.0)], step)  # no episode outweighs the rest
        for name, loss in losses.items():
            recent[name].append(loss.item())
        if step % _LOG_EVERY == 0 or step == taken.stop:
            means = {name: statistics.fmean(values) for name, values in recent.items()}
            logger.info(f"Step {step}, losses: " + ", ".join(f"{name} {mean:.3f}" for name, mean in means.items()))
            log.append({"step": step, **means})
            recent.clear()
    return log


def _check_finite(tensors: Iterable[Tensor], step: int) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise InputError(f"Recall training is not finite in step {step}, so it stopped. Try a lower learning_rate.")


def _record(config: BackboneConfig, settings: dict[str, Any], progress: dict[str, Any]) -> None:
    """Puts the run in the model's history, for its card."""
    history = NO_HISTORY | (config.history or {})
    run: dict[str, Any] = {"data": [], "extension": extension_of(config), "results": {}}
    run |= {"settings": settings, "progress": progress}
    config.history = history | {"runs": [*history["runs"], run]}
