"""The private parts of torch that the ops call still behave as they assume."""

from pathlib import Path

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn

from hf_longctx.ops import internals
from tests.helpers import close


def test_the_cpu_kernel_takes_the_results_of_a_larger_softmax():
    q, k, v, grad = (torch.randn(1, heads, 9, 8, dtype=torch.float64) for heads in (2, 1, 1, 2))
    scores = q @ k.requires_grad_().mT * 0.3
    out, lse = scores.softmax(3) @ v, scores.logsumexp(3)
    wanted = torch.autograd.grad(out, k, grad)[0]
    with torch.no_grad():
        close(internals.cpu_forward(q, k, v, scale=0.3)[1], lse, 1e-12)
        found = internals.cpu_backward(grad, q, k[:, :, :4], v[:, :, :4], out, lse, 0.0, False, scale=0.3)[1]
    close(found, wanted[:, :, :4], 1e-12)


def test_the_flash_ops_have_the_arguments_that_are_passed():
    """test_flash_attention.py calls them: on a GPU the real kernels, and elsewhere a stand-in behind these schemas."""
    for op in (internals.flash_forward, internals.flash_backward):
        assert {"scale", "window_size_left", "window_size_right"} <= {a.name for a in op._schema.arguments}


def test_an_assertion_has_its_message():
    with pytest.raises(RuntimeError, match="the cause"):
        internals.assert_async(torch.tensor(False), "the cause")


def test_a_compiled_graph_can_ask_for_bfloat16():
    ask = torch.compile(lambda x: x + 1 if internals.cpu_has_bfloat16() else x - 1, fullgraph=True, backend="eager")
    assert ask(torch.zeros(())) == (1 if internals.cpu_has_bfloat16() else -1)


def test_hooks_are_noticed():
    plain, *hooked = (nn.Linear(1, 1) for _ in range(4))
    hooked[0].register_forward_hook(print)
    hooked[1].register_forward_pre_hook(print)
    add_hook_to_module(hooked[2], ModelHook())
    assert not internals.has_hooks(plain) and all(map(internals.has_hooks, hooked))


def test_amx_is_granted_only_where_the_cpu_has_it():
    flags = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").is_file() else "amx_tile"
    assert internals.may_use_amx() in ((False, True) if "amx_tile" in flags else (False,))
