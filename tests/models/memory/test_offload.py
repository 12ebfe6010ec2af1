import inspect

import pytest
import torch

from hf_longctx.compat import CHECKPOINTING
from hf_longctx.models.memory import offload
from hf_longctx.planning.memory import Setup, host_bytes
from tests.helpers import DEVICE, gradients, same_gradients, tiny, tokens


@pytest.mark.parametrize("kind", ["decoder", "hybrid"])
def test_offloading_keeps_the_gradients_and_takes_the_planned_memory(kind, monkeypatch):
    model, ids, kept = tiny(kind).train(), tokens(1, 58), []  # a layer's input is just over 8 KiB
    wanted = gradients(model, model(ids, labels=ids).loss)
    to_host = offload.to_host
    monkeypatch.setattr(offload, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(offload, "to_host", lambda x: kept.append(to_host(x)) or kept[-1])
    enable = getattr(model, f"{CHECKPOINTING}_enable")
    assert f"{CHECKPOINTING}_kwargs" in inspect.signature(enable).parameters  # peft looks for it

    enable(offload=True)
    same_gradients(gradients(model, model(ids, labels=ids).loss), wanted)
    blocks = [block for saved in kept for block in saved.blocks if block.numel()]
    assert all(block.is_cpu and block.is_pinned() == (DEVICE == "cuda") for block in blocks)
    allocated = sum(1 << (block.nbytes - 1).bit_length() for block in blocks)  # as torch rounds pinned memory
    assert 1 <= allocated / host_bytes(model.config, 58, Setup(offload=True)) < 1.02

    enable()
    kept.clear()
    model(ids, labels=ids)
    assert not kept


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 103)])
def test_a_tensor_comes_back_as_it_was(shape, monkeypatch):
    monkeypatch.setattr(offload, "BLOCK_BYTES", 64)
    x = torch.randn(shape, device=DEVICE).bfloat16().t()
    back = offload.from_host(offload.to_host(x))
    assert (back.dtype, back.device) == (x.dtype, x.device) and torch.equal(back, x)
