"""What `export` writes, opened in a real transformers 4.57. `make test` installs that beside the environment."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from hf_longctx import InputError, from_checkpoint
from hf_longctx.checkpoints.exporting.rewrite import rewrite
from tests.helpers import ROOT, close, logits, python, stock, tokenizer, tokens

OLD = ROOT / ".venv" / "v4"
READ = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.57")
ids, found = torch.load(sys.argv[1]), {}
for folder in sys.argv[2:]:
    words = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        scores = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, use_cache=False).logits
    found[folder] = scores, words("Boats<s>").input_ids, words.all_special_tokens
torch.save(found, sys.argv[1])
"""
LONGROPE = {"short_factor": [1.0] * 5, "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0]}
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


def saved(folder, family="llama", **fields):
    words = tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["<s>"]})
    stock(family, **fields).save_pretrained(folder)
    words.save_pretrained(folder)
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
    torch.save(ids, tmp_path / "exchange.pt")
    python(READ, tmp_path / "exchange.pt", *wanted, env={"PYTHONPATH": str(OLD), "CUDA_VISIBLE_DEVICES": ""})
    for folder, (scores, words, special) in torch.load(tmp_path / "exchange.pt").items():
        close(scores, wanted.pop(folder), 1e-4)
        assert words == [*tokenizer()("Boats").input_ids, len(tokenizer())] and "<s>" in special
    assert not wanted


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
    cli("extend tuned longer --max-length 128")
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
