"""Experts in a new model. tests/checkpoints/test_recurrent_families.py holds them to stock transformers."""

import pytest
import torch
import torch.nn.functional as F

import hf_longctx as lc
from hf_longctx.ops.grouped import grouped_linear
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.plan import plan
from tests.helpers import DEVICE, close, gradients, logits, same_gradients, tiny, tiny_config, tokens

EXPERTS = {"num_experts": 4, "expert_size": 12, "shared_expert_size": 10}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [16, 7], ids=["grouped product", "loop"])
def test_each_group_gets_its_own_matrix_and_an_empty_one_no_gradient(width, dtype):
    x, weight = (torch.randn(*shape, width, device=DEVICE).requires_grad_() for shape in ((9,), (4, 8)))
    groups = torch.tensor([0, 0, 2, 2, 2, 2, 2, 3, 3], device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
        found = grouped_linear(x, weight, torch.tensor([2, 2, 7, 9], dtype=torch.int32, device=DEVICE))
    wanted = torch.einsum("ri,roi->ro", x.double(), weight.double()[groups])
    assert found.dtype == dtype
    results = ([y, *torch.autograd.grad(y.square().sum(), [x, weight])] for y in (found, wanted))
    for ours, exact in zip(*results):
        close(ours, exact, 2e-5 if dtype == torch.float32 else 3e-2)


def test_new_experts_start_as_an_mlp_does():
    layer = tiny(**EXPERTS | {"expert_size": 400}).model.layers[0].mlp
    spreads = [
        float(p.detach().std()) for p in (layer.experts.gate_up_proj, layer.experts.down_proj, layer.router.weight)
    ]
    assert spreads == pytest.approx([0.2, 0.1, 0.2], rel=0.15)


def test_the_balancing_loss_does_not_depend_on_the_side_of_the_padding():
    model, ids = tiny(**EXPERTS, router_aux_loss_coef=1.0), tokens(1, 12)
    padded, real = F.pad(ids, (5, 0)), F.pad(torch.ones_like(ids), (5, 0))
    wanted = model(ids, labels=ids).loss
    close(model(padded, real, labels=padded).loss, wanted)
    assert wanted > model(ids, labels=ids, balance_experts=False).loss + 1.9  # it is 2 if both choices are even


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_balancing_gradient(reentrant):
    model, ids = tiny(**EXPERTS, router_aux_loss_coef=1.0).train(), tokens(2, 12)
    wanted = gradients(model, model(ids, labels=ids).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(ids, labels=ids).loss.backward()
    same_gradients({name: p.grad for name, p in model.named_parameters()}, wanted)


def test_lora_reaches_every_expert_and_merges():
    pytest.importorskip("peft")
    model, ids = lc.add_lora(tiny(**EXPERTS), 2), tokens(2, 30)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    found = gradients(model, model(ids, labels=ids).loss)
    on_experts = [grad for name, grad in found.items() if ".experts." in name and "lora_A" in name]
    assert len(on_experts) == 4 and all(grad.view(4, -1).any(1).all() for grad in on_experts)
    wanted = logits(model, ids)
    close(logits(model.merge_and_unload(), ids), wanted)


def test_the_planner_counts_only_a_tokens_own_experts():
    terms = plan(tiny_config(**EXPERTS), 50, None, Setup())["terms"]
    assert terms["experts"] == 2 * 2 * 50 * (4 * 36 + 2 * 3 * 36 * 12) and terms["MLP"] == 2 * 2 * 50 * 3 * 36 * 10


def test_what_cannot_be_exact_is_refused():
    model, ids = tiny(**EXPERTS), tokens(1, 12)
    with pytest.raises(lc.InputError, match="balancing loss needs whole rows"):
        model(ids, labels=ids, chunk_size=4)
    with pytest.raises(lc.InputError, match="set balance_experts=True"):
        model(ids, output_router_logits=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_experts": 1}, "num_experts_per_tok must not exceed"),
        ({"num_experts": -2}, "num_experts must not be negative"),
        ({"expert_layers": [0]}, "needs num_experts"),
        ({"num_experts": 4, "expert_layers": [2]}, "expert_layers must list layers"),
        ({"num_experts": 4, "router_type": "sigmod"}, "sigmoid"),
        ({"mixers": ["none"], "intermediate_size": 0}, "needs an MLP or experts"),
        ({"mixers": ["deltanet"], "delta_key_heads": 3}, "delta_key_heads must divide"),
        ({"mixers": ["parallel"], "attention_conv_kernel": 3}, "no attention_conv_kernel"),
    ],
)
def test_a_wrong_field_is_named(fields, message):
    with pytest.raises(lc.InputError, match=message):
        tiny_config(**fields)


def test_a_carried_state_holds_the_recurrent_half_of_a_parallel_layer():
    from hf_longctx.models.long_rows import CarriedState

    model, ids, carried = tiny("medley"), tokens(1, 12), CarriedState()
    for _ in range(2):
        model(ids, labels=ids, chunk_size=5, carried_state=carried)
    assert {i: set(state) for i, state in carried.states.items()} == {
        0: {"conv", "scan"},
        2: {"conv", "scan"},
        3: {"conv"},
    }
