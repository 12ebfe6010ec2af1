import math

import pytest
import torch

import hf_longctx as lc
from hf_longctx.layers import rope
from hf_longctx.models.extension import METHODS
from tests.helpers import DEVICE, close, logits, stock, tiny, tiny_config, tokens

TRAINED = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4], "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0]}
# Our parameters, and what a user of stock transformers would write by hand.
STOCK_FORMS = {
    "abf": ({"rope_theta": 9000}, {"rope_type": "default", "rope_theta": 9000.0}),
    "linear": ({}, {"rope_type": "linear", "factor": 4.0}),
    "ntk": ({}, {"rope_type": "default", "rope_theta": 500 * 4 ** (10 / 8)}),
    "dynamic": ({}, {"rope_type": "dynamic", "factor": 4.0}),
    "yarn": ({}, {"rope_type": "yarn", "factor": 4.0} | TRAINED),
    "llama3": ({}, {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED),
    "longrope": (FACTORS, {"rope_type": "longrope", "factor": 4.0} | FACTORS | TRAINED),
}


@pytest.mark.parametrize("method", STOCK_FORMS)
@pytest.mark.parametrize("length", [20, 100])
def test_each_method_takes_effect_as_in_stock_transformers(method, length):
    params, form = STOCK_FORMS[method]
    model, ids = lc.from_checkpoint(stock("llama")), tokens(2, length)
    logits(model, ids)  # nothing may be cached from before
    assert lc.extend_context(model, 128, method, **params) is model
    limit = 32 if method == "dynamic" else 128
    wanted = logits(stock("llama", rope_parameters=dict(form), max_position_embeddings=limit), ids)
    close(logits(model, ids), wanted)
    close(logits(lc.to_stock(model), ids), wanted)
    assert model.config.context_length == 128


def test_a_hybrids_attention_layers_are_extended():
    model, ids = lc.extend_context(lc.from_checkpoint(stock("bamba")), 128), tokens(1, 100)
    scaled = stock("bamba", rope_parameters=dict(STOCK_FORMS["yarn"][1]), max_position_embeddings=128)
    close(logits(model, ids), logits(scaled, ids))
    assert (logits(scaled, ids) - logits(stock("bamba"), ids)).abs().max() > 0.01


@pytest.mark.parametrize("first", METHODS)
@pytest.mark.parametrize("second", METHODS)
def test_extending_again_starts_from_the_original(first, second):
    twice = lc.extend_context(tiny_config(), 64, first)
    twice = lc.extend_context(type(twice).from_dict(twice.to_dict()), 256, second)
    assert twice.to_diff_dict() == lc.extend_context(tiny_config(), 256, second).to_diff_dict()


@pytest.mark.parametrize("method", ["yarn", "linear", "llama3"])
def test_a_checkpoint_that_arrives_scaled_goes_on_from_its_trained_frequencies(method):
    def scaled():
        return tiny_config(rope_parameters=dict(STOCK_FORMS[method][1]), max_position_embeddings=128, head_dim=16)

    ratios = rope.frequencies(lc.extend_context(scaled(), 256))[0] / rope.frequencies(scaled())[0]
    assert float(ratios.min()) == pytest.approx(0.5) and float(ratios.max()) <= 1
    assert lc.extend_context(scaled(), 256, "abf").rope_parameters["rope_type"] == method
    assert lc.extend_context(scaled(), 256, "sliding_window").sliding_window == 128
    assert lc.extend_context(scaled(), 64, original_max_position_embeddings=32).rope_parameters["factor"] == 2
    for arguments, message in {(64, "yarn"): "128 tokens already", (256, "dynamic"): "would replace"}.items():
        with pytest.raises(lc.InputError, match=message):
            lc.extend_context(scaled(), *arguments)


@pytest.mark.slow
def test_an_extension_that_was_trained_is_built_on(tmp_path):
    model = lc.extend_context(tiny(), 128, "abf")
    arguments = lc.LongCtxTrainingArguments(str(tmp_path), max_steps=1, save_strategy="no")
    lc.LongCtxTrainer(model, arguments, train_dataset=[{"input_ids": [3, 4, 5]}]).train()
    for length in (512, 256):  # the second replaces the first, which was never trained
        wanted = {
            "rope_type": "yarn",
            "rope_theta": 5e5,
            "factor": length / 128,
            "original_max_position_embeddings": 128,
        }
        assert lc.extend_context(model, length).config.rope_parameters == wanted


def test_vicunas_way_of_stating_its_length():
    fields = {"rope_parameters": {"rope_type": "linear", "factor": 4.0}, "max_sequence_length": 128}
    assert lc.extend_context(lc.from_checkpoint(stock("llama", **fields)), 256, "linear").config.rope["factor"] == 8


@pytest.mark.parametrize("field", [{"num_layers": 2}, {"window_layers": [99]}, {"norm_eps": -1.0}], ids=min)
def test_a_config_that_cannot_be_meant(field):
    with pytest.raises(lc.InputError, match=min(field)):
        lc.LongCtxConfig(sliding_window=8, **field)


def test_defaults():
    config = lc.LongCtxConfig(max_position_embeddings=4096, rope_theta=10_000)
    assert lc.extend_context(config, 16_384, "abf").rope_parameters["rope_theta"] == 500_000
    yarn, attention_factor = rope.frequencies(lc.extend_context(config, 16_384))
    assert attention_factor == pytest.approx(1.138629, abs=1e-6)
    close(rope.frequencies(lc.extend_context(config, 16_384, "longrope"), torch.tensor(5000))[0], yarn)
    assert lc.extend_context(config, 16_384, "lm_infinite").attention_pattern(0)[1:3] == (4096, 10)


@pytest.mark.parametrize("position", [256, 1_000_000])
def test_neighbouring_positions_differ_under_bf16(position):
    config = tiny().bfloat16().config
    with torch.autocast("cpu", torch.bfloat16):
        cos = rope.rotation_by(rope.frequencies(config), torch.tensor([[position, position + 1]])).cos
    close(cos[0, :, 0, 0], torch.tensor([math.cos(position), math.cos(position + 1)]), 1e-6)


def test_a_window_is_mistrals():
    model, ids = lc.from_checkpoint(stock("mistral", sliding_window=None)), tokens(1, 60)
    close(
        logits(lc.extend_context(model, 128, "sliding_window"), ids), logits(stock("mistral", sliding_window=32), ids)
    )


@pytest.mark.parametrize("last", [5, 9, 10, 11, 12, 40])
def test_lm_infinite_is_stock_attention_over_the_sinks_and_the_window(last):
    """With one layer, a token's logits are those of just the tokens that it sees, at their capped distances."""
    source, ids = stock("llama", num_hidden_layers=1), tokens(1, 41)
    model = lc.extend_context(lc.from_checkpoint(source), 128, "lm_infinite", sliding_window=9, sink_tokens=3)
    seen = torch.tensor([t for t in range(last + 1) if t < 3 or last - t < 9], device=DEVICE)
    positions = 9 - (last - seen).clamp(max=9)
    wanted = logits(source, ids[:, seen], torch.ones_like(seen)[None], positions[None])
    close(logits(model, ids)[:, last], wanted[:, -1])


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        ("decoder", {"method": "yran"}, "Did you mean 'yarn'"),
        ("decoder", {"method": "abf", "rope_thetta": 1e6}, "Did you mean 'rope_theta'"),
        ("decoder", {"max_length": 16}, "trained to 32"),
        ("decoder", {"max_length": 64.5}, "whole number"),
        ("decoder", {"max_length": 10**20}, "max_length is too large"),
        ("decoder", {"max_length": 10**400, "method": "abf"}, "max_length is too large"),
        ("decoder", {"method": "lm_infinite", "sliding_window": 10**20}, "sliding_window is too large"),
        ("decoder", {"method": "ntk", "factor": 1e308}, "factor is too large"),
        ("decoder", {"factor": math.inf}, "factor is too large"),
        ("decoder", {"factor": 0.5}, "at least 1"),
        ("decoder", {"factor": math.nan}, "at least 1"),
        ("decoder", {"method": "longrope", "long_factor": [1, 2]}, "need 3 numbers"),
        ("decoder", {"method": "sliding_window", "sliding_window": 0}, "above 0"),
        ("mamba1", {}, "no attention layer"),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(kind, arguments, message):
    config = tiny_config(kind)
    with pytest.raises(lc.InputError, match=message):
        lc.extend_context(config, **{"max_length": 64} | arguments)
    assert config.to_dict() == tiny_config(kind).to_dict()


def test_models_without_rope_of_ours_are_refused():
    with pytest.raises(lc.InputError, match="from_checkpoint"):
        lc.extend_context(stock("llama"), 64)
    with pytest.raises(lc.InputError, match="no RoPE"):
        lc.extend_context(lc.from_checkpoint(stock("jamba")), 64)
