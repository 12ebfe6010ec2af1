import contextlib

import pytest
import torch

from hf_longctx.ops.attention import tiled
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.prefix import attention_after
from hf_longctx.ops.attention.reference import Pattern, reference
from hf_longctx.ops.check import TOLERANCE
from hf_longctx.segments import Segments
from tests.flash import flash_kernel
from tests.helpers import DEVICE, close, largest_allocation

PATTERNS = [Pattern(0.3), Pattern(0.3, 7), Pattern(0.3, 7, 2)]
# Windows that are wider than a tile, more sinks than a tile has queries, and Self-Extend.
FURTHER = [Pattern(0.3, 11), Pattern(0.3, 12, 14), Pattern(0.3, 25), Pattern(0.3, neighbors=13, plain=23)]


def case(pattern, length, cached, packed, dtype=torch.float32, size=8, group=2):
    width = 2 * size if pattern.sinks or pattern.neighbors else size
    shapes = [(2, 2 * group, length, width), (2, 2, cached + length, width), (2, 2, cached + length, size)]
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


@pytest.mark.parametrize("fused", [True, False], ids=["as on this device", "without the CPU's kernel"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("length", "cached"), [(56, 0), (30, 21), (1, 31)])
@pytest.mark.parametrize("pattern", [*PATTERNS, *FURTHER])
def test_against_the_full_matrix(pattern, length, cached, packed, fused, monkeypatch):
    monkeypatch.setattr(tiled, "_QUERIES", 11)
    if not fused:
        monkeypatch.setattr(tiled, "_has_fused_kernel", lambda x: False)
    matches_the_formula(*case(pattern, length, cached, packed), pattern)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("pattern", FURTHER)
def test_half_precision(pattern, native, dtype, monkeypatch):
    monkeypatch.setattr(tiled, "_QUERIES", 11)
    monkeypatch.setattr(tiled.internals, "cpu_has_bfloat16", lambda: native)
    matches_the_formula(*case(pattern, 30, 21, False, dtype), pattern, TOLERANCE[dtype])


@pytest.mark.parametrize("cached", [0, 500])
@pytest.mark.parametrize("pattern", [Pattern(0.3), Pattern(0.3, 100), Pattern(0.3, 900, 4), FURTHER[-1]])
def test_nothing_is_length_by_length(pattern, cached, monkeypatch):
    """Each row has a document of 3,000 tokens. A matrix of bools over just one of them would be too large."""
    if DEVICE != "cpu":  # without the CPU's fused kernel, a tile holds its queries' scores
        monkeypatch.setattr(tiled, "_QUERIES", 64)
    qkv, segments = case(pattern, 3010, cached, True)
    segments.starts = torch.arange(3010, device=DEVICE).expand(2, -1) == 3000
    assert largest_allocation(lambda: attention(*qkv, segments, pattern).sum().backward()) < 3000**2


@torch.no_grad()
@pytest.mark.skipif(DEVICE != "cpu", reason="other devices take a mask in float32")
def test_a_chunk_after_cached_keys_needs_no_mask():
    qkv, segments = case(PATTERNS[0], 1000, 20_000, False)
    assert largest_allocation(lambda: attention(*qkv, segments, PATTERNS[0])) < 4 * 256 * 20_000 / 4


@pytest.mark.parametrize("pattern", PATTERNS)
def test_decoding_a_padded_batch_copies_no_keys(pattern):
    qkv, _ = case(pattern, 1, 20_000, False)
    segments = Segments(2, 1, past=torch.tensor([20_000, 8], device=DEVICE))
    with torch.no_grad():
        close(attention(*qkv, segments, pattern), reference(*(t.double() for t in qkv), segments, pattern))
        assert largest_allocation(lambda: attention(*qkv, segments, pattern)) < qkv[2].nbytes


def test_layers_that_share_a_window_but_not_their_sinks():
    segments = case(PATTERNS[1], 1, 21, True)[1]
    for pattern in PATTERNS[1:]:
        qkv = case(pattern, 1, 21, True)[0]
        with torch.no_grad():
            close(attention(*qkv, segments, pattern), reference(*(t.double() for t in qkv), segments, pattern))


@torch.no_grad()
@pytest.mark.parametrize("on_flash", [False, True])
@pytest.mark.parametrize("lengths", [None, [5, 2]], ids=["whole", "padded"])
def test_rows_that_share_a_text(lengths, on_flash):
    dtype = torch.float16 if DEVICE == "cuda" else torch.float32
    (q, k, v), _ = case(PATTERNS[0], 5, 6, False, dtype)
    (_, *shared), _ = case(PATTERNS[0], 1, 30, False, dtype)
    shared, past = [t[:1] for t in shared], [6, 1]
    segments = Segments(2, 5, None, lengths and torch.tensor(lengths, device=DEVICE), torch.tensor(past, device=DEVICE))
    with flash_kernel() if on_flash else contextlib.nullcontext():
        found = attention_after(*shared, q, k, v, segments, 0.3)
    for row, length in enumerate(lengths or [5, 5]):
        seen = (torch.cat([text, own[row, None, :, 6 - past[row] :]], 2).double() for text, own in zip(shared, (k, v)))
        wanted = reference(q[row, None].double(), *seen, Segments(1, 5), PATTERNS[0])
        close(found[row, :, :length], wanted[0, :, :length], TOLERANCE[dtype])
