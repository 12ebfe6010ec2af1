"""mamba_ssm's calling convention, against the formula written out in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from hf_longctx.ops import selective_scan_fn
from tests.helpers import close

BATCH, CHANNELS, LENGTH, N = 2, 6, 35, 2
FORMS = ["constant", "per step", "grouped"]


def formula(u, delta, A, B, C, D, z, delta_bias, initial_state, seq_idx):
    def at(x, t):
        """(batch, channels, N)"""
        if x.ndim == 2:
            return x
        x = x[..., 2 * t] + 1j * x[..., 2 * t + 1] if A.is_complex() else x[..., t]
        return x[:, None] if x.ndim == 2 else x.repeat_interleave(CHANNELS // x.shape[1], 1)

    h, ys = initial_state, []
    for t in range(LENGTH):
        step = F.softplus(delta[..., t] + delta_bias)[..., None]
        h = h * (seq_idx[:, t] == seq_idx[:, max(t - 1, 0)])[:, None, None]
        h = torch.exp(step * A) * h + step * at(B, t) * u[..., t, None]
        ys.append((at(C, t) * h).sum(-1).real * (2 if A.is_complex() else 1) + D * u[..., t])
    return torch.stack(ys, -1) * F.silu(z), h


def inputs(number, B_form, C_form):
    def factor(form, groups):
        if form == "constant":
            return torch.randn(CHANNELS, N, dtype=number)
        return torch.randn(BATCH, *[groups] * (form == "grouped"), N, LENGTH * (2 if number.is_complex else 1))

    A = torch.randn(CHANNELS, N, dtype=number)
    return {
        **{name: torch.randn(BATCH, CHANNELS, LENGTH) for name in ("u", "delta", "z")},
        **{name: torch.randn(CHANNELS) for name in ("D", "delta_bias")},
        "A": A - A.real - A.real.exp(),
        "B": factor(B_form, 2),
        "C": factor(C_form, 3 if B_form == "constant" else 2),
        "initial_state": torch.randn(BATCH, CHANNELS, N, dtype=number),
    }


@pytest.mark.parametrize(("B_form", "C_form"), list(itertools.product(FORMS, FORMS)))
@pytest.mark.parametrize("number", [torch.float32, torch.complex64], ids=["real", "complex"])
def test_every_form(number, B_form, C_form, backend, device):
    given = {name: t.to(device).requires_grad_() for name, t in inputs(number, B_form, C_form).items()}
    exact = {
        name: t.detach().to(torch.promote_types(t.dtype, torch.float64)).requires_grad_() for name, t in given.items()
    }
    seq_idx = (torch.arange(LENGTH) // torch.tensor([[9], [99]])).to(device)
    found = selective_scan_fn(**given, delta_softplus=True, return_last_state=True, seq_idx=seq_idx, backend=backend)
    wanted = formula(**exact, seq_idx=seq_idx)
    for y, state in (found, wanted):
        (y.square().sum() + (state + 1).abs().square().sum()).backward()
    for pair in (*zip(found, wanted), *((given[name].grad, exact[name].grad) for name in given)):
        close(*pair)


def test_offsets_and_document_numbers_agree():
    given = inputs(torch.float32, "per step", "per step") | {"delta_softplus": True}
    seq_idx = torch.tensor([[0] * 5 + [1] * 30, [2] * 34 + [3]])
    by_offsets = selective_scan_fn(**given, cu_seq_lens=torch.tensor([0, 5, 35, 69, 70]))
    assert torch.equal(by_offsets, selective_scan_fn(**given, seq_idx=seq_idx))
    assert not torch.allclose(by_offsets, selective_scan_fn(**given))


def test_groups_of_B_and_C_may_differ():
    given = inputs(torch.float32, "grouped", "grouped") | {"C": torch.randn(BATCH, 3, N, LENGTH)}
    close(selective_scan_fn(**given, delta_softplus=True), formula(**given, seq_idx=torch.zeros(BATCH, LENGTH))[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"B": torch.zeros(BATCH, LENGTH, N)}, "B must be"),
        ({"C": torch.zeros(BATCH, 4, N, LENGTH)}, "groups that divide"),
        ({"z": torch.zeros(BATCH, LENGTH, CHANNELS)}, "must each be"),
        ({"B": torch.zeros(CHANNELS, N, dtype=torch.complex64)}, "A must be complex"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        selective_scan_fn(**inputs(torch.float32, "per step", "per step") | change)
