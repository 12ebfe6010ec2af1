"""An extension builds on what the weights have learnt, whoever trained them, and replaces what they have not."""

import pytest
import torch

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.layers.rope import frequencies
from hf_longctx.models.extension import as_trained, untrained_method
from tests.helpers import close, logits, stock, tiny, tiny_config, tokens

MODELS = {"backbone": tiny, "stock class": lambda: lc.from_checkpoint(small_model("olmo2", rope_theta=1e4))}
LLAMA_3_2 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA_3_2 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
QWEN_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 32768}


def step(model):
    """One small update, which leaves no trace in the config's history."""
    ids = tokens(1, 40).to(model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-6).step()
    return model


def next_base(model):
    return lc.extend_context(model, 256).config.rope["rope_theta"]


@pytest.mark.parametrize("route", MODELS)
@pytest.mark.parametrize("way", ["in memory", "saved", "adapter", "merged adapter"])
def test_any_trainer_s_update_counts_as_training(route, way, tmp_path):
    model = lc.extend_context(MODELS[route](), 128, "abf")
    if "adapter" in way:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"]))
        assert as_trained(model).context_length == 32
    step(model)
    if way == "saved":
        model.save_pretrained(tmp_path)
        model = lc.from_checkpoint(tmp_path)
    assert next_base(model.merge_and_unload() if way == "merged adapter" else model) == 500_000


def test_a_stock_class_that_plain_transformers_has_trained(tmp_path):
    lc.extend_context(MODELS["stock class"](), 128, "abf").save_pretrained(tmp_path / "extended")
    plain = type(small_model("olmo2")).from_pretrained(tmp_path / "extended")
    step(plain).save_pretrained(tmp_path / "trained")
    assert next_base(lc.from_checkpoint(tmp_path / "trained")) == 500_000


@pytest.mark.parametrize("route", MODELS)
def test_another_type_or_more_tokens_are_no_training(route, tmp_path):
    model = lc.extend_context(MODELS[route](), 128, "abf")
    model.resize_token_embeddings(101, mean_resizing=False)
    model.bfloat16().save_pretrained(tmp_path)
    assert next_base(lc.from_checkpoint(tmp_path, dtype="float16")) == 10_000


@pytest.mark.parametrize("method", ["llama3", "self_extend", "lm_infinite"])
def test_an_untrained_extension_of_a_trained_one_is_not_the_teacher(method):
    model = step(lc.extend_context(tiny(), 64, "llama3"))
    rope = dict(model.config.rope)
    model.config.history = {"runs": [{"extension": {"method": "llama3", "parameters": rope}}]}
    teacher = as_trained(lc.extend_context(model, 256, method).config)
    assert (teacher.context_length, teacher.rope, teacher.self_extend, teacher.sliding_window) == (64, rope, None, None)


def test_trained_longrope_goes_further_by_its_own_factors():
    model = lc.extend_context(step(lc.extend_context(tiny(), 64, "longrope")), 256, "longrope")
    wanted = lc.extend_context(tiny_config(), 256, "longrope")
    close(frequencies(model.config, torch.tensor(200))[0], frequencies(wanted, torch.tensor(200))[0])
    searched = step(lc.extend_context(tiny(), 64, "longrope", long_factor=[1.5, 1.7, 3.0]))
    assert lc.extend_context(searched, 128).config.rope["long_factor"] == pytest.approx([1.5, 3.4, 6.0])


@pytest.mark.parametrize("rope", [LLAMA_3_2, QWEN_YARN], ids=["llama3", "yarn"])
@pytest.mark.parametrize("method", ["ntk", "abf"])
def test_a_larger_base_slows_a_scaled_model_s_pairs_as_it_does_a_plain_one_s(rope, method):
    def slowing(rope):
        config = tiny_config(rope_parameters=dict(rope), max_position_embeddings=131072, head_dim=64)
        return frequencies(config)[0] / frequencies(lc.extend_context(config, 262144, method))[0]

    ratios = slowing(rope) / slowing({"rope_type": "default", "rope_theta": rope["rope_theta"]})
    assert (ratios - 1).abs().max() < 0.1  # Llama 3's ramp is straight in frequency, so it keeps only its ends


@pytest.mark.parametrize("rope", [LLAMA_3_2 | {"high_freq_factor": 8.0}, QWEN_YARN | {"beta_fast": 8.0}], ids=min)
def test_the_trained_method_with_its_own_factor_changes_nothing(rope):
    config = tiny_config(rope_parameters=dict(rope), max_position_embeddings=131072)
    assert lc.extend_context(config, 131072, rope["rope_type"], factor=rope["factor"]).rope == rope


@pytest.mark.parametrize("method", ["yarn", "self_extend"])
def test_a_window_in_every_layer_is_the_trained_length_and_is_lifted(method):
    model, ids = lc.from_checkpoint(stock("mistral", sliding_window=16)), tokens(1, 90)
    wanted = lc.from_checkpoint(stock("mistral", sliding_window=None, max_position_embeddings=16))
    close(logits(lc.extend_context(model, 128, method), ids), logits(lc.extend_context(wanted, 128, method), ids))
    assert model.config.length_limit == 128 and as_trained(model).sliding_window == 16


@pytest.mark.parametrize(
    ("kind", "fields", "wanted"),
    [
        ("decoder", {}, "self_extend"),
        ("decoder", {"sliding_window": 9}, "self_extend"),
        ("decoder", {"sliding_window": 9, "sink_tokens": 2}, "lm_infinite"),
        ("decoder", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "yarn"),
        ("hybrid", {"sliding_window": 9}, "sliding_window"),
        ("longrope", {}, "self_extend"),
    ],
)
def test_the_untrained_default_suits_the_model(kind, fields, wanted):
    config = tiny_config(kind, **fields)
    assert untrained_method(config) == wanted and untrained_method(config, stock=True) == "yarn"
    assert lc.extend_context(config, 512, wanted).context_length == 512
