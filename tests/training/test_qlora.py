"""LoRA on weights in 4 bits, and checkpoints that are stored that way, against plain transformers and peft."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.checkpoints import by_layer
from tests.helpers import DEVICE, close, logits, stock, tokenizer, tokens

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = tokens(1, 30)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
TRAIN = "train --data texts --lora_rank 2 --learning_rate 1e-2 --max_steps 3 --output_dir out --json"


def save_base(family):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    (small_model(family) if family == "olmo2" else stock(family, **sizes)).save_pretrained("base")
    tokenizer().save_pretrained("base")


def quantised(folder, **settings):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(**settings)).train()


@pytest.mark.parametrize(("family", "flags"), [("qwen3", "--lora_also_train norms embeddings"), ("olmo2", "")])
def test_a_recipe_trains_in_4_bits_and_merges_into_the_plain_weights(family, flags, cli, monkeypatch):
    monkeypatch.setattr(by_layer, "SMALLEST_FILE", 1)
    save_base(family)
    report = cli(f"{TRAIN} --model base --load_in_4bit {flags}")
    assert sum(row["after"] for row in report["perplexity"]) < sum(row["before"] for row in report["perplexity"])

    reopened = lc.from_checkpoint("out/adapter", load_in_4bit=True)
    assert any(weight.dtype == torch.uint8 for weight in reopened.parameters())
    close(
        logits(reopened, IDS),
        logits(PeftModel.from_pretrained(quantised("base", **NF4), "out/adapter").train(), IDS),
        1e-4,
    )
    wanted = logits(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "out/adapter"), IDS)
    close(logits(lc.from_checkpoint("out"), IDS), wanted, 1e-4)
    close(logits(lc.from_checkpoint("out/adapter", load_in_4bit=False), IDS), wanted, 1e-4)
    assert (
        len(list(Path("out").glob("model-*.safetensors"))) > 1 and "load_in_4bit" in Path("out/README.md").read_text()
    )


def test_quantising_a_layer_at_a_time_gives_the_same_model(tmp_path):
    stock("qwen3", hidden_size=64, intermediate_size=64, head_dim=32).bfloat16().save_pretrained(tmp_path)
    found = by_layer.open_in_4_bits(str(tmp_path), "float32", torch.device(DEVICE))
    wanted = lc.from_checkpoint(tmp_path, dtype="float32", load_in_4bit=True)
    torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    close(logits(found, IDS), logits(wanted, IDS))


def test_an_extension_and_dpo_in_4_bits(cli):
    pytest.importorskip("trl")
    save_base("llama")
    Path("pairs.jsonl").write_text(json.dumps({"prompt": "Ready?", "chosen": " yes", "rejected": " no"}))
    command = f"{TRAIN.replace('texts', 'pairs.jsonl')} --model base --load_in_4bit --objective dpo --logging_steps 1"
    log = cli(f"{command} --max_length 64 --row_length 32 --eval_documents 0")["log"]
    assert log[0]["loss"] == pytest.approx(0.6931, abs=1e-4) and log[2]["loss"] < 0.69
    close(logits(lc.from_checkpoint("out"), IDS), logits(lc.from_checkpoint("out/adapter", load_in_4bit=False), IDS))
    assert lc.from_checkpoint("out").config.context_length == 64


@pytest.mark.parametrize("settings", [NF4 | {"llm_int8_skip_modules": ["lm_head", "o_proj"]}, {"load_in_8bit": True}])
def test_a_checkpoint_that_is_stored_quantised(settings, cli):
    save_base("qwen3")
    theirs = quantised("base", **settings)
    theirs.save_pretrained("stored")
    tokenizer().save_pretrained("stored")
    # In 8 bits the activations are rounded too, so only the same arithmetic gives the same logits.
    ours = lc.from_checkpoint("base", quantization_config=BitsAndBytesConfig(**settings))
    wanted = logits(ours if "load_in_8bit" in settings else theirs, IDS)
    for model in (lc.from_checkpoint("stored"), lc.from_checkpoint(theirs)):
        assert isinstance(model, lc.LongCtxForCausalLM)
        close(logits(model, IDS), wanted, 1e-4)

    assert "only a LoRA can be trained" in cli("train --model stored --data texts --output_dir out", fails=True)
    cli(f"{TRAIN} --model stored")
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    close(logits(lc.from_checkpoint("out"), IDS), logits(lc.from_checkpoint("out/adapter"), IDS), 1e-4)


def test_the_plan_counts_the_bytes_of_the_packed_weights(cli):
    stock(
        "llama", hidden_size=256, intermediate_size=256, num_hidden_layers=24, head_dim=32, num_attention_heads=8
    ).save_pretrained("base")
    model = lc.add_lora(lc.from_checkpoint("base", load_in_4bit=True), 2)
    planned = cli("plan base --length 64 --precision float32 --lora-rank 2 --load-in-4bit --json")["training_bytes"]
    assert planned["weights"] == pytest.approx(sum(t.nbytes for t in model.state_dict().values()), rel=0.1)
    assert "needs a --lora-rank" in cli("plan base --length 64 --load-in-4bit", fails=True)
    assert "needs a lora_rank" in cli("train --model base --data texts --output_dir o --load_in_4bit", fails=True)
