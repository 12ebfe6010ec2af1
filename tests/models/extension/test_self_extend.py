import pytest
import torch

import hf_longctx as lc
from hf_longctx.ops.attention import tiled
from hf_longctx.ops.attention.op import attention
from hf_longctx.ops.attention.reference import Pattern, reference
from hf_longctx.segments import Segments
from tests.flash import flash_kernel
from tests.helpers import (
    DEVICE,
    close,
    gradients,
    largest_allocation,
    logits,
    same_gradients,
    stock,
    tiny,
    tiny_config,
    tokens,
)

TRAINED, NEAR, GROUP = 32, 7, 5


def extended(model):
    return lc.extend_context(model, 128, "self_extend", neighbor_window=NEAR, group_size=GROUP)


def dense_layer(layer, hidden, theta):
    """Self-Extend in float64, from the matrix of distances between each query and each key."""
    i, j = torch.meshgrid(*[torch.arange(hidden.shape[1], device=DEVICE)] * 2, indexing="ij")
    distance = torch.where((i < TRAINED) | (i - j < NEAR), i - j, i // GROUP + NEAR - NEAR // GROUP - j // GROUP)
    q, k, v = (p(hidden[0]).unflatten(1, (-1, layer.head_dim)) for p in (layer.q_proj, layer.k_proj, layer.v_proj))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    q, k = (torch.complex(*t.chunk(2, -1)) for t in (q, k))
    angles = distance[..., None] * theta ** -(torch.arange(q.shape[2], device=DEVICE).double() / q.shape[2])
    scores = torch.einsum("ihp,jhp,ijp->hij", q, k.conj(), torch.exp(1j * angles)).real / layer.head_dim**0.5
    weights = scores.masked_fill(j > i, -torch.inf).softmax(2)
    return layer.o_proj(torch.einsum("hij,jhd->ihd", weights, v).flatten(1))[None]


def test_logits_and_gradients_are_those_of_a_dense_formula():
    model, dense, ids = extended(tiny()), tiny().double(), tokens(1, 120)
    for block in dense.model.layers:
        block.mixer.forward = lambda hidden, *_, layer=block.mixer: (dense_layer(layer, hidden, 10_000.0), {})
    found, wanted = (m(ids, labels=ids, use_cache=False) for m in (model, dense))
    close(found.logits, wanted.logits)
    same_gradients(gradients(model, found.loss), gradients(dense, wanted.loss))
    assert (found.logits - logits(tiny(), ids)).abs().max() > 0.01


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "bamba"])
def test_the_trained_length_keeps_the_original_logits(family):
    model, ids = extended(lc.from_checkpoint(stock(family))), tokens(2, 90)
    wanted = logits(stock(family), ids[:, :TRAINED])
    close(logits(model, ids[:, :TRAINED]), wanted)
    close(logits(model, ids)[:, :TRAINED], wanted)


def compare_with_the_reference(dtype, tolerance):
    """Two rows with cached keys. One has a boundary, and both cross the trained length and several tiles."""
    length, cached = 600, 50
    starts = torch.zeros(2, length, dtype=torch.bool, device=DEVICE)
    starts[1, 90] = True
    segments = Segments(2, length, starts, past=torch.tensor([cached, 20], device=DEVICE))
    shapes = (2, 4, length, 32), (2, 2, cached + length, 32), (2, 2, cached + length, 16)
    given = [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_() for shape in shapes]
    exact, pattern = [t.detach().double().requires_grad_() for t in given], Pattern(0.25, neighbors=40, plain=70)
    found, wanted = attention(*given, segments, pattern), reference(*exact, segments, pattern)
    grad = torch.randn_like(found)
    close(found, wanted, tolerance)
    for ours, theirs in zip(torch.autograd.grad(found, given, grad), torch.autograd.grad(wanted, exact, grad.double())):
        close(ours, theirs, tolerance)


@pytest.mark.parametrize("fused", [True, False])
def test_attention_without_the_flash_kernel(fused, monkeypatch):
    if not fused:  # what float32 takes on a GPU
        monkeypatch.setattr(tiled, "_has_fused_kernel", lambda x: False)
    compare_with_the_reference(torch.float64, 1e-12)


def test_attention_on_the_flash_kernel():
    with flash_kernel():
        compare_with_the_reference(torch.float16, 4e-3)


def test_nothing_is_length_by_length():
    model, ids = lc.extend_context(tiny(num_hidden_layers=1), 4096, "self_extend").train(), tokens(1, 4096)
    assert largest_allocation(lambda: model(ids, labels=ids).loss.backward()) < 4 * 4096**2 / 2


def test_defaults_and_a_checkpoint_that_arrives_scaled():
    config = lc.extend_context(lc.LongCtxConfig(max_position_embeddings=2048), 8192, "self_extend")
    assert config.self_extend == {"neighbor_window": 512, "group_size": 8, "trained_length": 2048}
    scaled = tiny_config(rope_parameters={"rope_type": "linear", "factor": 2.0}, max_position_embeddings=64)
    lc.extend_context(scaled, 256, "self_extend")
    assert scaled.self_extend["trained_length"] == 64 and scaled.rope["factor"] == 2


def test_what_it_cannot_do_is_refused():
    model = extended(tiny())
    with pytest.raises(lc.InputError, match=r"no stock form.*--objective recall"):
        lc.to_stock(model)
    with pytest.raises(lc.InputError, match="static cache has no form"):
        model.generate(tokens(1, 5), max_new_tokens=2, cache_implementation="static")
    with pytest.raises(lc.InputError, match="reaches only 56"):
        lc.extend_context(tiny_config(), 128, "self_extend", group_size=2)
    with pytest.raises(lc.InputError, match="below the trained length"):
        lc.extend_context(tiny_config(), 128, "self_extend", neighbor_window=32)
    with pytest.raises(lc.InputError, match="window with sinks"):
        lc.extend_context(tiny_config(sliding_window=8, sink_tokens=2), 128, "self_extend")
