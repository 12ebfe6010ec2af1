"""What `export` writes, opened in a real transformers 4.57. `make test` installs that beside the environment."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.small_families import small_config, small_model
from hf_longctx import InputError, extend_context, from_checkpoint, to_stock
from hf_longctx.checkpoints.exporting.export import stock_config
from hf_longctx.checkpoints.exporting.older_readers import with_older_names
from hf_longctx.checkpoints.exporting.rewrite import rewrite
from hf_longctx.checkpoints.families import FAMILIES, convert_config
from hf_longctx.hub.tokenizer import save_tokenizer
from hf_longctx.outputs.whole import locked
from tests.helpers import ROOT, close, logits, python, stock, tiny, tokenizer, tokens

OLD = ROOT / ".venv" / "v4"
READ = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
ids, found = torch.load(sys.argv[1]), {}
for folder in sys.argv[2:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    except TypeError:
        continue
    words = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        found[folder] = model(ids, use_cache=False).logits, words("Boats<s>").input_ids, words.all_special_tokens
torch.save(found, sys.argv[1])
"""
LONGROPE = {"short_factor": [1.0] * 5, "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0]}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 16}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPORTS = [
    ("llama", {}, {"method": "yarn"}),
    ("llama", {}, {"method": "linear"}),
    ("llama", {}, {"method": "dynamic"}),
    ("llama", {}, {"method": "longrope", **LONGROPE}),
    ("qwen3", {}, {"method": "abf"}),
    ("qwen2", {}, {"method": "yarn"}),
    ("mamba2", {}, None),
    ("mamba2", {"time_step_limit": (0.0, float("inf"))}, None),
    ("granitemoehybrid", {}, None),
]

# These go out by `to_stock(model).save_pretrained`.
SAVED = [("llama", "yarn"), ("gpt_neox", "abf"), ("gemma3_text", "abf"), ("phi3", "yarn"), ("qwen3_moe", "yarn")]
SAVED += [("olmo3", "yarn")]
WITHOUT_OLDER_FORM = [("olmo3", "abf"), ("nemotron", "yarn")]


def saved(folder, family="llama", **fields):
    stock(family, **fields).save_pretrained(folder)
    return with_tokenizer(folder)


def with_tokenizer(folder):
    words = tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<s>"]})
    save_tokenizer(words, folder, 128)
    return str(folder)


@pytest.mark.slow
@pytest.mark.skipif(not OLD.is_dir(), reason="needs transformers 4.57 in .venv/v4")
def test_transformers_4_gives_our_logits(tmp_path):
    ids, wanted = tokens(1, 70).cpu(), {}
    for number, (family, fields, extension) in enumerate(EXPORTS):
        source, ours, plain = (tmp_path / f"{name}-{number}" for name in ("source", "ours", family))
        rewrite(saved(source, family, **fields), ours, extension=extension and extension | {"max_length": 128})
        rewrite(str(ours), plain, stock=True)
        wanted[str(plain)] = logits(from_checkpoint(ours), ids)
        close(logits(from_checkpoint(plain), ids), wanted[str(plain)])
    for family, method in SAVED + WITHOUT_OLDER_FORM:
        model, folder = extend_context(from_checkpoint(small_model(family)), 128, method), tmp_path / (family + method)
        to_stock(model).save_pretrained(folder)
        wanted[with_tokenizer(folder)] = logits(model, ids)
        close(logits(AutoModelForCausalLM.from_pretrained(folder), ids), wanted[str(folder)], 1e-4)
    torch.save(ids, tmp_path / "exchange.pt")
    python(READ, tmp_path / "exchange.pt", *wanted, env={"PYTHONPATH": str(OLD), "CUDA_VISIBLE_DEVICES": ""})
    for folder, (scores, words, special) in torch.load(tmp_path / "exchange.pt").items():
        close(scores, wanted.pop(folder), 1e-4)
        assert words == [*tokenizer()("Boats").input_ids, len(tokenizer())] and "<s>" in special
    assert list(wanted) == [
        str(tmp_path / (family + method)) for family, method in WITHOUT_OLDER_FORM
    ]  # it stops there


