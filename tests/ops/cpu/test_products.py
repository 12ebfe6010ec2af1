"""The CPU's kernel for the linear layers of a decoding step, and the layers that it leaves to torch."""

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

import hf_longctx as lc
from hf_longctx.ops import linear
from tests.helpers import close, tiny, tokens
from tests.models.decoding.test_generation import generate, same

kernel = pytest.importorskip("hf_longctx.ops.cpu.products")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    found, products = [], kernel.products
    monkeypatch.setattr(linear, "WORTH_A_KERNEL", 0)
    monkeypatch.setattr(kernel, "products", lambda *args: found.append(1) or products(*args))
    with torch.no_grad():
        yield found


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("sizes", [[1], [50, 2], [97, 13, 64]], ids=str)
def test_it_gives_the_product_in_float64(sizes, batch, workers, calls, monkeypatch):
    monkeypatch.setattr(kernel, "threads_for", lambda _: workers)
    x, layers = torch.randn(batch, 1, 48), [nn.Linear(48, size, bias=bool(size % 2)) for size in sizes]
    for found, layer in zip(linear.project(x, *layers), layers, strict=True):
        close(found, layer.double()(x.double()))
    assert calls == [1]


def test_bfloat16_is_rounded_only_in_the_result(calls):
    x, layer = torch.randn(3, 1, 480).bfloat16(), nn.Linear(480, 50, bias=False).bfloat16()
    (found,) = linear.project(x, layer)
    close(found, layer.double()(x.double()), 4e-3)
    assert found.dtype == torch.bfloat16 and calls == [1]


@pytest.mark.parametrize("shape", [(3, 17), (40,), (2, 3)], ids=str)
def test_many_rows_give_the_product_in_float64(shape, monkeypatch):
    monkeypatch.setattr(linear.internals, "onednn_is_quicker", torch.backends.mkldnn.is_available)
    x, layers = torch.randn(*shape, 21), [nn.Linear(21, 97), nn.Linear(21, 5, bias=False)]
    for found, layer in zip(linear.project(x, *layers), layers, strict=True):
        close(found, layer.double()(x.double()))


def test_it_sees_weights_that_change_or_are_replaced():
    x, layer = torch.randn(1, 1, 16), nn.Linear(16, 8)
    for change in (
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: setattr(layer.weight, "data", torch.rand(8, 16)),
    ):
        change()
        close(linear.project(x, layer)[0], layer(x))


def test_other_code_around_a_layer_still_runs(calls):
    x, layers = torch.randn(1, 1, 16), [nn.Linear(16, 8) for _ in range(5)]
    layers[0].register_forward_hook(lambda _, args, y: 2 * y)
    layers[1].register_forward_pre_hook(lambda _, args: 2 * args[0])
    add_hook_to_module(layers[2], ModelHook())
    nn.utils.parametrizations.weight_norm(layers[3])
    for layer in layers[:4]:
        assert torch.equal(linear.project(x, layers[4], layer)[1], layer(x))
    with nn.modules.module.register_module_forward_hook(lambda _, args, y: 0 * y):
        assert not linear.project(x, layers[4])[0].any()
    assert not calls


def test_what_the_kernel_cannot_take_goes_to_torch(calls):
    x, layer = torch.randn(1, 1, 16), nn.Linear(16, 8)
    with torch.enable_grad():
        assert linear.project(x, layer)[0].requires_grad
    with torch.autocast("cpu"):
        assert linear.project(x, layer)[0].dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear.project(torch.randn(1, 1, 32), layer)
    linear.project(torch.randn(1, 1, 20), nn.Linear(20, 8))
    linear.project(x.half(), layer.half())
    assert not calls


@pytest.mark.parametrize("adapted", [False, True])
def test_a_model_generates_what_it_does_without_a_cache(adapted, calls):
    model = tiny(hidden_size=48, intermediate_size=64, attention_bias=True, hidden_act="gelu").cpu()  # not fused
    ids = tokens(2, 20).cpu()
    if adapted:
        pytest.importorskip("peft")
        model = lc.add_lora(model, 2, targets=["v_proj"]).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_()
    same(generate(model, ids), generate(model, ids, use_cache=False))
    assert len(calls) > 13 * 2 * 3
