"""Decoding through the CPU's fused halves of a layer gives what one pass in float64 does."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from transformers import DynamicCache

import hf_longctx as lc
from hf_longctx.layers import growing
from hf_longctx.ops import linear
from hf_longctx.ops.check import TOLERANCE
from tests.helpers import EXTENDED, close, logits, tiny, tokens
from tests.models.decoding.test_generation import generate, same

kernels = pytest.importorskip("hf_longctx.ops.cpu.layer")

SIZES = {"hidden_size": 48, "intermediate_size": 80, "head_dim": 32, "initializer_range": 0.1}
FIELDS = {
    "biases": {"attention_bias": True, "attention_output_bias": True, "mlp_bias": True},
    "norms on q and k": {"qk_norm": True, "num_key_value_heads": 6},
    "partial rotation": {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.375}},
    "beside Mamba": {"mixers": ["attention", "mamba2", "attention"], "mlp_layers": [1, 2], "residual_in_fp32": True},
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    found = Counter()

    def counted(name, half):
        return lambda *args: found.update([name]) or half(*args)

    for name in ("attention_half", "mlp_half"):
        monkeypatch.setattr(kernels, name, counted(name, getattr(kernels, name)))
    monkeypatch.setattr(kernels, "threads_for", lambda _: 1 + found.total() % 3)
    monkeypatch.setattr(linear, "WORTH_A_KERNEL", 0)
    monkeypatch.setattr(growing, "BLOCK", 4)
    return found


def decodes_exactly(model):
    """The second row is padded on the left. Both cross the trained length of 32."""
    ids, cache = tokens(2, 40).cpu(), DynamicCache()
    mask = torch.arange(40) >= torch.tensor([[0], [5]])
    logits(model, ids[:, :26], attention_mask=mask[:, :26], cache=cache)
    found = torch.cat([logits(model, token, cache=cache) for token in ids[:, 26:].split(1, 1)], 1)
    wanted = logits(copy.deepcopy(model).double(), ids, attention_mask=mask)[:, 26:]
    close(found, wanted, TOLERANCE[model.dtype])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*FIELDS, "sliding_window", "lm_infinite", "self_extend"])
def test_each_kind_of_layer(name, dtype, calls):
    decodes_exactly(tiny(name if name in EXTENDED else "decoder", **SIZES | FIELDS.get(name, {})).to("cpu", dtype))
    assert calls == {"attention_half": 28, "mlp_half": 28}


@pytest.mark.parametrize("fields", [{"hidden_act": "gelu", "attention_gate": True}, {"norm_type": "layer"}], ids=str)
def test_other_layers_are_called_as_modules(fields, calls):
    decodes_exactly(tiny(**SIZES | fields).cpu())
    assert not calls


def test_hooks_and_adapters_still_run(calls):
    model = lc.add_lora(tiny(**SIZES).cpu(), 2, targets=["v_proj"]).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    first, second = model.get_base_model().model.layers
    first.mlp.activation.register_forward_hook(lambda _, args, y: 2 * y)
    second.mlp_norm.register_forward_pre_hook(lambda _, args: (args[0] + 1, *args[1:]))
    decodes_exactly(model)
    assert not calls


@pytest.mark.parametrize(("kind", "options"), [("decoder", {"num_beams": 3}), ("longrope", {})])
def test_generation_equals_that_without_a_cache(kind, options, calls):
    model, ids = tiny(kind, **SIZES).cpu(), tokens(1, 25).cpu()
    same(generate(model, ids, **options), generate(model, ids, use_cache=False, **options))
    assert calls["attention_half"]


def test_a_cache_of_another_shape_is_refused():
    ids, cache = tokens(1, 9).cpu(), DynamicCache()
    logits(tiny(**SIZES, num_key_value_heads=3).cpu(), ids, cache=cache)
    with pytest.raises(ValueError, match="do not fit"):
        logits(tiny(**SIZES).cpu(), ids[:, :1], cache=cache)
