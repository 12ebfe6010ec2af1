"""Chooses the layers to replace: those whose students cost least, on text and on questions."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from hf_longctx.messages import progress
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.training.hybrid.rows import embed
from hf_longctx.training.hybrid.students import Students
from hf_longctx.training.recall.practice import Row

_SCORED_EVERY = 2  # of a row's held places
_ANSWERS = 0.25  # the weight of the answers' divergence, beside that of those places


def cheapest_layers(model: PreTrainedModel, edit: Students, rows: Sequence[Row], count: int) -> list[int]:
    """The `count` layers whose students move the model least from its teacher. `edit` has a student in every layer.

    Layers can stand in for each other, so that each seems cheap alone. The first round therefore settles only two
    thirds of the choice, and the second tries the next cheapest layers again, with those students in place.
    """
    settled = 2 * count // 3
    edit.attach(model)
    try:
        with evaluating(model):
            order = _by_cost(model, edit, rows, [], list(edit.students))
            first, doubtful = order[:settled], order[settled : 2 * count - settled]
            chosen = [sorted(first + _by_cost(model, edit, rows, first, doubtful)[: count - settled])]
    finally:
        edit.remove(model)
    if dist.is_initialized():  # rounding must not let the ranks choose differently
        dist.broadcast_object_list(chosen)
    return chosen[0]


def _by_cost(
    model: PreTrainedModel, edit: Students, rows: Sequence[Row], replaced: list[int], candidates: list[int]
) -> list[int]:
    """Sort the candidates by the model's divergence when each joins the layers that are `replaced`."""
    decoder, costs = Decoder(model), dict.fromkeys(candidates, 0.0)
    backbone = decoder.backbone
    for row in progress(rows, "Ranking the layers", unit="row", leave=False):
        embedded, context = embed(model, [row])
        with edit.disabled(model):
            taught = backbone.run_layers(embedded, context)[0][0]
        inputs: list[Tensor] = []  # of each layer
        with edit.only(replaced):
            backbone.run_layers(embedded, context, recorded=inputs)
        for index in candidates:
            with edit.only([*replaced, index]):  # the earlier layers give what they gave before
                hidden = backbone.run_layers(inputs[index], context, first=index)[0][0]
            costs[index] += _divergence(decoder, hidden, taught, row)
    return sorted(candidates, key=costs.__getitem__)


def _divergence(decoder: Decoder, hidden: Tensor, taught: Tensor, row: Row) -> float:
    """The mean KL divergence on a row. Answers count apart, since only they show what recall needs."""
    places = row.held[::_SCORED_EVERY]
    scored = [*places, *row.answering]
    usual, answers = decoder.divergence(hidden[scored], decoder.prediction(taught[scored])).tensor_split([len(places)])
    return float(usual.mean() + _ANSWERS * answers.sum() / max(len(row.answering), 1))
