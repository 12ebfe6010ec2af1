"""Attention on the flash kernel, at a real head size. Without a GPU, a stand-in takes the kernel's place."""

import pytest
import torch

from hf_longctx.ops.attention import flash, op
from hf_longctx.ops.attention.decode import decode_in_place
from hf_longctx.ops.attention.merged import merged
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern, reference
from hf_longctx.segments import Segments
from tests.flash import Calls, flash_kernel
from tests.helpers import DEVICE, close

PATTERNS = [Pattern(0.125), Pattern(0.125, 70), Pattern(0.125, 70, 4)]
SELF_EXTEND = Pattern(0.125, neighbors=30, plain=80)
# A few roundings of each dtype. The stand-in takes float32, which would show the smallest slip.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3} if DEVICE == "cuda" else {torch.float32: 2e-5}
DTYPE = list(TOLERANCES)[-1]


@pytest.fixture(autouse=True)
def _flash():
    with flash_kernel():
        yield


def case(pattern, length, cached, layout, dtype=DTYPE, kv_heads=2):
    """Laid out as the layer's are: tokens first, unless they come out of a cache."""
    width = 128 if pattern.sinks or pattern.neighbors else 64
    shapes = [(3, length, 4, width), (3, cached + length, kv_heads, width), (3, cached + length, kv_heads, 64)]
    q, k, v = (torch.randn(shape, device=DEVICE, dtype=dtype).transpose(1, 2) for shape in shapes)
    if cached:
        k, v = k.contiguous(), v.contiguous()
    starts = past = None
    if layout == "packed":
        starts = torch.rand(3, length, device=DEVICE) < 0.01
        starts[2, :2] = True
    if layout != "whole" and cached:
        past = torch.tensor([cached + 5, 71, 0], device=DEVICE)
    return [t.requires_grad_() for t in (q, k, v)], Segments(3, length, starts, past=past)


def matches_the_formula(qkv, segments, pattern, attend=attention):
    exact, tolerance = [t.detach().double().requires_grad_() for t in qkv], TOLERANCES[qkv[0].dtype]
    found, wanted = attend(*qkv, segments, pattern), reference(*exact, segments, pattern)
    close(found, wanted, tolerance)
    grad = torch.randn_like(found)
    for pair in zip(torch.autograd.grad(found, qkv, grad), torch.autograd.grad(wanted, exact, grad.double())):
        close(*pair, tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("layout", ["whole", "padded", "packed"])
@pytest.mark.parametrize(("length", "cached"), [(300, 0), (72, 0), (150, 201), (2, 71), (1, 201)])
@pytest.mark.parametrize("pattern", [*PATTERNS, SELF_EXTEND])
def test_against_the_full_matrix(pattern, length, cached, layout, dtype):
    matches_the_formula(*case(pattern, length, cached, layout, dtype), pattern)


@pytest.mark.parametrize("kv_heads", [1, 4])
@pytest.mark.parametrize("pattern", [Pattern(0.1, 1, 1), Pattern(0.1, 5, 140), Pattern(0.1, 200, 3)])
def test_extreme_windows_sinks_and_groups(pattern, kv_heads):
    matches_the_formula(*case(pattern, 170, 90, "packed", kv_heads=kv_heads), pattern)


@torch.no_grad()
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("layout", ["whole", "padded"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_decoding_neither_masks_nor_copies_the_keys(pattern, layout, kv_heads, dtype):
    """3,000 keys are enough for the kernel to split them."""
    qkv, segments = case(pattern, 1, 3000, layout, dtype, kv_heads)
    with Calls() as calls:
        found = attention(*qkv, segments, pattern)
    close(found, reference(*(t.double() for t in qkv), segments, pattern), TOLERANCES[dtype])
    launches = [name for name in calls.names if "attention" in name]
    assert set(launches) <= {"_flash_attention_forward", "attention_step"} and len(launches) == 1 + bool(pattern.sinks)
    assert calls.largest <= qkv[1].numel()


@torch.no_grad()
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("pattern", [Pattern(0.125), Pattern(0.125, 7), Pattern(0.125, 7, 3)])
def test_decoding_in_place(pattern, compiled):
    torch.compiler.reset()
    step = torch.compile(decode_in_place, fullgraph=True, backend="aot_eager") if compiled else decode_in_place
    (q, k, v), _ = case(pattern, 30, 0, "whole")
    starts = torch.zeros(3, 30, dtype=torch.bool, device=DEVICE)
    starts[1, 4] = starts[2, 18] = True
    slots = 1000 if pattern.window is None else pattern.window + pattern.sinks
    keys, values = (t.new_zeros(3, 2, slots, t.shape[3]) for t in (k, v))
    found, past = [], torch.zeros(3, dtype=torch.long, device=DEVICE)
    for *token, start in zip(q.split(1, 2), k.split(1, 2), v.split(1, 2), starts.split(1, 1)):
        found.append(step(*token, keys, values, Segments(3, 1, start, past=past), pattern))
        past = past * ~start[:, 0] + 1
    wanted = reference(q.double(), k.double(), v.double(), Segments(3, 30, starts), pattern)
    close(torch.cat(found, 2), wanted, TOLERANCES[DTYPE])


@pytest.mark.parametrize(("pattern", "launches"), list(zip([*PATTERNS, SELF_EXTEND], [1, 1, 3, 3])))
def test_launches_do_not_grow_with_the_documents(pattern, launches, monkeypatch):
    calls, forward = [], flash.forward
    monkeypatch.setattr(flash, "forward", lambda *args: calls.append(args[1].shape[1]) or forward(*args))
    qkv, segments = case(pattern, 400, 100, "packed")
    attention(*qkv, segments, pattern)
    assert calls == [2] * launches  # each with the two key heads as they are


def test_only_large_plain_rows_are_left_to_torchs_choice(monkeypatch):
    monkeypatch.setattr(op, "WORTH_A_PLAN", 3 * 4 * 200**2 * 64)
    for length, cached, chosen in [(199, 0, False), (200, 0, True), (200, 50, False)]:
        qkv, segments = case(PATTERNS[0], length, cached, "whole")
        with Calls() as calls:
            attention(*qkv, segments, PATTERNS[0])
        assert any("scaled_dot_product" in name for name in calls.names) == chosen
        matches_the_formula(qkv, segments, PATTERNS[0])


@pytest.mark.parametrize("layout", ["whole", "packed"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_it_compiles_as_one_graph(pattern, layout):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    matches_the_formula(*case(pattern, 150, 0, layout), pattern, compiled)


def test_the_ops_describe_their_outputs_truly():
    qkv, segments = case(PATTERNS[2], 90, 20, "packed")
    args = *qkv, segments.starts, segments.past, 0.125, [70, 4, 0, 0]
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    assert set(torch.library.opcheck(merged, args, test_utils=checks).values()) == {"SUCCESS"}
