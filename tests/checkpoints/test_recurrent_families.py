"""The families with experts or with mixers other than Mamba, each against stock transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.checkpoints.exporting.rewrite import rewrite
from tests.helpers import DEVICE, STOCK, close, gradients, jitter, logits, same_gradients, stock, tiny, tokens

CASES = {
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "qwen3_next": {},
    "jamba": {"num_experts": 4, "intermediate_size": 12},
    "granitemoehybrid": {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 12},
    "nemotron_h": {},
    "falcon_h1": {},
    "falcon_mamba": {},
    "lfm2": {},
}
BALANCED = ["qwen3_5_moe_text", "qwen3_next", "jamba", "granitemoehybrid"]


def pair(family, **fields):
    source = stock(family, **CASES[family] | fields)
    for name, parameter in source.named_parameters():
        if name.endswith("A_log"):  # stock's new states fade within a token or two, which would hide a leak
            parameter.data -= 4
    return source, lc.from_checkpoint(source)


def stepped(model, **batch):
    """The loss, after a step of gradient descent at a rate of 1 has been taken."""
    loss = model(**batch).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return loss


def same_update(source, model, **batch):
    before = {name: t.clone() for name, t in source.state_dict().items()}
    close(stepped(model, **batch), stepped(source, **batch))
    found, wanted = (
        {name: t - before[name] for name, t in m.state_dict().items()} for m in (lc.to_stock(model), source)
    )
    same_gradients(found, wanted, 1e-3)  # each is the difference of two rounded weights


@pytest.mark.parametrize("family", CASES)
def test_the_loss_and_every_weights_update_are_stocks(family):
    same_update(*pair(family), input_ids=tokens(2, 45), labels=tokens(2, 45))


@pytest.mark.parametrize("family", BALANCED)
def test_the_balancing_loss_is_stocks_and_leaves_out_padding(family):
    if family == "granitemoehybrid" and transformers.__version__.startswith("5.17"):
        pytest.skip("this version's Granite fails when it is asked for the loss")
    source, model = pair(family, output_router_logits=True, router_aux_loss_coef=3.0)
    ids, real = tokens(2, 20), torch.arange(20, device=DEVICE) < torch.tensor([[20], [6]], device=DEVICE)
    batch = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}
    assert model(**batch).loss > model(**batch, balance_experts=False).loss + 3
    same_update(source, model, **batch)


@pytest.mark.parametrize("family", CASES)
def test_packed_documents_get_what_they_get_alone(family):
    (source, model), sizes = pair(family), [1, 35, 2, 9]
    documents = tokens(1, 47).split(sizes, 1)
    batch = {name: t.to(DEVICE) for name, t in lc.PackingCollator()([{"input_ids": d[0]} for d in documents]).items()}
    close(logits(model, **batch), torch.cat([logits(source, document) for document in documents], 1), 1e-4)
    alone = sum(model(d, labels=d, num_items_in_batch=47 - len(sizes)).loss for d in documents)
    same_gradients(gradients(model, model(**batch).loss), gradients(model, alone))


@pytest.mark.parametrize("family", CASES)
def test_it_generates_as_stock_does(family):
    source, model = pair(family)
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    wanted = source.generate(tokens(2, 9), use_cache=False, **options)  # in 5.17, Falcon-H1's cache changes its tokens
    for cache in (None, "static"):
        assert torch.equal(model.generate(tokens(2, 9), cache_implementation=cache, **options), wanted)


@pytest.mark.parametrize("family", CASES)
def test_a_folder_goes_in_and_out_with_the_same_tensors(family, tmp_path):
    source = stock(family, **CASES[family])
    source.save_pretrained(tmp_path / "source")
    rewrite(str(tmp_path / "source"), tmp_path / "out", stock=True)
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("source", "out"))
    assert before.keys() == after.keys() and all(torch.equal(after[name], t) for name, t in before.items())
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").to(DEVICE)
    close(logits(exported, tokens(1, 45)), logits(source, tokens(1, 45)))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("falcon_h1", {"mamba_rms_norm": False, "ssm_multipliers": None}),
        ("falcon_h1", {"mamba_norm_before_gate": True, "mamba_n_groups": 2, "head_dim": 10}),
        ("falcon_mamba", {"expand": 16, "intermediate_size": 72}),  # as in the published config
        ("nemotron_h", {"hybrid_override_pattern": "--M*E", "moe_latent_size": 8, "mlp_bias": True}),
        ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": True}),
        ("qwen3_next", {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": True}),
    ],
)
def test_other_forms(family, fields):
    (source, model), ids = pair(family, **fields), tokens(1, 20)
    wanted, cache = logits(source, ids, use_cache=False), transformers.DynamicCache()
    close(torch.cat([logits(model, part, cache=cache) for part in ids.split([18, 1, 1], 1)], 1), wanted)
    close(logits(lc.to_stock(model), ids, use_cache=False), wanted)


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
@pytest.mark.parametrize("family", ["jamba", "granitemoehybrid"])
def test_an_adapter_on_the_experts_works_on_the_stock_base(family, tmp_path):
    from tests.checkpoints.test_adapters import as_if_trained, with_peft

    stock(family, **CASES[family]).save_pretrained(base := tmp_path / "base")
    model, ids = as_if_trained(lc.add_lora(lc.from_checkpoint(base).to(DEVICE), 2)), tokens(1, 20)
    model.save_pretrained(adapter := tmp_path / "adapter")
    for other in (with_peft(AutoModelForCausalLM.from_pretrained(base), adapter), lc.from_checkpoint(adapter)):
        close(logits(other.to(DEVICE), ids), logits(model, ids), 1e-4)


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, caplog):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 36}
    rope = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    text = STOCK["qwen3_5_text"] | {"rope_parameters": rope}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=True)
    source = jitter(transformers.Qwen3_5ForConditionalGeneration(config)).to(DEVICE)
    source.save_pretrained(tmp_path)
    weights = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {"mtp.fc.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    for model in (lc.from_checkpoint(tmp_path).to(DEVICE), lc.from_checkpoint(source)):
        close(logits(model, tokens(1, 20)), logits(source, tokens(1, 20)))
        assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "left out: mtp.*, model.visual.*" in caplog.text


def test_a_missing_expert_is_named(tmp_path):
    stock("jamba", num_experts=4).save_pretrained(tmp_path)
    weights = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    del weights["model.layers.1.feed_forward.experts.2.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(lc.InputError, match=r"lacks the weights .*experts\.2\.up_proj"):
        lc.from_checkpoint(tmp_path)


def test_half_precision_rounds_neither_a_norms_offset_nor_a_routers_bias(tmp_path):
    source = stock("nemotron_h")
    source.save_pretrained(tmp_path)
    bias = lc.from_checkpoint(tmp_path, dtype=torch.bfloat16).model.layers[3].mlp.router.choice_bias
    assert torch.equal(bias, source.model.layers[3].mixer.gate.e_score_correction_bias.cpu())
    source, x = stock("qwen3_5_text").bfloat16(), torch.randn(1, 9, 36, device=DEVICE).bfloat16()
    assert (lc.from_checkpoint(source).model.norm(x)[0] == source.model.norm(x)).float().mean() > 0.99


def test_nemotrons_layers_are_stated_for_older_readers(tmp_path):
    stock("nemotron_h").save_pretrained(tmp_path / "source")
    rewrite(str(tmp_path / "source"), tmp_path / "out", stock=True)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["hybrid_override_pattern"], config["num_hidden_layers"]) == ("M-*EME", 6)


def test_experts_are_not_lost_in_an_export():
    with pytest.raises(lc.InputError, match="layers with experts"):
        lc.to_stock(tiny(num_experts=3))


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16 weights", "autocast"])
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h", "falcon_h1", "falcon_mamba", "lfm2"])
def test_half_precision_trains_and_decodes(family, autocast):
    exact, ids = pair(family)[1], tokens(2, 40)
    model = pair(family)[1].to(torch.float32 if autocast else torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = model(ids, labels=ids).loss
        assert model.generate(ids, max_new_tokens=3, eos_token_id=None).shape == (2, 43)
    close(loss, exact(ids, labels=ids).loss, 3e-2)
    assert all(grad.isfinite().all() for grad in gradients(model, loss).values())


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "falcon_h1"])
def test_the_commands_extend_train_and_export_it(family, cli):
    stock(family, eos_token_id=0, bos_token_id=None).save_pretrained("source")
    extension = "--max_length 64 --method yarn --eval_documents 0"
    cli(f"train --model source --tokenizer llama --data texts {extension} --max_steps 2 --output_dir out")
    cli("export out plain")
    exported, ids = AutoModelForCausalLM.from_pretrained("plain"), tokens(1, 64).cpu()
    assert exported.config.rope_parameters["rope_type"] == "yarn"
    close(logits(exported, ids), logits(lc.from_checkpoint("out"), ids), 1e-4)
    assert not torch.allclose(exported.lm_head.weight, lc.from_checkpoint("source").lm_head.weight)
