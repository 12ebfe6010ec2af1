import re

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.compat import CACHE
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.plan import parse_bytes, plan
from hf_longctx.planning.steps import load_config
from tests.helpers import EVERY_KIND, STOCK, stock, tiny, tokens

SEQ2SEQ = {
    "t5": {
        "d_model": 24,
        "d_kv": 7,
        "d_ff": 40,
        "num_layers": 2,
        "num_decoder_layers": 3,
        "num_heads": 3,
        "feed_forward_proj": "gated-gelu",
    },
    "bart": {"d_model": 24, "encoder_layers": 2, "decoder_layers": 3, "encoder_attention_heads": 3}
    | {"decoder_attention_heads": 2, "encoder_ffn_dim": 40, "decoder_ffn_dim": 56},
}


def planned(model, folder, length, source_length=None):
    model.config.save_pretrained(folder)
    return plan(load_config(str(folder)), length, source_length, Setup(4, 4))


def counted(model, **inputs):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(**inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("family", STOCK)
def test_parameters_are_exact(family, tmp_path):
    model = stock(family)
    assert planned(model, tmp_path, 9)["parameters"] == model.num_parameters()


def test_a_decoders_flops(tmp_path):
    model = stock("llama")
    model.set_attn_implementation("eager")
    report = planned(model, tmp_path, 200)
    assert report["forward_flops"] == pytest.approx(counted(model, input_ids=tokens(1, 200)), rel=0.01)
    assert report["causal_saving_flops"] == 3 * 4 * 6 * 10 * 200 * 199 // 2

    crossover = report["attention_dominates_from"]
    sides = [planned(model, tmp_path, n)["dominant_term"] for n in (crossover - 1, crossover)]
    assert sides == ["self-attention projections", "self-attention scores"]
    passes = sum(counted(model, input_ids=tokens(1, n)) for n in range(1, 8))
    assert planned(model, tmp_path, 7)["decoding_flops"]["without_cache"] == pytest.approx(passes, rel=0.01)


@pytest.mark.parametrize("family", SEQ2SEQ)
def test_an_encoder_decoder(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, vocab_size=97, **SEQ2SEQ[family])
    model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
    report = planned(model, tmp_path, 30, 70)
    flops = counted(model, input_ids=tokens(1, 70).cpu(), decoder_input_ids=tokens(1, 30).cpu())
    assert report["parameters"] == model.num_parameters() and report["forward_flops"] == pytest.approx(flops, rel=0.01)
    assert report["terms"]["cross-attention scores"] == 3 * 4 * 30 * 70 * (21 if family == "t5" else 24)


def test_the_original_transformer_is_torchs():
    layers = torch.nn.Transformer(device="meta", batch_first=True)
    wanted = sum(p.numel() for side in (layers.encoder, layers.decoder) for p in side.layers.parameters())
    assert plan(load_config("transformer"), 100, None, Setup())["parameters"] == wanted + 37_000 * 512


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_the_cache_is_as_large_as_planned(kind):
    model, cache = tiny(kind), transformers.DynamicCache()
    model(tokens(1, 50), cache=cache)
    held = sum(t.nbytes for layer in cache.layers for t in layer.state.values())
    assert sum(plan(model.config, 50, None, Setup(4, 4))["cache_bytes"].values()) == held
    for spec, layer in zip(model.config.layer_specs(), cache.layers, strict=True):
        assert spec.mixer.state_shapes(50) == {name: t.shape[1:] for name, t in layer.state.items()}


@pytest.mark.parametrize("lengths", [(10**20, None), (0, None), (8, 10**20)])
def test_a_length_out_of_range_is_refused(lengths):
    with pytest.raises(lc.InputError, match="takes lengths from 1 to"):
        plan(load_config("transformer"), *lengths, Setup())


def test_the_longest_row_fits_and_a_longer_one_does_not():
    config, setup = lc.LongCtxConfig(), Setup()
    ways = plan(config, 100, None, setup, parse_bytes("80GB"))["fits"]
    peaks = [plan(config, ways[0]["length"] + more, None, setup)["training_bytes"]["peak"] for more in (0, 1024)]
    assert peaks[0] <= 72e9 < peaks[1] and ways[1]["length"] > ways[0]["length"]
    assert parse_bytes("1.5 GiB") == 3 << 29
    with pytest.raises(lc.InputError, match="with a unit"):
        parse_bytes("80")


def test_layers_that_share_keys_keep_none(tmp_path):
    model = small_model("gemma4_text")
    cache = model(tokens(1, 50).cpu(), use_cache=True)[CACHE]
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers if layer.keys is not None)
    assert planned(model, tmp_path, 50)["cache_bytes"]["keys_and_values"] == held


def test_the_headline_is_the_peak_of_its_table(cli):
    shown = cli("plan llama --length 100000")
    assert re.search(r"needs about ([\d.]+ \wB)", shown)[1] == re.search(r"peak\W+([\d.]+ \wB)", shown)[1]
