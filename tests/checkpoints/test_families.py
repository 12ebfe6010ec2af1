import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from tests.helpers import DEVICE, STOCK, close, gradients, logits, python, stock, tiny, tokens

WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["hf_longctx"] = None
from transformers import AutoModelForCausalLM
for folder in sys.argv[1:]:
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    torch.save(model(torch.arange(3, 48)[None]).logits, folder + ".pt")
"""


@pytest.mark.parametrize("family", STOCK)
def test_logits_and_gradients_equal_the_sources(family, tmp_path):
    source, ids = stock(family), tokens(2, 45)
    source.generation_config.repetition_penalty = 1.3
    source.save_pretrained(tmp_path / "source", max_shard_size="20KB")
    for model in (lc.from_checkpoint(source), lc.from_checkpoint(tmp_path / "source").to(DEVICE)):
        close(logits(model, ids), logits(source, ids))
        assert model.generation_config.repetition_penalty == 1.3
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == source.config.tie_word_embeddings
    found, wanted = (gradients(m, m(ids, labels=ids).loss) for m in (model, source))
    close(next(iter(found.values())), next(iter(wanted.values())), 1e-4)  # the embedding's passed through every layer
    model.save_pretrained(tmp_path / "ours")
    close(logits(lc.from_checkpoint(tmp_path / "ours").to(DEVICE), ids), logits(source, ids))


@pytest.mark.slow
def test_exported_folders_load_without_this_package(tmp_path):
    wanted = {}
    for family in STOCK:
        source = stock(family).cpu()
        wanted[family] = logits(source, torch.arange(3, 48)[None])
        lc.from_checkpoint(source).save_pretrained(tmp_path / "ours")
        exported = lc.to_stock(AutoModelForCausalLM.from_pretrained(tmp_path / "ours"))
        assert type(exported) is type(source)
        exported.save_pretrained(tmp_path / family)
        assert "longctx" not in (tmp_path / family / "config.json").read_text()
    python(WITHOUT_THE_PACKAGE, *(tmp_path / family for family in STOCK))
    for family in STOCK:
        close(torch.load(tmp_path / f"{family}.pt"), wanted[family])


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("granitemoehybrid", {"position_embedding_type": "rope"}),
        ("qwen2", {"use_sliding_window": False}),
        ("jamba", {"attn_layer_period": 8, "attn_layer_offset": 2}),
        ("mamba", {"use_conv_bias": False, "tie_word_embeddings": False, "residual_in_fp32": False}),
    ],
)
def test_other_forms(family, fields):
    source, ids = stock(family, **fields), tokens(1, 45)
    model = lc.from_checkpoint(source)
    close(logits(model, ids), logits(source, ids))
    close(logits(lc.to_stock(model), ids), logits(source, ids))


@pytest.mark.parametrize("family", ["mamba2", "bamba", "granitemoehybrid"])
def test_the_gated_norm_goes_by_group(family):
    source, ids = stock(family, **{"n_groups" if family == "mamba2" else "mamba_n_groups": 3}), tokens(1, 45)
    model = lc.from_checkpoint(source)
    if not any(hasattr(module, "group_size") for module in source.modules()):
        # transformers 5.17 normalises the whole width in its torch path, unlike its kernels and later versions.
        def by_group(norm, args, _):
            gated = (args[0] * torch.nn.functional.silu(args[1])).unflatten(-1, (3, -1))
            return torch.rms_norm(gated, gated.shape[-1:], eps=norm.variance_epsilon).flatten(-2) * norm.weight

        for module in source.modules():
            if "Gated" in type(module).__name__:
                module.register_forward_hook(by_group)
    close(logits(model, ids), logits(source, ids))


def test_dtype_and_placement(tmp_path):
    stock("qwen3").bfloat16().save_pretrained(tmp_path)
    model = lc.from_checkpoint(tmp_path, dtype="auto")
    assert model.dtype == lc.to_stock(model).dtype == torch.bfloat16
    model = lc.from_checkpoint(tmp_path)
    assert model.dtype == torch.float32
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "disk", "lm_head": "cpu"}
    offloaded = lc.from_checkpoint(tmp_path, dtype=torch.float32, device_map=places, offload_folder=tmp_path / "disk")
    assert offloaded.model.norm.weight.is_meta
    close(logits(offloaded, tokens(1, 9).cpu()), logits(model, tokens(1, 9).cpu()))


def test_a_loaded_source_is_left_alone_unless_shared():
    source = stock("llama")
    address = source.model.norm.weight.data_ptr()
    assert lc.from_checkpoint(source).model.norm.weight.data_ptr() != address
    assert lc.to_stock(lc.from_checkpoint(source, copy=False), copy=False).model.norm.weight.data_ptr() == address
    lc.extend_context(lc.from_checkpoint(source), 64)
    assert source.config.rope_parameters["rope_type"] == "default"


def test_an_older_config_and_a_checkpoint_without_a_head(tmp_path):
    scaling = {"type": "linear", "factor": 2.0}
    source = stock("llama", rope_scaling=dict(scaling), tie_word_embeddings=True)
    source.model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_theta": 500, "rope_scaling": scaling}))
    close(logits(lc.from_checkpoint(tmp_path).to(DEVICE), tokens(1, 45)), logits(source, tokens(1, 45)))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda w: w.pop("model.norm.weight"), "lacks the weights model.norm.weight"),
        (lambda w: w.update({"model.extra": torch.ones(1)}), "left over the weights model.extra"),
        (lambda w: w.update({"model.norm.weight": torch.ones(5)}), r"model.norm.weight is \(5,\)"),
    ],
)
def test_weights_that_do_not_fit_are_named(damage, message, tmp_path):
    stock("llama").save_pretrained(tmp_path)
    weights = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    damage(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(lc.InputError, match=message):
        lc.from_checkpoint(tmp_path)


def test_unreadable_files_are_named(tmp_path):
    with pytest.raises(lc.InputError, match="no folder"):
        lc.from_checkpoint(tmp_path / "absent")
    with pytest.raises(lc.InputError, match=r"no config\.json"):
        lc.from_checkpoint(tmp_path)
    stock("llama").config.save_pretrained(tmp_path)
    with pytest.raises(lc.InputError, match="has no weights"):
        lc.from_checkpoint(tmp_path)
    torch.save({"model.norm.weight": pickle.PickleError()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(lc.InputError, match="more than tensors"):
        lc.from_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(lc.InputError, match="damaged"):
        lc.from_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("gpt2", {}, "'gpt2' is not supported"),
        ("nemotron_h", {"n_group": 2}, "routing among groups"),
        ("falcon_h1", {"projectors_bias": True}, "a bias on only one"),
        ("mamba", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "stored quantisation"),
    ],
)
def test_unsupported_checkpoints_are_named(family, fields, message, tmp_path):
    transformers.AutoConfig.for_model(family, **fields).save_pretrained(tmp_path)
    with pytest.raises(lc.InputError, match=message):
        lc.from_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("kind", "fields", "family"),
    [
        ("decoder", {}, "llama"),
        ("decoder", {"qk_norm": True}, "qwen3"),
        ("sliding_window", {}, "mistral"),
        ("mamba1", {}, "mamba"),
        ("mamba2", {"mamba2_groups": 1}, "mamba2"),
        ("decoder", {"mixers": ["mamba2", "attention"], "mamba2_groups": 1}, "granitemoehybrid"),
        ("decoder", {"mixers": ["mamba1", "attention"], "mamba1_inner_norms": True, "use_rope": False}, "jamba"),
        ("decoder", {"mixers": ["short_conv", "attention"], "qk_norm": True}, "lfm2"),
    ],
)
def test_a_new_model_exports_to_a_family_that_fits(kind, fields, family):
    model = tiny(kind, **fields)
    exported = lc.to_stock(model)
    assert exported.config.model_type == family
    close(logits(exported, tokens(1, 45)), logits(model, tokens(1, 45)))


def test_a_feature_without_a_stock_form_is_named():
    with pytest.raises(lc.InputError, match=r"llama has no form for sliding_window=32.*set by sliding_window"):
        lc.to_stock(lc.extend_context(lc.from_checkpoint(stock("llama")), 64, "sliding_window"))
    with pytest.raises(lc.InputError, match=r"sink_tokens=10 \(set by lm_infinite"):
        lc.to_stock(lc.extend_context(lc.from_checkpoint(stock("mistral")), 64, "lm_infinite"))
    with pytest.raises(lc.InputError, match="norm_type='layer'"):
        lc.to_stock(tiny("hybrid"))
