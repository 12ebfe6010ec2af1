"""The chunked divergence, against its formula in float64."""

import copy

import pytest
import torch
from torch import nn

from hf_longctx.ops.divergence import Prediction, token_divergence
from hf_longctx.ops.logprobs import Finish
from tests.helpers import DEVICE, close, largest_allocation

VOCAB = 211


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    for name in ("CPU_CHUNK_BYTES", "CHUNK_BYTES"):
        monkeypatch.setattr(f"hf_longctx.ops.logprobs.{name}", 14 * 4 * VOCAB)


def prediction(width, finish=Finish(), bias=False, length=19):  # noqa: B008
    hidden = (3 * torch.randn(2, length, width, device=DEVICE)).requires_grad_()
    return Prediction(hidden, nn.Linear(width, VOCAB, bias=bias, device=DEVICE), finish)


def in_float64(given):
    return Prediction(given.hidden.detach().double().requires_grad_(), copy.deepcopy(given.head).double(), given.finish)


def formula(student, teacher):
    def logprobs(hidden, head, finish):
        logits = head(hidden) * finish.scale
        return (torch.tanh(logits / finish.cap) * finish.cap if finish.cap else logits).log_softmax(-1)

    log_p, log_q = logprobs(*teacher).detach(), logprobs(*student)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def gradients(student, divergence, weights):
    trained = [student.hidden, *(p for p in student.head.parameters() if p.requires_grad)]
    return torch.autograd.grad((divergence * weights).sum(), trained)


@pytest.mark.parametrize("head", ["frozen", "trained", "with a bias"])
@pytest.mark.parametrize("finish", [Finish(), Finish(0.3), Finish(1.7, 2.0)])
@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-12), ("float32", 2e-5), ("autocast", 2e-2)])
def test_values_and_gradients_are_the_formula_s(head, finish, precision, tolerance):
    student, teacher = prediction(12, finish, bias=head == "with a bias"), prediction(20, Finish(2.0, 5.0))
    student.head.requires_grad_(head != "frozen")
    exact, wanted, weights = in_float64(student), torch.rand(2, 19, device=DEVICE) > 0.3, torch.randn(2, 19).to(DEVICE)
    expected = formula(exact, in_float64(teacher)) * wanted
    if precision == "float64":
        student, teacher = in_float64(student), in_float64(teacher)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "autocast"):
        found = token_divergence(student, teacher, VOCAB, wanted)
    close(found, expected, tolerance)
    for ours, theirs in zip(gradients(student, found, weights), gradients(exact, expected, weights), strict=True):
        close(ours, theirs, tolerance)


def test_a_shared_head_learns_only_as_the_student_s():
    student = prediction(12)
    teacher = Prediction(torch.randn_like(student.hidden).requires_grad_(), student.head)
    token_divergence(student, teacher, VOCAB).sum().backward()
    close(student.head.weight.grad, gradients(student, formula(student, teacher), 1)[1])
    assert teacher.hidden.grad is None
    assert not token_divergence(student, student, VOCAB).any()


@pytest.mark.parametrize("bias", [False, True])
def test_no_wanted_token_gives_zeros_and_a_gradient_of_zero(bias):
    student = prediction(12, bias=bias)
    found = token_divergence(student, prediction(12), VOCAB, torch.zeros(2, 19, dtype=torch.bool))
    assert not found.any() and not gradients(student, found, 1)[0].any()


@pytest.mark.parametrize("head", ["frozen", "trained", "with a bias"])
def test_no_full_logits_are_built_or_kept(head):
    student, teacher = prediction(8, bias=head == "with a bias", length=70), prediction(8, length=70)
    student.head.requires_grad_(head != "frozen")
    kept, full = [], 2 * 70 * VOCAB * 4

    def step():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
            loss = token_divergence(student, teacher, VOCAB).sum()
        loss.backward()

    assert largest_allocation(step) < full / 8 and sum(kept) < full / 8


def test_other_tokens_or_another_vocabulary_are_refused():
    student = prediction(12)
    with pytest.raises(ValueError, match="student's tokens"):
        token_divergence(student, prediction(12, length=5), VOCAB)
    with pytest.raises(ValueError, match="teacher has 7 logits"):
        token_divergence(student, student._replace(head=nn.Linear(12, 7, device=DEVICE)), VOCAB)
