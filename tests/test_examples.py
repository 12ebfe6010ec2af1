"""Every example runs, at a small size."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
import yaml

import hf_longctx as lc
from tests.helpers import ROOT, logits, tokens, torchrun

EXAMPLES = ROOT / "examples"
SMALL = ("--model", "llama", "--data", "texts", "--length", "64", "--steps", "2", "--output", "out")


@pytest.fixture
def example(cli, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def check_trained():
    trained, extended = lc.from_checkpoint("out"), lc.extend_context(lc.from_checkpoint("llama"), 64)
    ids = tokens(1, 64).cpu()
    assert trained.config.context_length == 64 and not torch.equal(logits(trained, ids), logits(extended, ids))


def test_each_has_a_test():
    named = set(re.findall(r'"(\w+\.(?:py|yaml))"', Path(__file__).read_text()))
    assert {path.name for path in EXAMPLES.glob("*.*")} <= named


@pytest.mark.parametrize("name", ["plain_trainer.py", "lora.py", "trl_sft.py"])
def test_a_training_script(name, example):
    pytest.importorskip("trl" if "trl" in name else "peft")
    example(name, *SMALL)
    check_trained()


@pytest.mark.slow
def test_two_ranks(cli, tmp_path):
    done = torchrun(EXAMPLES / "several_ranks.py", *SMALL, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    check_trained()


def test_uploading_and_loading(example, hub):
    assert "/me/long/commit/" in example("upload.py", "llama", "me/long") and hub.private["me/long"]
    assert re.fullmatch(r"The tide.{20,}", example("auto_model.py", "me/long", "The tide"), re.DOTALL)


def test_induction_heads(example):
    table = example("induction_heads.py", "--steps", "6", "--ramp", "1", "--longest", "1024", "--samples", "2")
    assert re.findall(r"\| ([\d,]+) \| \d of 2 \|", table) == ["64", "256", "1,024"]


def test_the_planner_s_configs(example, cli):
    example("configs.py")
    for name in ("decoder", "hybrid"):
        assert cli(f"plan runs/{name}-8b --length 8 --json")["parameters"] == pytest.approx(8e9, rel=0.02)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("quickstart.yaml", "--model llama --data texts"),
        ("recall_16k.yaml", "--model llama --data texts"),
        ("fine_tune.yaml", "--model llama --data texts --row_length 32"),
        ("qwen3_8b.yaml", "--model llama --data texts --warmup_steps 0"),
        ("hybridize_quick.yaml", "--model llama --data texts"),
        ("hybridize.yaml", "--model llama --data texts"),
        ("hybrid.yaml", "--tokenizer llama --data texts"),
        ("plamo.yaml", "--model llama --row_length 48"),
    ],
)
def test_a_recipe(name, flags, cli):
    pytest.importorskip("trl" if "plamo" in name else "peft")
    Path("data").mkdir()
    record = {"prompt": [{"role": "user", "content": "Hi"}], "chosen": "Hello", "rejected": "No"}
    for path in re.findall(r"data/[\w-]+\.\w+", str(yaml.safe_load((EXAMPLES / name).read_text()))):
        Path(path).write_text((json.dumps(record) + "\n") * 4)
    report = cli(
        f"train {EXAMPLES / name} {flags} --max_length 64 --max_steps 2 --verdict_rows 1 --output_dir out --json"
    )
    assert report["log"][-1]["step"] == 2 and lc.from_checkpoint("out").config.context_length == 64
