"""Each setting of `GenerationConfig` works as in stock transformers, or is refused."""

import pytest
import torch
from transformers import GenerationConfig, WatermarkingConfig

import hf_longctx as lc
from tests.helpers import close, stock, tokenizer, tokens

SAMPLE = {"do_sample": True}
AS_IN_STOCK = [
    {"max_new_tokens": None, "max_length": 15},
    {"eos_token_id": list(range(40)), "pad_token_id": 1, "min_length": 14},
    {"eos_token_id": list(range(40)), "min_new_tokens": 3, "exponential_decay_length_penalty": (4, 2.0)},
    {"max_time": 0.0},
    {"stop_strings": list("aeiourst")},
    {"token_healing": True},
    {"use_cache": False},
    {"cache_implementation": "dynamic", "cache_config": {}, "prefill_chunk_size": 5},
    {"cache_implementation": "static", "max_cache_len": 64, "disable_compile": True},
    {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0, "early_stopping": True, "eos_token_id": [5, 6]},
    SAMPLE | {"num_beams": 2},
    SAMPLE | {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "num_return_sequences": 2},
    SAMPLE | {"top_h": 0.9, "typical_p": 0.9, "epsilon_cutoff": 1e-3, "eta_cutoff": 1e-3},
    {"repetition_penalty": 1.5, "encoder_repetition_penalty": 1.2, "renormalize_logits": True},
    {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 1, "remove_invalid_values": True},
    {"bad_words_ids": [[7], [8, 9]], "suppress_tokens": [10], "begin_suppress_tokens": [11]},
    {"sequence_bias": [[[12], 3.0]], "forced_bos_token_id": 3, "forced_eos_token_id": 4},
    {"bos_token_id": 5, "decoder_start_token_id": 6},
    {"guidance_scale": 2.0},
    {"watermarking_config": WatermarkingConfig()},
    {"output_hidden_states": True, "output_logits": True},
    {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1},
    SAMPLE | {"assistant_early_exit": 1},
    SAMPLE | {"assistant_model": True, "num_assistant_tokens": 2, "num_assistant_tokens_schedule": "heuristic"},
    SAMPLE | {"assistant_model": True, "assistant_confidence_threshold": 0.01, "assistant_ensemble_weight": 0.5},
]
REFUSED = {  # by a word of the message
    "'paged'": {"cache_implementation": "paged"},
    "'quantized'": {"cache_implementation": "quantized"},
    "prefill_chunk_size": {"prefill_chunk_size": -1},
    "use_mtp": {"use_mtp": True},
    "speculation_type": {"speculation_type": "dflash"},
    "dola": {"dola_layers": "low"},
    "contrastive_search": {"penalty_alpha": 0.5, "top_k": 4},
    "group_beam_search": {"num_beam_groups": 2, "num_beams": 2, "diversity_penalty": 1.0},
    "constrained": {"force_words_ids": [[5]], "num_beams": 2},
    "constrained_beam_search": {"constraints": ["any"], "num_beams": 2},
}
OTHERS = {
    "compile_config": "tested with the static cache",
    "output_attentions": "tested below",
    "is_assistant": "set by transformers on an assistant",
    "assistant_lookbehind": "only cuts the text that an assistant with another tokenizer reads",
    "target_lookbehind": "the same",
    "continuous_batching_config": "needs the paged cache",
    "low_memory": "refused by transformers",
    "transformers_version": "no setting",
}
ALWAYS = {"max_new_tokens": 8, "pad_token_id": 0, "return_dict_in_generate": True, "output_scores": True}


def generated(convert, settings):
    model, ids, more = convert(stock("llama", eos_token_id=None)), tokens(1, 4).repeat(1, 3), {}
    if "assistant_model" in settings:
        more["assistant_model"] = convert(stock("llama", eos_token_id=None, num_hidden_layers=1))
    if settings.keys() & {"stop_strings", "token_healing"}:
        more["tokenizer"] = tokenizer()
        more["tokenizer"].bos_token = "<end>"
    torch.manual_seed(1)
    return model.generate(ids, attention_mask=torch.ones_like(ids), **ALWAYS | settings | more)


@pytest.mark.parametrize("settings", AS_IN_STOCK, ids="+".join)
def test_a_setting_works_as_in_stock(settings):
    found, wanted = generated(lc.from_checkpoint, settings), generated(lambda model: model, settings)
    assert found.keys() == wanted.keys() and torch.equal(found.sequences, wanted.sequences)
    close(*(torch.stack(out.scores).softmax(2) for out in (found, wanted)), 5e-5)
    if "output_hidden_states" in settings:
        close(*(torch.cat([torch.stack(step) for step in out.hidden_states], 2) for out in (found, wanted)), 5e-5)


@pytest.mark.parametrize("word", REFUSED)
def test_a_setting_is_refused(word):
    with pytest.raises(lc.InputError, match=word):
        generated(lc.from_checkpoint, REFUSED[word])


def test_attentions_are_left_out_with_a_notice(caplog):
    assert not any(generated(lc.from_checkpoint, {"output_attentions": True}).attentions)
    assert "output_attentions is ignored" in caplog.text


def test_every_setting_is_classified():
    classified = {name for settings in (*AS_IN_STOCK, *REFUSED.values(), OTHERS, ALWAYS) for name in settings}
    assert {name for name in vars(GenerationConfig()) if not name.startswith("_")} - classified == set()