@pytest.mark.parametrize(
    ("family", "fields", "stated"),
    [
        ("llama", {"rope_parameters": LLAMA3}, {"original_max_position_embeddings": 16}),
        ("qwen3_moe", {}, {"num_experts": 4}),
        ("glm4_moe", {"num_nextn_predict_layers": 1}, {"num_nextn_predict_layers": 0}),
        ("deepseek_v3", {"num_nextn_predict_layers": 1}, {"num_nextn_predict_layers": 0}),
        ("falcon_h1", {"head_dim": 16}, {"head_dim": 16}),
        ("lfm2", {}, {"block_dim": 64}),
        ("qwen3_5_text", {}, {"full_attention_interval": 2}),
    ],
)
def test_a_config_states_what_converters_and_servers_ask_for(family, fields, stated, tmp_path):
    config = small_config(family, **fields)
    config = stock_config(convert_config(config)[1])[1] if family in FAMILIES else config
    with_older_names(config).save_pretrained(tmp_path)
    assert stated.items() <= json.loads((tmp_path / "config.json").read_text()).items()


def test_phi_3_goes_out_with_the_attention_factor_that_servers_derive():
    source, ids = small_model("phi3", partial_rotary_factor=0.5), tokens(1, 70).cpu()
    model = extend_context(from_checkpoint(source), 128, "yarn", attention_factor=1.5)
    before, plain = logits(model, ids), to_stock(model, copy=False)
    assert plain.model.rotary_emb.attention_scaling == pytest.approx(math.sqrt(1 + math.log(4) / math.log(32)))
    close(logits(plain, ids), before)
    close(logits(model, ids), before, 0)


def test_a_partial_rope_does_not_go_out_as_granite_which_would_rotate_all():
    model = tiny("mamba2", mixers=["mamba2", "attention"], intermediate_size=50, residual_multiplier=0.5, head_dim=8)
    assert to_stock(model).config.model_type == "granitemoehybrid"
    model.config.rope_parameters["partial_rotary_factor"] = 0.5
    with pytest.raises(InputError, match="no form"):
        to_stock(model)


def test_added_tokens_and_phi_4s_tokenizer_class_are_stated_for_the_converter(tmp_path):
    source = tmp_path / "source"
    small_model("phi3", vocab_size=98).save_pretrained(source)
    settings = Path(with_tokenizer(source), "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    (source / "tokenizer.model").write_text("stands in for a SentencePiece model")
    rewrite(str(source), tmp_path / "long", extension={"max_length": 128})
    rewrite(str(tmp_path / "long"), tmp_path / "plain", stock=True)
    found = json.loads((tmp_path / "plain" / "tokenizer_config.json").read_text())
    assert found["tokenizer_class"] == "GPT2Tokenizer"
    assert found["added_tokens_decoder"]["97"].items() >= {"content": "<s>", "special": True}.items()


def test_a_second_export_to_the_same_folder_is_refused(tmp_path):
    with locked(tmp_path / "plain"), pytest.raises(InputError, match="Another run"):
        rewrite(saved(tmp_path / "source"), tmp_path / "plain", stock=True)


def test_the_licence_and_the_sentencepiece_file_go_along(tmp_path):
    source = saved(tmp_path / "source")
    for name in ("LICENSE", "tokenizer.model"):
        (tmp_path / "source" / name).write_text(name)
    rewrite(source, tmp_path / "ours")
    rewrite(str(tmp_path / "ours"), tmp_path / "plain", stock=True)
    assert all((tmp_path / "plain" / name).read_text() == name for name in ("LICENSE", "tokenizer.model"))
    with pytest.raises(InputError, match="converter"):
        rewrite(source, tmp_path / "model.gguf", stock=True)


def test_they_go_through_training_and_extension_without_the_source(cli):
    for name in ("LICENSE", "tokenizer.model"):
        Path("llama", name).write_text(name)
    cli("train --model llama --data texts --output_dir tuned --max_steps 1 --eval_documents 0 --lora_rank 2")
    shutil.rmtree("llama")
    cli("extend tuned longer --max-length 128 --method yarn")
    cli("export longer plain")
    assert all(Path("plain", name).read_text() == name for name in ("LICENSE", "tokenizer.model"))


def test_a_full_disk_leaves_the_folder_free(tmp_path, monkeypatch):
    def fails(*_):
        raise OSError("No space left on device")

    source = saved(tmp_path / "source")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("hf_longctx.checkpoints.exporting.rewrite.write_card", fails)
        rewrite(source, tmp_path / "ours")
    rewrite(source, tmp_path / "ours")
    assert json.loads((tmp_path / "ours" / "config.json").read_text())["model_type"] == "longctx"
