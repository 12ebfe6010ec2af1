"""A stock class runs its MLPs in tiles. tests/parallel/ shares its rows among ranks."""

import pickle

import pytest
import torch
import transformers

import hf_longctx as lc
from benchmarks.families import PACKED
from benchmarks.small_families import small_model
from hf_longctx.compat import CHECKPOINTING
from hf_longctx.layers import tiles
from tests.helpers import close, gradients, largest_allocation, logits, same_gradients

WIDTH = 4096


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_BYTES", 100_000)
    monkeypatch.setattr(tiles, "TILE_BYTES", 100_000)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_neox", "phi3"])
def test_tiles_give_the_stock_gradients_and_hold_no_whole_activation(family):
    theirs, ids = small_model(family, intermediate_size=WIDTH), torch.arange(512)[None] % 90
    ours = pickle.loads(pickle.dumps(lc.from_checkpoint(theirs))).train()
    getattr(ours, f"{CHECKPOINTING}_enable")()
    found = {}
    largest = largest_allocation(lambda: found.update(gradients(ours, ours(ids, labels=ids).loss)))
    same_gradients(found, gradients(theirs, theirs(ids, labels=ids).loss))
    assert largest < ids.numel() * WIDTH * 4 / 2
    close(logits(ours.eval(), ids), logits(theirs, ids))


def test_what_needs_whole_rows_is_refused():
    experts = lc.from_checkpoint(small_model("mixtral", output_router_logits=True))
    with pytest.raises(lc.InputError, match="balancing loss needs whole rows"):
        experts(**PACKED, sequence_group=object())
    if transformers.__version__.startswith("5.17"):  # where Moshi is not supported
        return
    inside = lc.extend_context(lc.from_checkpoint(small_model("moshi")), 128, "dynamic")
    with pytest.raises(lc.InputError, match="RoPE that depends on the length"):
        inside(**PACKED, sequence_group=object())
