import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from tests.helpers import tiny_config


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"rms_norm_eps": 1e-6}, "Did you mean 'norm_eps'"),
        ({"mixers": ["mamba"]}, "Unknown mixer 'mamba'"),
        ({"mixers": ["mamba1", "mamba2"], "num_hidden_layers": 3}, "do not fill"),
        ({"mixers": ["mamba2"], "mamba2_head_dim": 7}, "must divide"),
        ({"mixers": ["mamba1"], "mlp_layers": [4]}, "mlp_layers"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"head_dim": 3}, "even number"),
        ({"norm_type": "batch"}, "Unknown norm_type"),
        ({"hidden_size": 0}, "must be positive"),
        ({"sink_tokens": 2}, "needs a sliding_window"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "Unknown rope_type"),
    ],
)
def test_fields_that_describe_no_model_are_refused(fields, message):
    with pytest.raises(lc.InputError, match=message):
        tiny_config(**fields)


def test_older_rope_fields_are_read():
    config = tiny_config(rope_theta=10000, rope_scaling={"type": "linear", "factor": 2.0})
    assert {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000}.items() <= config.rope_parameters.items()


def test_a_pattern_of_mixers_repeats():
    assert tiny_config(mixers=["mamba2", "attention"], num_hidden_layers=4).mixers == ["mamba2", "attention"] * 2


def test_mamba_layers_start_as_published():
    config = lc.LongCtxHybridConfig(mixers=["mamba1", "mamba2"] * 2, hidden_size=256, vocab_size=8)
    first, second = (layer.mixer for layer in AutoModelForCausalLM.from_config(config).model.layers[:2])
    for bias in (first.dt_proj.bias, second.dt_bias):
        assert 0.99e-3 < F.softplus(bias).min() < F.softplus(bias).max() < 0.101
    assert torch.allclose(first.A_log.exp(), torch.arange(1.0, 17).expand(512, 16))
    assert 1 <= second.A_log.exp().min() < second.A_log.exp().max() <= 16
    assert (first.D == 1).all() and (second.D == 1).all()
    assert first.out_proj.weight.std().item() == pytest.approx(0.02 / 2, rel=0.02)
