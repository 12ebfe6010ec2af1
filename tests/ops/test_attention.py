import pytest
import torch

from hf_longctx.ops.attention import tiled
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern, reference
from hf_longctx.segments import Segments
from tests.flash import Calls
from tests.helpers import DEVICE, close

PATTERNS = [Pattern(0.3), Pattern(0.3, 7), Pattern(0.3, 7, 2)]


def case(pattern, length, cached, packed, dtype=torch.float32):
    width = 16 if pattern.sinks else 8
    shapes = [(2, 4, length, width), (2, 2, cached + length, width), (2, 2, cached + length, 8)]
    starts = torch.rand(2, length, device=DEVICE) < 0.07 if packed else None
    past = torch.tensor([cached, cached // 3], device=DEVICE) if packed and cached else None
    qkv = [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]
    return qkv, Segments(2, length, starts, past=past)


def matches_the_formula(qkv, segments, pattern, tolerance=2e-5):
    exact = [t.detach().double().requires_grad_() for t in qkv]
    found, wanted = attention(*qkv, segments, pattern), reference(*exact, segments, pattern)
    close(found, wanted, tolerance)
    for pair in zip(torch.autograd.grad(found.square().sum(), qkv), torch.autograd.grad(wanted.square().sum(), exact)):
        close(*pair, tolerance)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("length", "cached"), [(50, 0), (30, 21), (1, 21)])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_against_the_full_matrix(pattern, length, cached, packed, monkeypatch):
    monkeypatch.setattr(tiled, "_QUERIES", 11)
    matches_the_formula(*case(pattern, length, cached, packed), pattern)


@pytest.mark.parametrize("pattern", [Pattern(0.3), Pattern(0.3, 100)])
def test_nothing_is_length_by_length(pattern):
    qkv, segments = case(pattern, 2000, 0, True)
    with Calls() as calls:
        attention(*qkv, segments, pattern).sum().backward()
    assert calls.largest == qkv[0].numel()


@pytest.mark.parametrize("pattern", PATTERNS)
def test_decoding_a_padded_batch_copies_no_keys(pattern):
    qkv, _ = case(pattern, 1, 200, False)
    segments = Segments(2, 1, past=torch.tensor([200, 8], device=DEVICE))
    matches_the_formula(qkv, segments, pattern)
    with Calls() as calls:
        attention(*qkv, segments, pattern)
    assert calls.largest <= qkv[1].numel()


def test_layers_that_share_a_window_but_not_their_sinks():
    segments = case(PATTERNS[1], 1, 21, True)[1]
    for pattern in PATTERNS[1:]:
        qkv = case(pattern, 1, 21, True)[0]
        with torch.no_grad():
            close(attention(*qkv, segments, pattern), reference(*(t.double() for t in qkv), segments, pattern))
