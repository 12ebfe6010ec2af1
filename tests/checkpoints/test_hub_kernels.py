"""On a GPU, transformers 5.27 replaces layers with code from the Hub by default. No way of loading here does."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import is_kernels_available

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.checkpoints import by_layer
from tests.helpers import stock, tiny


@pytest.fixture
def replaced(monkeypatch):
    """The models whose layers transformers would have replaced."""
    models = []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: models.append(model))
    return models


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_no_checkpoint_gets_kernels_from_the_hub(family, replaced, tmp_path):
    source = small_model(family)
    source.save_pretrained(tmp_path)
    lc.to_stock(lc.from_checkpoint(source))
    lc.from_checkpoint(tmp_path)
    assert not replaced


def test_nor_does_a_model_in_4_bits(replaced, tmp_path):
    pytest.importorskip("bitsandbytes")
    stock("qwen3", hidden_size=64, intermediate_size=64, head_dim=32).save_pretrained(tmp_path)
    by_layer.open_in_4_bits(str(tmp_path), "float32", torch.device("cpu"))
    assert not replaced


def test_auto_model_takes_them_only_when_asked(replaced, tmp_path):
    tiny("decoder").save_pretrained(tmp_path)
    AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not replaced
    if is_kernels_available():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
        assert replaced == [model]
