"""The cache's room for further tokens. Its blocks are made small here, so that each test crosses several."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from transformers import DynamicCache

from hf_longctx.layers import growing
from hf_longctx.ops.attention import decode
from tests.flash import flash_kernel
from tests.helpers import DEVICE, EXTENDED, close, largest_allocation, logits, tiny, tokens
from tests.models.decoding.test_generation import generate, same
from tests.models.decoding.test_static_cache import STATIC, left_padding

ATTENDING = ["decoder", "hybrid", *EXTENDED]
FIXED_ROPE = [kind for kind in ATTENDING if kind not in ("dynamic", "longrope")]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(growing, "BLOCK", 5)
    monkeypatch.setattr(decode, "WORTH_A_KERNEL", 0)


def stepped(model, ids, cache):
    return torch.cat([logits(model, token, cache=cache) for token in ids.split(1, 1)], 1)


@pytest.mark.parametrize("head_dim", [6, 32], ids=["torch's kernels", "the CPU's kernel"])
@pytest.mark.parametrize("mode", [{}, {"prefill_chunk_size": 3}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("kind", ATTENDING)
def test_it_generates_what_no_cache_does(kind, mode, head_dim):
    model, ids, mask = tiny(kind, head_dim=head_dim), tokens(3, 25), left_padding(25, 0, 18, 24)
    wanted = generate(model, ids, 16, attention_mask=mask, use_cache=False, num_beams=mode.get("num_beams", 1))
    same(generate(model, ids, 16, attention_mask=mask, **mode), wanted)


@pytest.mark.skipif(DEVICE == "cuda", reason="test_static_cache.py runs the real kernel, in half precision")
@pytest.mark.parametrize("kind", FIXED_ROPE)
def test_the_flash_kernel_takes_keys_with_room(kind):
    model, ids, mask = tiny(kind), tokens(2, 25), left_padding(25, 0, 18)
    with flash_kernel():
        found = generate(model, ids, attention_mask=mask)
    same(found, generate(model, ids, attention_mask=mask, use_cache=False))


@pytest.mark.parametrize("kind", ["decoder", "sliding_window", "lm_infinite"])
def test_the_static_cache_takes_over_from_it(kind):
    model, ids, mask = tiny(kind, head_dim=32), tokens(2, 26), left_padding(26, 0, 18)
    found = generate(model, ids, attention_mask=mask, prefill_chunk_size=2, **STATIC)
    same(found, generate(model, ids, attention_mask=mask, use_cache=False))


@pytest.mark.parametrize("kind", FIXED_ROPE)
def test_padding_and_a_new_document_among_the_steps(kind):
    model, ids, cache = tiny(kind), tokens(2, 50), DynamicCache()
    mask = torch.ones_like(ids)
    mask[0, 16] = mask[0, 33] = 0
    positions = mask.cumsum(1) - 1
    positions[1, 19:] -= 19
    parts = zip(ids.split(2, 1), mask.split(2, 1), positions.split(2, 1))
    found = torch.cat([logits(model, *part, cache=cache) for part in parts], 1)
    close(found[mask == 1], logits(model, ids, mask, positions)[mask == 1])


def test_a_step_copies_no_keys_until_the_room_is_used_up():
    model, ids, cache = tiny(head_dim=64), tokens(1, 1000), DynamicCache()
    logits(model, ids, cache=cache)
    size, largest = cache.layers[0].keys.nbytes, []
    for _ in range(7):
        largest.append(largest_allocation(lambda: logits(model, ids[:, :1], cache=cache)))
    if DEVICE == "cpu":  # in float32, a GPU's attention copies the keys for each query head
        assert [n >= size for n in largest] == [True, False, False, False, False, True, False]
    assert cache.layers[0].keys.untyped_storage().nbytes() == size * 1010 // 1000


@pytest.mark.parametrize("kind", ["sliding_window", "lm_infinite"])
def test_a_window_holds_at_most_one_block_more(kind):
    model, cache = tiny(kind), DynamicCache()
    logits(model, tokens(1, 20), cache=cache)
    least, sizes = cache.layers[0].values, set()
    for token in tokens(1, 30).split(1, 1):
        logits(model, token, cache=cache)
        sizes.add(cache.layers[0].values.untyped_storage().nbytes() * least.shape[2] // least.nbytes)
    assert sizes == {least.shape[2], least.shape[2] + 5}


@pytest.mark.parametrize("kind", ATTENDING)
def test_beam_search_copies_the_whole_cache_only_once_and_spares_a_copy_of_its_prefix(kind, monkeypatch):
    model, ids, cache, copies = tiny(kind), tokens(2, 20), DynamicCache(), []
    stepped(model, ids[:, :17].repeat_interleave(4, 0), cache)
    kept, reorder = shallow(cache), DynamicCache.reorder_cache
    monkeypatch.setattr(DynamicCache, "reorder_cache", lambda *args: copies.append(reorder(*args)))
    wanted = generate(model, ids, 30, use_cache=False, num_beams=4)
    for own in (cache, kept):
        same(generate(model, ids, 30, cache=own, num_beams=4), wanted)
    assert len(copies) == 2


def shallow(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


@pytest.mark.parametrize("duplicate", [copy.deepcopy, shallow, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copies_go_their_own_ways(duplicate):
    model, prefix, cache = tiny(), tokens(1, 12), DynamicCache()
    stepped(model, prefix, cache)
    caches, endings = [duplicate(cache), cache], [tokens(1, 4, seed=seed) for seed in (1, 2)]
    for t in range(4):
        for cache, ending in zip(caches, endings):
            wanted = logits(model, torch.cat([prefix, ending[:, : t + 1]], 1))[:, -1:]
            close(logits(model, ending[:, t : t + 1], cache=cache), wanted)


def test_cropping_overwrites_no_keys_that_were_handed_out():
    model, ids, cache = tiny(), tokens(1, 12), DynamicCache()
    stepped(model, ids, cache)
    keys, before = cache.layers[0].keys, cache.layers[0].keys.clone()
    cache.crop(-3)
    other = torch.cat([ids[:, :9], tokens(1, 6, seed=1)], 1)
    close(stepped(model, other[:, 9:], cache), logits(model, other)[:, 9:])
    assert torch.equal(keys, before)


def test_steps_may_change_between_inference_mode_no_grad_and_gradients():
    model, ids, cache = tiny(), tokens(1, 12), DynamicCache()
    with torch.inference_mode():
        stepped(model, ids[:, :7], cache)
    stepped(model, ids[:, 7:9], cache)
    found = model(ids[:, 9:10], cache=cache).logits
    stepped(model, ids[:, 10:], cache)
    found.sum().backward()
    close(found, logits(model, ids)[:, 9:10])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_on_huge_pages_is_used_until_it_is_full(mode, dtype, monkeypatch):
    monkeypatch.setattr(growing, "HUGE", 0)
    with mode():
        whole = torch.randn(1, 1, 15, 3).to(dtype)
        joined, addresses = whole[:, :, :10], set()
        for token in whole[:, :, 10:].split(1, 2):
            joined = growing.append(joined, token)
            addresses.add(joined.data_ptr())
    assert torch.equal(joined, whole) and torch.equal(copy.deepcopy(joined), whole) and len(addresses) == 1


def test_the_room_goes_with_its_cache():
    cache = DynamicCache()
    stepped(tiny(), tokens(1, 12), cache)
    memory = weakref.ref(cache.layers[0].keys.untyped_storage())
    assert memory() is not None
    del cache
    gc.collect()
    assert memory() is None
