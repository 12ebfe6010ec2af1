"""The commands, on a decoder that runs as its stock class."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

import hf_longctx as lc
from benchmarks.families import LONG, plain
from benchmarks.small_families import small_model
from hf_longctx.data.encode import Encoder
from hf_longctx.inference.answer import complete, question_prompt
from tests.helpers import close, logits, tokenizer


@pytest.fixture
def gemma(cli):
    small_model("gemma2", max_position_embeddings=512).save_pretrained("gemma")
    tokenizer().save_pretrained("gemma")
    return cli


@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --row_length 256 --pose"])
def test_train_export_and_push(flags, gemma):
    steps = "--method yarn --learning_rate 1e-2 --max_steps 3 --eval_documents 0"
    gemma(f"train --model gemma --data texts --max_length 2x {steps} {flags} --output_dir out")
    before, after = (gemma(f"eval perplexity {name} --data texts --length 64 --json") for name in ("gemma", "out"))
    assert after["perplexity"] < before["perplexity"] and after["context_length"] == 1024

    gemma("export out exported")
    config = json.loads(Path("exported/config.json").read_text())
    assert (config["architectures"], config["rope_scaling"]["factor"]) == (["Gemma2ForCausalLM"], 2)
    assert not config.keys() & {"extension", "history", "auto_map"}
    for folder in ("out", "exported"):
        close(logits(plain(folder), LONG), logits(lc.from_checkpoint("out"), LONG))
        assert "## Training" in Path(folder, "README.md").read_text()
    assert "Plain transformers loads it." in Path("out/README.md").read_text()
    assert {"README.md", "model.safetensors"} <= gemma("push out me/gemma --dry-run --json")["files"].keys()


def test_questions_get_the_answers_of_plain_transformers(gemma):
    Path("text.txt").write_text("The tide comes in at six. " * 3)
    flags = "--question When? --question Why? --max-new-tokens 5 --chunk-size 16 --no-chat --json"
    replies = gemma(f"generate gemma --file text.txt {flags}")["answers"]
    assert replies[1]["cached_tokens"] > 50
    encoder = Encoder(tokenizer())
    for reply in replies:
        prompt = question_prompt(encoder, Path("text.txt").read_text(), reply["question"], chat=False)
        wanted = complete(plain("gemma"), encoder, prompt, 5)
        assert reply["answer"] == tokenizer().decode(wanted, skip_special_tokens=True)


def test_a_dry_run_and_refusals_before_any_weights(gemma):
    Path("gemma/model.safetensors").unlink()
    command = "train --model gemma --data texts --max_length 2x --row_length 64 --output_dir out"
    assert gemma(f"{command} --max_steps 2 --dry-run --json")["stages"][0]["seconds"] > 0
    assert "chunk_size needs hf_longctx's own backbone" in gemma(f"{command} --chunk_size 16", fails=True)
    window = "train --model gemma --data texts --objective window --output_dir out"
    assert "needs hf_longctx's own backbone" in gemma(window, fails=True)


def test_recall_and_the_verdict(gemma):
    Path("book.txt").write_text(" ".join(f"Line {n} has {n * n % 97} words." for n in range(600)))
    verdict = gemma("extend gemma out --max-length 1024 --verdict --data book.txt --samples 1 --json")["verdict"]
    assert verdict["sentence"] in Path("out/README.md").read_text().replace("\\", "")
    assert gemma("eval recall out --lengths 1024 --data book.txt --samples 1 --json")["context_length"] == 1024


@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_the_plan_counts_the_flops_of_a_real_pass(family, cli):
    model = small_model(family)
    model.set_experts_implementation("eager")
    model.save_pretrained("model")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(LONG)
    report = cli("plan model --length 41 --memory 1GB --json")
    assert math.isclose(report["forward_flops"], counter.get_total_flops(), rel_tol=0.01)
    assert not any("chunk_size" in way["settings"] for way in report["fits"])


def test_a_function_says_what_it_needs_of_a_model():
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = AutoConfig.for_model("olmo2", **sizes, num_hidden_layers=2)
    model = lc.from_checkpoint(AutoModelForCausalLM.from_config(config))
    with pytest.raises(lc.InputError, match="olmo2 runs as its stock class"):
        lc.window_layers(model, None, [])
    for function in ("train_recall", "window_layers"):
        with pytest.raises(lc.InputError, match=f"{function} cannot .* from_checkpoint"):
            getattr(lc, function)("olmo2", None, [])
