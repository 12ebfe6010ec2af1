"""Tiles and chunks change neither the loss nor a gradient."""

import pytest
import torch

import hf_longctx as lc
from hf_longctx.layers import tiles
from tests.helpers import DEVICE, EVERY_KIND, close, gradients, same_gradients, tiny, tokens


def packed():
    ids = tokens(2, 70)
    positions = torch.cat([torch.arange(n) for n in (1, 15, 44, 10, 70)]).view(2, 70).to(DEVICE)
    mask = (torch.arange(70) >= torch.tensor([[0], [9]])).to(DEVICE)
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "attention_mask": mask}


@pytest.mark.parametrize(("size", "checkpointing"), [(16, False), (23, True), (1, False)])
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_chunks_equal_the_plain_step(kind, size, checkpointing):
    model, batch = tiny(kind).train(), {name: t[:, : 20 * size] for name, t in packed().items()}
    wanted = model(**batch).loss
    if checkpointing:
        model.gradient_checkpointing_enable()
    found = model(**batch, chunk_size=size).loss
    close(found, wanted)
    same_gradients(gradients(model, found), gradients(model, wanted))


def test_a_carried_state_continues_the_text_without_gradient():
    model, ids, carried = tiny(mixers=["mamba1", "mamba2"]).train(), tokens(1, 40), lc.CarriedState()
    model(ids[:, :25], labels=ids[:, :25], carried_state=carried).loss.backward()
    found = model(ids[:, 25:], labels=ids[:, 25:], carried_state=carried, chunk_size=4).loss
    close(found, model(ids, labels=ids.masked_fill(torch.arange(40, device=DEVICE) < 26, -100)).loss)
    found.backward()  # this would fail if it reached the first row's graph


def small_tiles(monkeypatch):
    for name in ("CPU_TILE_BYTES", "TILE_BYTES"):
        monkeypatch.setattr(tiles, name, 2 * 16 * 4 * 50 * 4)  # 16 tokens of two rows


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["decoder", "hybrid"])
def test_tiles_equal_the_plain_step_and_cost_no_third_pass(kind, reentrant, monkeypatch):
    model, batch, seen = tiny(kind, residual_multiplier=0.7).train(), packed(), []
    wanted = gradients(model, model(**batch).loss)
    small_tiles(monkeypatch)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    model(**batch).loss.backward()
    same_gradients({name: p.grad for name, p in model.named_parameters()}, wanted)
    assert seen == [16, 16, 16, 16, 6] * (3 if reentrant else 2)


def test_tiles_repeat_an_adapters_dropout(monkeypatch):
    peft = pytest.importorskip("peft")
    small_tiles(monkeypatch)
    model = peft.get_peft_model(tiny(), peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False)).double().train()
    model.gradient_checkpointing_enable()
    batch, weight = packed(), next(p for name, p in model.named_parameters() if "up_proj.lora_A" in name)

    def loss(shift):
        weight.data += shift
        torch.manual_seed(1)
        return model(**batch).loss

    slope = torch.autograd.grad(loss(0), weight)[0].sum()
    close(slope, (loss(1e-6) - loss(-2e-6)) / 2e-6, 1e-6)
