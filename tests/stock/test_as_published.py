"""What published checkpoints have beyond their family's default config, against plain transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hf_longctx as lc
from benchmarks import families
from benchmarks.families import DOCUMENTS, LONG, PACKED
from benchmarks.small_families import small_model
from hf_longctx.compat import CACHE
from tests.helpers import close, logits, tokenizer


def pair(family, **fields):
    theirs = small_model(family, **fields)
    return lc.from_checkpoint(theirs), theirs


def eager(model):
    plain = lc.to_stock(model)
    plain.set_attn_implementation("eager")
    return plain


@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text"])
def test_layers_that_share_keys(family):
    """With larger weights, Gemma 4's own gradients in float32 are 1e-4 away from those in float64."""
    model, theirs = pair(family, initializer_range=0.05)
    assert model.config.num_kv_shared_layers == 2
    for check in (families.check_passes, families.check_gradients, families.check_generation):
        check(model, theirs)
    alone = torch.cat([logits(theirs, document) for document in DOCUMENTS], 1)
    for kept in (1, 12, 100):
        found = logits(model, PACKED["input_ids"], position_ids=PACKED["position_ids"], logits_to_keep=kept)
        close(found, alone[:, -kept:])


@pytest.mark.parametrize(("method", "slowest"), [("yarn", 2), ("ntk", 2), ("linear", 2), ("dynamic", 1)])
def test_hunyuan_goes_on_from_the_base_that_alpha_gives_it(method, slowest):
    model, theirs = pair("hunyuan_v1_dense")
    slowing = theirs.model.rotary_emb.inv_freq / eager(lc.extend_context(model, 64, method)).model.rotary_emb.inv_freq
    assert (float(slowing.min()), float(slowing.max())) == pytest.approx((2 if method == "linear" else 1, slowest))


@pytest.mark.parametrize("family", ["longcat_flash", "deepseek_v3"])
def test_scores_that_rope_scales_follow_the_extension(family):
    model = lc.extend_context(pair(family)[0], 256)
    close(logits(model, LONG), logits(eager(model), LONG))


def test_ministral_3_keeps_the_fields_that_it_reads():
    model, theirs = pair("ministral3")
    close(logits(lc.extend_context(model, 32, "yarn", factor=2.0), LONG), logits(theirs, LONG))
    for method in ("linear", "ntk", "dynamic", "llama3"):
        close(logits(lc.extend_context(model, 128, method, factor=8), LONG), logits(eager(model), LONG))
        assert model.config.rope["original_max_position_embeddings"] == 16


@pytest.mark.parametrize(
    ("fault", "message"), [("fails", "short pass"), ("hidden base", "faster than in its training")]
)
def test_an_extension_that_the_family_cannot_use_is_refused_and_undone(fault, message, monkeypatch):
    rotary = transformers.models.olmo2.modeling_olmo2.Olmo2RotaryEmbedding
    build, compute = rotary.__init__, rotary.compute_default_rope_parameters

    def build_failing(self, config):
        build(self, config)
        self.attention_scaling = 1.0 if self.rope_type == "default" else None

    def compute_slower(*args, **options):
        return compute(*args, **options)[0] / 100, 1.0

    if fault == "fails":
        monkeypatch.setattr(rotary, "__init__", build_failing)
    else:
        monkeypatch.setattr(rotary, "compute_default_rope_parameters", staticmethod(compute_slower))
    model = pair("olmo2")[0]
    before = model.config.to_dict(), logits(model, LONG)
    with pytest.raises(lc.InputError, match=message):
        lc.extend_context(model, 128)
    assert model.config.rope_parameters == before[0]["rope_parameters"] and model.config.context_length == 32
    close(logits(model, LONG), before[1])


def test_a_window_in_every_layer_is_the_trained_length_and_is_lifted():
    model = lc.extend_context(pair("phi3", sliding_window=16)[0], 128)
    wanted = lc.extend_context(pair("phi3", max_position_embeddings=16)[0], 128)
    close(logits(model, LONG), logits(wanted, LONG))
    close(logits(eager(model), LONG), logits(wanted, LONG))
    assert model.config.length_limit == 128


def test_rope_that_only_windows_have_stays_as_it_is():
    model, theirs = pair("cohere2")
    close(logits(lc.extend_context(model, 128), LONG), logits(theirs, LONG))
    assert model.config.context_length == 128


@pytest.mark.parametrize(("family", "method"), [("olmo2", "longrope"), ("olmo2", "dynamic"), ("phi3", "abf")])
def test_generation_across_the_trained_length_is_the_same_with_and_without_the_cache(family, method):
    model = lc.extend_context(pair(family)[0], 128, method)
    mask = (torch.arange(30) >= torch.tensor([[0], [2]])).long()
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}

    def generated(ids, **more):
        return model.generate(ids, pad_token_id=0, **options | more)

    found, wanted = (generated(LONG[:, :30] * mask, attention_mask=mask, use_cache=on).logits for on in (True, False))
    close(torch.stack(found), torch.stack(wanted))
    prefix = generated(LONG[:, :20], max_new_tokens=1)[CACHE]
    close(generated(LONG, max_new_tokens=1, **{CACHE: prefix}).logits[0], generated(LONG, max_new_tokens=1).logits[0])


@pytest.mark.parametrize("method", ["longrope", "dynamic"])
def test_a_question_across_the_trained_length_gets_the_logits_that_it_gets_alone(method):
    model, last, found = lc.extend_context(pair("olmo2")[0], 128, method), [], []
    model.lm_head.register_forward_hook(lambda _, __, output: last.append(output[0, -1].clone()))
    for keep in (True, False):
        opened = lc.OpenText(model, tokenizer(), "Boats leave at six.", chat=False, keep=keep)
        opened.ask("When do the boats leave the pier?", max_new_tokens=1)
        found.append(last[-1])
    close(*found)


def test_gpt_oss_in_mxfp4_opens_trains_and_saves_plain_weights(tmp_path):
    small_model("gpt_oss", intermediate_size=32).save_pretrained(tmp_path)
    weights = {name: t.bfloat16() for name, t in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(0, 256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((count, outputs, inputs // 32), 121, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    unpacking = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "attn_implementation": "eager"}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **unpacking).float()

    model = lc.from_checkpoint(tmp_path, dtype="float32")
    families.check_passes(model, theirs)
    families.check_gradients(model, theirs)
    model.save_pretrained(tmp_path / "saved")
    close(logits(families.plain(tmp_path / "saved"), LONG), logits(theirs, LONG))
    close(logits(eager(model), LONG), logits(theirs, LONG))
