"""The loss's Triton kernels. Without a GPU they run in the interpreter, which has no bfloat16."""

import pytest
import torch
from torch import nn

from hf_longctx.ops import backend as backends
from hf_longctx.ops import logprobs
from hf_longctx.ops.check import TOLERANCE, Sampler, loss_errors
from tests.helpers import DEVICE, close

pytest.importorskip("triton")
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Makes Triton the backend, with tiles of 64 logits. Gives the rows of each launch."""
    from hf_longctx.ops.gpu import softmax

    rows, launch = [], softmax._launch
    monkeypatch.setattr(backends, "choose", lambda *_: backends.Choice("triton", "a test asks for it"))
    monkeypatch.setattr(softmax, "_WIDEST_TILE", 64)
    monkeypatch.setattr(softmax, "_launch", lambda kernel, x, *rest: (rows.append(len(x)), launch(kernel, x, *rest)))
    return rows


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocabulary", [5, 64, 203])
def test_values_and_gradients_against_float64(dtype, vocabulary, launches, monkeypatch):
    for name in ("CPU_CHUNK_BYTES", "CHUNK_BYTES"):
        monkeypatch.setattr(logprobs, name, 7 * 4 * vocabulary)
    errors = loss_errors(Sampler(length=12, width=24, size=vocabulary, device=DEVICE, dtype=dtype))
    assert len(errors) == 3 and max(errors.values()) <= TOLERANCE[dtype], errors
    assert launches[:3] == [7, 7, 7] and len(launches) == 8  # four chunks, forward and backward


def test_large_logits_and_targets_that_are_a_view():
    head, hidden = nn.Linear(8, 150, bias=False, device=DEVICE), 200 * torch.randn(6, 8, device=DEVICE)
    targets = torch.randint(150, (13,), device=DEVICE)[1::2]
    found = logprobs.token_logprobs(hidden, head, targets, 150)
    wanted = (hidden.double() @ head.weight.double().T).log_softmax(1).gather(1, targets[:, None])[:, 0]
    close(found, wanted)
    close(*(torch.autograd.grad(x.sum(), head.weight)[0] for x in (found, wanted)), 1e-4)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nothing_to_predict(dtype):
    head = nn.Linear(8, 20, bias=False, device=DEVICE, dtype=dtype)
    hidden = torch.randn(3, 8, device=DEVICE, dtype=dtype, requires_grad=True)
    found = logprobs.token_logprobs(hidden, head, torch.full((3,), logprobs.IGNORE), 20)
    assert not any(x.any() for x in (found, *torch.autograd.grad(found.sum(), [hidden, head.weight])))


@pytest.mark.parametrize("label", [-1, 20])
def test_a_label_outside_the_vocabulary_is_refused(label):
    head = nn.Linear(8, 20, bias=False, device=DEVICE)
    with pytest.raises(ValueError, match=f"A label is {label}, "):
        logprobs.token_logprobs(torch.randn(2, 8, device=DEVICE), head, torch.tensor([3, label]), 20)
