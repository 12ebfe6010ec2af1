"""On a CPU, a packed row goes through each checkpointed layer a few documents at a time."""

import pytest
import torch

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.models.memory import cpu_checkpoints
from tests.helpers import close, gradients, same_gradients, tiny, tokens

POSITIONS = torch.cat([torch.arange(size) for size in (3, 1, 9, 40, 5, 5, 12)])[None]


@pytest.mark.parametrize("chunk_size", [None, 70])
@pytest.mark.parametrize("kind", ["decoder", "hybrid", "medley", "dynamic", "lm_infinite", "self_extend"])
def test_pieces_give_the_whole_rows_loss_and_gradients(kind, chunk_size, monkeypatch):
    balances = {"balance_experts": True} if kind == "medley" and not chunk_size else {}
    model, ids, seen = tiny(kind, **balances).cpu().train(), tokens(1, 75).cpu(), []
    whole = model(ids, position_ids=POSITIONS, labels=ids).loss
    monkeypatch.setattr(cpu_checkpoints, "PIECE_TOKENS", 13)
    monkeypatch.setattr(cpu_checkpoints, "_WORTH_RELEASING", 0)
    getattr(model, f"{CHECKPOINTING}_enable")()
    model.model.layers[0].mixer_norm.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[1]))
    loss = model(ids, position_ids=POSITIONS, labels=ids, chunk_size=chunk_size).loss
    assert seen == ([13, 40, 10, 7, 5] if chunk_size else [13, 40, 10, 12])
    close(loss, whole)
    same_gradients(gradients(model, loss), gradients(model, whole))
