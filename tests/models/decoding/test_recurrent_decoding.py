"""Decoding steps of the recurrent mixers at sizes that take the CPU's vector and matrix kernels."""

import pickle

import pytest
import torch
from transformers import DynamicCache

from hf_longctx.ops import linear
from tests.helpers import close, logits, tiny, tokens

SIZES = {"hidden_size": 48, "mamba1_state_size": 19, "mamba2_state_size": 43, "delta_value_dim": 20}


def decodes_as_it_reads(model):
    ids, cache = tokens(2, 12), DynamicCache()
    close(torch.cat([logits(model, part, cache=cache) for part in ids.split([9, 1, 1, 1], 1)], 1), logits(model, ids))


@pytest.fixture(autouse=True)
def _every_matrix_takes_the_kernel(monkeypatch):
    monkeypatch.setattr(linear, "WORTH_A_KERNEL", 0)


@pytest.mark.parametrize("fused", [False, True])
def test_steps_equal_one_pass(fused):
    mixers = ["mamba1", "mamba2", "deltanet", "short_conv", "parallel"]
    decodes_as_it_reads(tiny(mixers=mixers, delta_fused_projections=fused, **SIZES))


def test_a_step_reads_the_weights_as_they_are_now_and_leaves_nothing_on_them():
    model = tiny(mixers=["mamba1", "mamba2"], **SIZES)
    size = len(pickle.dumps(list(model.parameters())))
    decodes_as_it_reads(model)
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    decodes_as_it_reads(model)
    assert len(pickle.dumps(list(model.parameters()))) == size
    decodes_as_it_reads(model.bfloat16().float())
