import copy

import pytest
import torch
import transformers
from transformers import DynamicCache

import hf_longctx as lc
from tests.helpers import DEVICE, EVERY_KIND, KINDS, close, logits, stock, tiny, tokenizer, tokens

FIXED_ROPE = [kind for kind in EVERY_KIND if kind != "dynamic"]


def generate(model, ids, count=14, **kwargs):
    """The new tokens and their logits. A prompt of 25 crosses the trained length of 32 on the way."""
    kwargs = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "max_new_tokens": count} | kwargs
    out = model.generate(ids, return_dict_in_generate=True, output_logits=True, **kwargs)
    return out.sequences[:, -count:], torch.stack(out.logits, 1)


def same(found, wanted):
    assert torch.equal(found[0], wanted[0])
    close(found[1], wanted[1], 5e-5)


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_pieces_through_the_cache_equal_one_pass(kind, name):
    model, ids = tiny(kind), tokens(2, 100)
    cache, end = DynamicCache(config=model.config), 0
    for piece in ids.split([37, 1, 2, 60], 1):
        end += piece.shape[1]
        close(logits(model, piece, **{name: cache}), logits(model, ids[:, :end])[:, -piece.shape[1] :])
    assert cache.get_seq_length() == 100


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_flow_through_the_cache(kind):
    model, ids, cache = tiny(kind), tokens(1, 20), DynamicCache()
    weight = model.get_input_embeddings().weight
    pieces = [model(piece, cache=cache).logits for piece in ids.split([13, 1, 6], 1)]
    found = torch.autograd.grad(pieces[-1].square().sum(), weight)[0]
    close(found, torch.autograd.grad(model(ids).logits[:, -6:].square().sum(), weight)[0])


@pytest.mark.parametrize("kind", FIXED_ROPE)
def test_greedy_decoding_follows_the_plain_forward_pass(kind):
    model, ids = tiny(kind), tokens(1, 25)
    new, scores = generate(model, ids)
    whole = torch.cat([ids, new], 1)
    close(scores, torch.stack([logits(model, whole[:, : 25 + i])[:, -1] for i in range(14)], 1), 5e-5)


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("mode", [{}, {"do_sample": True}, {"num_beams": 3, "num_return_sequences": 2}], ids=str)
def test_the_cache_changes_nothing(kind, mode):
    model, ids, results = tiny(kind), tokens(2, 25), []
    mask = (torch.arange(25, device=DEVICE) >= torch.tensor([[0], [5]], device=DEVICE)).long()
    for use_cache in (True, False):
        torch.manual_seed(0)
        results.append(generate(model, ids, 26, attention_mask=mask, use_cache=use_cache, **mode))
    same(*results)


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("chunk", [None, 7])
def test_a_padded_batch_gives_each_prompts_own_text(kind, chunk):
    model, ids, padding = tiny(kind), tokens(3, 40), [0, 15, 39]
    mask = (torch.arange(40) >= torch.tensor(padding)[:, None]).long().to(DEVICE)
    new, scores = generate(model, ids, attention_mask=mask, prefill_chunk_size=chunk)
    for row, pad in enumerate(padding):
        same((new[row : row + 1], scores[row : row + 1]), generate(model, ids[row : row + 1, pad:]))


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("chunk", [None, 6])
def test_a_prefix_cache_can_be_reused(kind, chunk):
    model, prefix = tiny(kind), tokens(1, 20)
    with torch.no_grad():
        cache = model(prefix).past_key_values
    for seed, name in enumerate(["cache", "past_key_values"], 1):
        ids = torch.cat([prefix, tokens(1, 15, seed=seed)], 1)
        same(generate(model, ids, prefill_chunk_size=chunk, **{name: copy.deepcopy(cache)}), generate(model, ids))
    cache.batch_repeat_interleave(2)
    ids = torch.cat([prefix.expand(2, -1), tokens(2, 3)], 1)
    same(generate(model, ids, cache=cache), generate(model, ids))


@pytest.mark.parametrize("kind", ["hybrid", "longrope"])
def test_prompts_as_embeddings(kind):
    model, ids = tiny(kind), tokens(1, 25)
    embeds = model.get_input_embeddings()(ids)
    found = model.generate(inputs_embeds=embeds, max_new_tokens=14, prefill_chunk_size=8)
    assert torch.equal(found, generate(model, ids)[0])


@pytest.mark.parametrize(("kind", "refills"), [("longrope", 1), ("dynamic", 3)])
def test_the_cache_is_refilled_only_when_the_frequencies_change(kind, refills):
    model, lengths = tiny(kind), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    generate(model, tokens(1, 25), 50)
    assert sum(length > 1 for length in lengths[1:]) == refills
    lengths.clear()
    generate(model, tokens(1, 100), 1, prefill_chunk_size=10)
    assert lengths == [10] * 10


