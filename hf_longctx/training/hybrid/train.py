"""Makes a hybrid: it chooses the layers, starts their new mixers, fits each alone, and then trains them together."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError, logger
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.training.engine.phases import Phase, train_in_memory
from hf_longctx.training.hybrid.budget import Budget, Start
from hf_longctx.training.hybrid.design import KEEP, Design
from hf_longctx.training.hybrid.losses import layer_loss, model_loss
from hf_longctx.training.hybrid.muon import Muon
from hf_longctx.training.hybrid.ranking import cheapest_layers
from hf_longctx.training.hybrid.rows import Rows
from hf_longctx.training.hybrid.starts import start_students
from hf_longctx.training.hybrid.students import Students
from hf_longctx.training.recall.extension import practice_length
from hf_longctx.training.recall.practice import Practice, Row
from hf_longctx.training.recall.precision import matrices_rounded, products, suits_bfloat16
from hf_longctx.training.recall.text import VARIED, Texts, own_size, own_texts

STEPS, LEARNING_RATE = 600, 4e-3
ARGUMENTS = {
    "max_steps": STEPS,
    "learning_rate": LEARNING_RATE,
    "warmup_steps": 4,
    "gradient_checkpointing": False,  # the rows are short
}
_FITTING_SPEED = 6  # times the learning rate: a layer's own error is a far clearer signal than the model's
_OWN_TURNS = 3  # Most of the text is the model's own, since the new mixers must hold on all that it can read.


def hybridize(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Any,
    keep: float = KEEP,
    *,
    full_layers: list[int] | None = None,
    window: int | None = None,
    steps: int = STEPS,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
) -> PreTrainedModel:
    """Return a hybrid in which only the share `keep` of the layers has full attention. `model` stays as it is.

    The other layers become Mamba-2, or Gated DeltaNet in a Qwen3, or else attention over the last `window` tokens.
    Ranking chooses them, unless `full_layers` lists those that stay. `documents` have `input_ids`, as `load_documents`
    gives them. The result has a stock form.
    """
    design = Design.read({"keep": keep, "full_layers": full_layers, "window": window})
    Decoder(model).require_merged()
    Decoder(model).require("layers", "hybridize")
    design.planned(model.config)
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise InputError("hybridize needs the whole model on one device.")
    check_steps(steps, learning_rate)
    teacher = copy.deepcopy(model)  # the hybrid takes over its weights
    edit, phases = hybrid_phases(teacher, Encoder(tokenizer), Texts([documents]), design, steps, learning_rate, 1, seed)
    settings = {"objective": "hybrid"} | design.model_dump(exclude_defaults=True)
    train_in_memory(teacher, phases, settings, **ARGUMENTS, seed=seed)
    return edit.merge(teacher).train(model.training)


def check_steps(steps: int, learning_rate: float) -> None:
    if steps < 1 or not 0 < learning_rate < math.inf:
        raise InputError("Making a hybrid takes at least one step, and a learning_rate above 0.")


def hybrid_phases(
    model: PreTrainedModel,
    encoder: Encoder,
    texts: Texts,
    design: Design,
    steps: int,
    learning_rate: float,
    rows_per_step: int,
    seed: int,
    is_trial: bool = False,
    may_round: bool = True,
) -> tuple[Students, list[Phase]]:
    """Start the students, and return them with the phases that train them: first each alone, and then together.

    A trial only times the steps, so it writes little text, starts roughly and ranks no layers.
    With `may_round`, a CPU multiplies in bfloat16 if the model's predictions survive that.
    """
    length, budget = practice_length(model.config), Budget.of(model.config, design, steps, rows_per_step)
    if is_trial:
        budget = budget._replace(own_texts=1, to_keep=Start(1, 0))
    with evaluating(model):
        in_bfloat16 = may_round and suits_bfloat16(model, texts, length, seed)
    with evaluating(model), products(in_bfloat16), matrices_rounded(model) if in_bfloat16 else nullcontext():
        written = own_texts(model, encoder, texts, own_size(length), budget.own_texts, seed, VARIED)

    def rows(count: int, use: int, own_turns: int = _OWN_TURNS) -> Rows:
        return Rows(Practice(texts, written, encoder, (length, length), count, 3 * seed + use, own_turns))

    def phase(loss: Callable[..., dict[str, Tensor]], count: int, use: int, rate: float) -> Phase:
        def loss_of(edited: PreTrainedModel, batch: Sequence[Row]) -> dict[str, Tensor]:
            with products(in_bfloat16):
                return loss(edit, edited, batch)

        arguments = {"max_steps": count, "learning_rate": rate}
        return Phase(rows(count * rows_per_step, use), loss_of, edit, _muon, arguments=arguments)

    replaced = design.replaced(model.config)
    if design.full_layers is None and not is_trial:
        with products(in_bfloat16):
            replaced = _ranked(model, design, rows(steps, 0), rows(steps, 1, own_turns=0), budget)
    full = [str(index) for index in model.config.attention_layers if index not in replaced]
    logger.info(f"The layers that keep full attention are {', '.join(full)}.")

    with products(in_bfloat16):
        edit = _started(model, design, replaced, rows(steps, 0), budget.to_keep)
    alone = phase(layer_loss, budget.fitting, 1, _FITTING_SPEED * learning_rate)
    together = phase(model_loss, budget.distilling, 2, learning_rate)
    return edit, [own for own in (alone, together) if len(own.data)]


def _ranked(model: PreTrainedModel, design: Design, rows: Rows, real: Rows, budget: Budget) -> list[int]:
    """The layers to replace. All of them get a student for this.

    The plain text is taken from the `real` rows. The model's own texts are short, and need no layer to look far back.
    """
    start, trials = budget.to_rank, budget.trials
    edit = _started(model, design, model.config.attention_layers, rows, start)
    quizzes = sorted((rows[number] for number in range(2 * trials)), key=lambda row: not row.answering)
    tried = quizzes[:trials] + real.of_one_length(trials)
    return cheapest_layers(model, edit, tried, len(design.replaced(model.config)))


def _started(model: PreTrainedModel, design: Design, layers: Sequence[int], rows: Rows, start: Start) -> Students:
    config = design.config_for(model.config, layers)
    students = start_students(model, config, layers, rows.of_one_length(start.rows), start.rehearsals)
    return Students(students, design.config_for)


def _muon(model: PreTrainedModel, args: TrainingArguments) -> Muon:
    return Muon(model, args.learning_rate)
