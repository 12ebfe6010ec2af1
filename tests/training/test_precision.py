"""bfloat16 mixed precision is the default on a GPU that has it."""

import json

import pytest
import torch

import hf_longctx as lc
from hf_longctx.training.engine import arguments
from hf_longctx.training.recipe import resume
from tests.helpers import DEVICE, tiny, tokens

HAS_BF16 = DEVICE == "cuda" and torch.cuda.get_device_capability()[0] >= 8
UNSET = {"fp16": False, "use_cpu": False, "deepspeed": None}


@pytest.fixture(autouse=True)
def _no_choice_in_the_environment(monkeypatch):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)


@pytest.mark.parametrize(
    ("major", "given", "environment", "wanted"),
    [
        (8, {}, {}, True),
        (7, {}, {}, False),
        (9, {"fp16": True}, {}, False),
        (9, {"use_cpu": True}, {}, False),
        (9, {"deepspeed": "zero.json"}, {}, False),
        (9, {}, {"ACCELERATE_MIXED_PRECISION": "no"}, False),
        (9, {}, {"ACCELERATE_USE_CPU": "true"}, False),
    ],
)
def test_the_default_follows_the_card_and_yields_to_any_choice(major, given, environment, wanted, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert arguments.default_bf16(UNSET | given) is wanted


@pytest.mark.parametrize(("given", "half"), [({}, HAS_BF16), ({"bf16": False}, False)])
def test_a_step_runs_in_the_precision_chosen_and_keeps_float32_weights(given, half, tmp_path):
    model, seen = tiny("hybrid", head_dim=8), set()
    model.model.layers[1].mixer.q_proj.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    args = lc.LongCtxTrainingArguments(tmp_path, max_steps=1, save_strategy="no", **given)
    lc.LongCtxTrainer(model, args, train_dataset=[{"input_ids": tokens(30).tolist()}]).train()
    assert args.bf16 is half and seen == {torch.bfloat16 if half else torch.float32} and model.dtype == torch.float32


@pytest.mark.parametrize("began_with", [False, True])
def test_a_run_resumes_in_the_precision_that_it_began_with(began_with, cli, tmp_path, monkeypatch):
    line = "train --model llama --data texts --max_length 32 --max_steps 1 --use_cpu --output_dir run --resume --json"
    monkeypatch.setattr(resume, "default_bf16", lambda _: began_with)
    first = cli(line)
    (tmp_path / "run" / "report.json").unlink()  # as if it had been stopped before its end
    monkeypatch.setattr(resume, "default_bf16", lambda _: True)
    assert cli(line)["perplexity"] == first["perplexity"]
    assert json.loads((tmp_path / "run" / "settings.json").read_text())["stages"][0]["bf16"] is began_with
    assert f"bf16 was {began_with}" in cli(line, "--bf16", str(not began_with), fails=True)
