"""The model interface gives each kind of model's own results."""

import pytest
import torch
import transformers

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.models import features
from hf_longctx.models.decoder import Decoder
from tests.helpers import close, logits, stock, tiny, tiny_config, tokens


def adapted(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False))


MODELS = {
    "backbone": lambda: tiny("medley"),
    "capped stock class": lambda: lc.from_checkpoint(small_model("gemma2", final_logit_softcapping=2.0)),
    "adapter on the backbone": lambda: adapted(tiny()),
    "adapter on a stock class": lambda: adapted(lc.from_checkpoint(small_model("granite", logits_scaling=3.0))),
    "foreign": lambda: small_model("granite", logits_scaling=3.0),
}


@pytest.mark.parametrize("kind", MODELS)
def test_logits_logprobs_and_divergence_are_the_model_s_own(kind):
    decoder = Decoder(MODELS[kind]())
    ids, others = (tokens(2, 9, seed=seed).to(decoder.model.device) for seed in (0, 1))
    own, teacher = logits(decoder.model, ids), logits(decoder.model, others).log_softmax(2)
    hidden = decoder.hidden({"input_ids": ids, "labels": ids})
    close(decoder.logits(hidden), own)
    close(decoder.logprobs(hidden, others), own.log_softmax(2).gather(2, others[..., None])[..., 0])
    divergence = decoder.divergence(hidden, decoder.prediction(decoder.hidden({"input_ids": others})))
    close(divergence, (teacher.exp() * (teacher - own.log_softmax(2))).sum(2))
    assert divergence.requires_grad and decoder.context_length == 32


def test_mixers_are_found_by_layer():
    model, theirs = tiny("medley"), lc.from_checkpoint(small_model("olmo2"))
    assert Decoder(model).mixers() == {index: model.model.layers[index].mixer for index in (0, 2, 3)}
    assert Decoder(theirs).mixers() == {index: layer.self_attn for index, layer in enumerate(theirs.model.layers)}


def test_a_missing_feature_is_refused_by_name_from_a_model_or_its_config():
    theirs = small_model("olmo2")
    adopted = lc.from_checkpoint(theirs)
    assert Decoder(adapted(tiny())).supports("chunk_size") and Decoder(adopted).supports("packing")
    with pytest.raises(lc.InputError, match="chunk_size needs hf_longctx's own backbone, and olmo2"):
        features.require(adopted.config, "chunk_size")
    with pytest.raises(lc.InputError, match=r"OpenText cannot use a plain olmo2 model\. Convert it"):
        Decoder(theirs).require("prefix_cache", "OpenText")
    with pytest.raises(lc.InputError, match="packing needs a causal language model"):
        Decoder(transformers.AutoModelForSequenceClassification.from_config(tiny_config())).require("packing")
    assert features.context_length(tiny_config("mamba2")) is None


def test_the_probe_finds_a_model_that_joins_packed_documents():
    model = tiny().train()
    assert Decoder(stock("mamba")).leaks() and not Decoder(model).leaks() and model.training


def test_a_pass_can_begin_at_any_layer():
    backbone, recorded = Decoder(tiny("hybrid", embedding_multiplier=2.0)).backbone, []
    inputs = backbone.embed_tokens(tokens(1, 9))
    context = backbone.make_context(lc.segments.read_layout(inputs))
    whole = backbone.run_layers(inputs, context, recorded=recorded)[0]
    for first, given in enumerate(recorded):
        assert torch.equal(backbone.run_layers(given, context, first=first)[0], whole)
