import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import hf_longctx as lc
from hf_longctx.evaluation import longrope
from hf_longctx.evaluation.decay import rope_decay
from hf_longctx.inference.losses import position_losses
from tests.helpers import close, stock, tiny, tokens


@pytest.mark.parametrize("method", ["abf", "yarn", "dynamic", "longrope"])
def test_the_decay_curve_is_stock_rope_on_ones(method):
    ours = lc.from_checkpoint(stock("llama"))
    curve = rope_decay(ours.config, 128, [method])[method]
    ones = torch.ones(1, 1, 128, 10)
    rotary = LlamaRotaryEmbedding(lc.to_stock(lc.extend_context(ours, 128, method)).config)
    turned = apply_rotary_pos_emb(ones, ones, *rotary(ones, torch.arange(128)[None]))[0][0, 0]
    close(curve, turned @ turned[0])


def test_the_search_improves_is_seeded_and_resumes(tmp_path, monkeypatch):
    model, texts = tiny(head_dim=16), [{"input_ids": tokens(130).tolist()}]
    before = model.config.to_dict()
    whole = longrope.search_longrope(model, texts, 128, budget=20)
    assert model.config.to_dict() == before and len({tuple(trial["long_factor"]) for trial in whole}) == 20
    assert whole[0]["perplexity"] < longrope.search_longrope(model, texts, 128, budget=3)[0]["perplexity"]
    assert all(min(factors := trial["long_factor"]) >= 1 and factors == sorted(factors) for trial in whole)
    assert longrope.search_longrope(model, texts, 128, budget=20, seed=1) != whole

    longrope.search_longrope(model, texts, 128, budget=7, log=tmp_path / "log.json")
    calls = []
    monkeypatch.setattr(longrope, "position_losses", lambda *args: calls.append(1) or position_losses(*args))
    assert (
        longrope.search_longrope(model, texts, 128, budget=20, log=tmp_path / "log.json") == whole and len(calls) == 13
    )
    with pytest.raises(lc.InputError, match="not the log of a search"):
        longrope.search_longrope(model, texts, 128, seed=1, log=tmp_path / "log.json")
