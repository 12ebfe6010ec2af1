"""Makes a hybrid: it starts the new mixers, chooses their layers, fits each alone, and then trains them together."""

import copy
import math
import random
from functools import partial
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError, logger
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.training.engine.losses import Loss
from hf_longctx.training.engine.phases import Phase, train_in_memory
from hf_longctx.training.hybrid.design import KEEP, Design
from hf_longctx.training.hybrid.losses import layer_loss, model_loss, quick_products
from hf_longctx.training.hybrid.muon import Muon
from hf_longctx.training.hybrid.ranking import cheapest_layers
from hf_longctx.training.hybrid.rows import Rows
from hf_longctx.training.hybrid.starts import start_students
from hf_longctx.training.hybrid.students import Students
from hf_longctx.training.recall.extension import practice_length
from hf_longctx.training.recall.practice import Practice
from hf_longctx.training.recall.text import Texts, own_texts

STEPS, LEARNING_RATE = 600, 4e-3
ARGUMENTS = {
    "max_steps": STEPS,
    "learning_rate": LEARNING_RATE,
    "warmup_steps": 4,
    "gradient_checkpointing": False,  # the rows are short
}
FITTING_SHARE = 0.5  # of the steps, in which each student learns alone
_FITTING_SPEED = 6  # times the learning rate: a layer's own error is a far clearer signal than the model's
RANKING_ROWS = 3
_WIDTH_PER_ROW = 32  # A start is solved on a row for so many hidden features, about eight tokens for each unknown.
_POOLED = 8  # of the model's own texts are as long as one of the user's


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


def starting_rows(config: BackboneConfig) -> int:
    return math.ceil(config.hidden_size / _WIDTH_PER_ROW)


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
) -> tuple[Students, list[Phase]]:
    """Start the students, and return them with two phases: one fits each alone, and one trains them together.

    A trial only times the steps, so it writes little text and ranks no layers.
    """
    length = practice_length(model.config)
    with evaluating(model), quick_products(model):
        written = own_texts(model, encoder, texts, length, 1 if is_trial else steps * rows_per_step, seed)
    # Writing a token costs as much as learning from it, so the user's text fills half of the model's own share.
    rng = random.Random(seed)
    written += [texts.draw(_POOLED * len(ids), rng) for ids in written[::_POOLED]]

    def rows(count: int, use: int) -> Rows:
        return Rows(Practice(texts, written, encoder, (length, length), count, 3 * seed + use))

    def phase(loss: Loss, data: Rows, rate: float) -> Phase:
        arguments = {"max_steps": len(data) // rows_per_step, "learning_rate": rate}
        return Phase(data, loss, edit, _muon, arguments=arguments)

    edit = _started(model, design, rows(steps, 0), ranks=design.full_layers is None and not is_trial)
    fitting = math.ceil(FITTING_SHARE * steps)
    alone = phase(partial(layer_loss, edit), rows(fitting * rows_per_step, 1), _FITTING_SPEED * learning_rate)
    together = phase(partial(model_loss, edit), rows((steps - fitting) * rows_per_step, 2), learning_rate)
    return edit, [alone, together] if steps > fitting else [alone]


def _started(model: PreTrainedModel, design: Design, rows: Rows, ranks: bool) -> Students:
    """The students of the layers that are replaced. To rank the layers, all of them get one at first."""
    config, replaced = model.config, design.replaced(model.config)
    tried = config.attention_layers if ranks else replaced
    sample = rows.of_one_length(starting_rows(config))
    students = start_students(model, design.config_for(config, tried), tried, sample)
    if ranks:
        unseen = (rows[number] for number in range(len(sample), len(sample) + 2 * RANKING_ROWS))
        quizzes = sorted(unseen, key=lambda row: not row.answering)[:RANKING_ROWS]
        replaced = cheapest_layers(model, Students(students, design.config_for), quizzes, len(replaced))
    full = [str(index) for index in config.attention_layers if index not in replaced]
    logger.info(f"The layers that keep full attention are {', '.join(full)}.")
    return Students({index: students[index] for index in replaced}, design.config_for)


def _muon(model: PreTrainedModel, args: TrainingArguments) -> Muon:
    return Muon(model.parameters(), args.learning_rate)
