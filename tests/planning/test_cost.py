"""The FLOPs of stated passes are those that torch counts in real ones."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import hf_longctx as lc
from hf_longctx.planning.cost import Cost, Passes, device_bytes, flops_of
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.steps import skeleton
from tests.helpers import stock, tokens

WIDE = {"hidden_size": 120, "intermediate_size": 600, "vocab_size": 30}  # so that linear layers are nearly all


@pytest.mark.parametrize("frozen", [False, True])
def test_a_pass_with_backward(frozen):
    model = stock("llama", **WIDE).requires_grad_(not frozen)
    model.set_attn_implementation("eager")
    model.enable_input_require_grads()
    with FlopCounterMode(display=False) as counter:
        model(tokens(2, 8) % 30, labels=tokens(2, 8) % 30).loss.backward()
    planned = skeleton(lc.from_checkpoint(model).config)
    stated = flops_of(planned, [Passes(1, 8, backward=True, rows=2)], Setup(checkpointing=False, frozen=frozen))
    assert stated == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_a_row_in_two_parts_costs_what_the_whole_does():
    model = skeleton(lc.LongCtxConfig(num_hidden_layers=2))
    parts = [Passes(1, 3000), Passes(1, 1000, keys=3000)]
    assert flops_of(model, parts, Setup()) == flops_of(model, [Passes(1, 4000)], Setup())


def test_a_job_that_states_no_pass_still_holds_its_weights():
    model = skeleton(lc.LongCtxConfig())
    weights = model.num_parameters() * torch.bfloat16.itemsize
    assert device_bytes(model, Cost(held_bytes=weights), Setup(2, 2, frozen=True)) == pytest.approx(2 * weights, 0.01)