@pytest.mark.parametrize("kind", ["mamba1", "mamba2", "sliding_window", "lm_infinite"])
def test_the_cache_stops_growing(kind):
    model, cache, sizes = tiny(kind), DynamicCache(), []
    for piece in tokens(1, 300).split([50, 200, 49, 1], 1):
        logits(model, piece, cache=cache)
        sizes.append(sum(t.untyped_storage().nbytes() for layer in cache.layers for t in layer.state.values()))
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("family", ["llama", "mistral", "mamba", "bamba"])
def test_stock_models_generate_the_same(family):
    source, ids = stock(family, eos_token_id=None), tokens(1, 25)
    same(generate(lc.from_checkpoint(source), ids), generate(source, ids))


def test_assisted_decoding_on_a_plain_decoder():
    model, ids = tiny(), tokens(1, 6).repeat(1, 4)
    wanted = generate(model, ids)[0]
    assert torch.equal(generate(model, ids, prompt_lookup_num_tokens=3)[0], wanted)
    assert torch.equal(generate(model, ids, assistant_model=tiny(num_hidden_layers=1))[0], wanted)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("hybrid", {"prompt_lookup_num_tokens": 3}, "a recurrent state"),
        ("lm_infinite", {"prompt_lookup_num_tokens": 3}, "a sliding window"),
        ("dynamic", {"prompt_lookup_num_tokens": 3}, "depends on length"),
        ("mamba2", {"cache_implementation": "offloaded"}, "'offloaded' is not supported"),
        ("longrope", {"cache_implementation": "static"}, "'longrope' changes them"),
        ("dynamic", {"cache_implementation": "static"}, "'dynamic' changes them"),
        ("decoder", {"cache_implementation": "static", "prompt_lookup_num_tokens": 3}, "a static cache"),
        ("decoder", {"prefill_chunk_size": 4, "use_cache": False}, "needs use_cache"),
    ],
)
def test_what_cannot_work_is_refused(kind, options, message):
    with pytest.raises(lc.InputError, match=message):
        generate(tiny(kind), tokens(1, 10), **options)


def test_caches_that_do_not_fit_are_refused():
    model, ids = tiny("mamba1"), tokens(1, 10)
    cache = model(ids).past_key_values
    with pytest.raises(lc.InputError, match="cannot be rolled back"):
        cache.crop(-2)
    with pytest.raises(lc.InputError, match="at least one more"):
        generate(model, ids, cache=cache)
    with pytest.raises(lc.InputError, match="another model"):
        tiny()(ids, cache=stock("llama")(ids).past_key_values)
    with pytest.raises(lc.InputError, match="a recurrent state"):
        generate(tiny(), ids, assistant_model=model)
    cache.reset()
    close(logits(model, ids, cache=cache), logits(model, ids))


@pytest.mark.parametrize("kind", ["decoder", "hybrid"])
def test_pipeline_and_streaming(kind):
    model, words = tiny(kind), tokenizer()
    ids = words("Call me", return_tensors="pt").input_ids.to(DEVICE)
    wanted = words.decode(generate(model, ids, 8)[0][0])
    pipeline = transformers.pipeline("text-generation", model, tokenizer=words, device=DEVICE)
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "return_full_text": False,
        "clean_up_tokenization_spaces": False,
    }
    assert pipeline("Call me", **options)[0]["generated_text"] == wanted
    streamer = transformers.TextIteratorStreamer(words, skip_prompt=True)
    generate(model, ids, 8, streamer=streamer)
    assert "".join(streamer) == wanted


@pytest.mark.parametrize("fields", [{}, {"mamba_conv_bias": False, "mamba_conv_kernel": 1, "mamba1_state_size": 19}])
@pytest.mark.parametrize("kind", ["mamba1", "mamba2"])
def test_decoding_steps_equal_one_pass_in_float64(kind, fields):
    model, ids = tiny(kind, mamba1_inner_norms=not fields, mamba2_dt_max=0.3, **fields), tokens(3, 12)
    cache = DynamicCache()
    found = torch.cat([logits(model, ids[:, t : t + 1], cache=cache) for t in range(12)], 1)
    close(found, logits(model.double(), ids))
    with pytest.raises(ValueError, match=r"does not fit|state must be"):
        logits(tiny(kind, **fields | {"mamba1_state_size": 3, "mamba2_head_dim": 6}), ids[:, :1], cache=cache)
