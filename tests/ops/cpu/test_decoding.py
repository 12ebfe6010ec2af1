"""The CPU's kernel for attention's decoding step, against the formula in float64."""

import pytest
import torch

from hf_longctx.ops.attention import decode
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern, reference
from hf_longctx.segments import Segments
from tests.helpers import close

cpu = pytest.importorskip("hf_longctx.ops.attention.cpu")

PATTERNS = [Pattern(0.2), Pattern(0.2, 1), Pattern(0.2, 70), Pattern(0.2, 70, 4), Pattern(0.2, neighbors=30, plain=72)]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 4e-3}  # bfloat16 is rounded only once, in the output


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    found, step = [], cpu.step
    monkeypatch.setattr(decode, "WORTH_A_KERNEL", 0)
    monkeypatch.setattr(cpu, "step", lambda *args: found.append(1) or step(*args))
    return found


def case(pattern, group=3, width=64, dtype=torch.float32):
    """The keys and values have room behind them, which is not to be read."""
    features = 2 * width if pattern.sinks or pattern.neighbors else width
    k, v = (torch.randn(4, 2, 333, size).to(dtype) for size in (features, width))
    k[:, :, 301:], v[:, :, 301:] = torch.nan, torch.nan
    return torch.randn(4, 2 * group, 1, features).to(dtype), k[:, :, :301], v[:, :, :301]


def matches_the_formula(qkv, pattern, past=(300, 72, 71, 0)):
    segments = Segments(4, 1, past=past and torch.tensor(past))
    wanted = reference(*(t.double() for t in qkv), segments, pattern)
    close(attention(*qkv, segments, pattern), wanted, TOLERANCES[qkv[0].dtype])


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern(pattern, dtype, workers, calls, monkeypatch):
    monkeypatch.setattr(cpu, "threads_for", lambda _: workers)
    matches_the_formula(case(pattern, dtype=dtype), pattern)
    matches_the_formula(case(pattern, dtype=dtype), pattern, past=None)
    assert len(calls) == 2


@pytest.mark.parametrize(("group", "width"), [(1, 32), (4, 128), (7, 96)])
def test_other_groups_and_widths(group, width, calls):
    matches_the_formula(case(PATTERNS[3], group, width), PATTERNS[3])
    assert calls


@pytest.mark.parametrize("shift", [-200, 200])
def test_scores_far_from_zero_that_keep_rising(shift):
    q, k, v = case(PATTERNS[0])
    q[..., 0], k[..., 0] = 5, shift + torch.arange(301) / 3
    matches_the_formula((q, k, v), PATTERNS[0])


def test_a_key_that_is_not_a_number_shows_in_its_own_heads_only():
    q, k, v = case(PATTERNS[0])
    k[1, 0, 100, 0] = torch.nan
    spoilt = attention(q, k, v, Segments(4, 1), PATTERNS[0]).isnan().any(3)[..., 0]
    assert spoilt.nonzero().tolist() == [[1, 0], [1, 1], [1, 2]]


def test_what_the_kernel_cannot_take_goes_to_torch(calls):
    pattern = PATTERNS[4]
    matches_the_formula(case(pattern, width=40), pattern)
    matches_the_formula([t.requires_grad_() for t in case(PATTERNS[0])], PATTERNS[0])
    attention(*case(pattern, dtype=torch.float16), Segments(4, 1), pattern)
    assert not calls
