import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_longctx.ops.attention import sdpa, tiled
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern, reference
from hf_longctx.segments import Segments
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


@pytest.mark.parametrize("pattern", PATTERNS[:2])
def test_packed_rows_take_one_launch_where_there_is_flash(pattern, monkeypatch):
    """Without a GPU, the documented meaning of `varlen_attn`'s arguments stands in for its kernel."""
    calls, real = [], sdpa.varlen_attn

    def stand_in(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, **_):
        assert torch.equal(cu_q, cu_k) and cu_q.dtype == torch.int32 and max_q == max_k >= cu_q.diff().max()
        token = torch.arange(len(q))
        document, behind = torch.bucketize(token, cu_q, right=True), token[:, None] - token
        mask = (document[:, None] == document) & (behind >= -window_size[1]) & (behind <= window_size[0] % len(q))
        heads = (t.transpose(0, 1) for t in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(
            0, 1
        )

    kernel = real if DEVICE == "cuda" else stand_in
    monkeypatch.setattr(sdpa, "varlen_attn", lambda *args, **kwargs: calls.append(1) or kernel(*args, **kwargs))
    monkeypatch.setattr(sdpa, "has_flash", lambda q: True)
    dtype, tolerance = (torch.float16, 4e-3) if DEVICE == "cuda" else (torch.float32, 2e-5)
    matches_the_formula(*case(pattern, 50, 0, True, dtype), pattern, tolerance)
    assert len(calls) == 1


@pytest.mark.parametrize("pattern", [Pattern(0.3), Pattern(0.3, 100)])
def test_nothing_is_length_by_length(pattern):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            out = function(*args, **kwargs or {})
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    qkv, segments = case(pattern, 2000, 0, True)
    with Largest() as largest:
        attention(*qkv, segments, pattern).sum().backward()
    assert largest.size == qkv[0].numel()
