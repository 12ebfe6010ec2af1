"""The CPU's kernel of attention for many queries, against the formula in float64."""

import itertools

import pytest
import torch

from hf_longctx.ops import internals
from hf_longctx.ops.attention import tiled
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern
from hf_longctx.ops.check import TOLERANCE
from tests.helpers import DEVICE
from tests.ops.test_attention import FURTHER, PATTERNS, case, matches_the_formula

kernel = pytest.importorskip("hf_longctx.ops.attention.cpu_tiles")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it is the CPU's kernel")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, monkeypatch):
    """A type that the kernel takes here. It runs on one thread, then two, then three, and must run."""
    if request.param == torch.bfloat16 and not (request.param in kernel.TYPES and internals.may_use_amx()):
        pytest.skip("it needs AMX")
    calls = itertools.count()
    for limit in ("WORTH_A_KERNEL", "_LEAST_COLUMNS", "_LEAST_SCORES"):
        monkeypatch.setattr(tiled, limit, 0)
    monkeypatch.setattr(kernel, "threads_for", lambda _: 1 + next(calls) % 3)
    yield request.param
    assert next(calls)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("length", "cached"), [(293, 0), (67, 331), (2, 256)])
@pytest.mark.parametrize("pattern", [*PATTERNS, *FURTHER, Pattern(0.3, 130, 3)])
def test_each_pattern(pattern, length, cached, packed, dtype):
    matches_the_formula(*case(pattern, length, cached, packed, dtype), pattern, TOLERANCE[dtype])


@pytest.mark.parametrize(("size", "group", "length"), [(1, 1, 70), (64, 3, 300), (80, 1, 300), (33, 9, 530)])
def test_other_widths_and_groups_and_several_bundles(size, group, length, dtype):
    pattern = Pattern(size**-0.5)
    matches_the_formula(*case(pattern, length, 0, False, dtype, size, group), pattern, TOLERANCE[dtype])


def test_small_parts_go_to_torch_and_are_merged_with_ours(dtype, monkeypatch):
    monkeypatch.setattr(tiled, "_LEAST_SCORES", 300)
    for pattern in (FURTHER[1], FURTHER[3]):
        matches_the_formula(*case(pattern, 193, 50, True, dtype), pattern, TOLERANCE[dtype])


@pytest.mark.parametrize("slope", [-0.25, 0.03, 0.25])
def test_scores_that_keep_rising_or_falling(slope, dtype):
    (q, k, v), segments = case(PATTERNS[0], 40, 600, False, dtype)
    with torch.no_grad():
        q[..., 0], k[..., 0] = 2, torch.arange(-560, 80) * slope if slope > 0 else torch.arange(640) * slope
    matches_the_formula((q, k, v), segments, PATTERNS[0], TOLERANCE[dtype])


@torch.no_grad()
def test_a_key_that_is_not_a_number_shows_to_the_queries_that_see_it(dtype):
    (q, k, v), segments = case(PATTERNS[1], 150, 0, False, dtype)
    k[1, 0, 100, 0] = torch.nan
    spoilt = attention(q, k, v, segments, PATTERNS[1]).isnan().any(3)
    assert spoilt.nonzero().tolist() == [[1, h, t] for h in (0, 1) for t in range(100, 107)]


def test_a_second_derivative_is_refused(dtype):
    qkv, segments = case(PATTERNS[0], 9, 0, False, dtype)
    (gradient,) = torch.autograd.grad(attention(*qkv, segments, PATTERNS[0]).square().sum(), qkv[0], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (gradient.sum() + qkv[0].sum()).backward()
