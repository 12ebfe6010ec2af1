"""A new kind of stage gets checkpoints, resuming, several ranks, history and a dry run with no code of its own."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hf_longctx as lc
from hf_longctx.training.engine.phases import train_in_memory
from hf_longctx.training.stages import STAGES
from tests.helpers import close, logits, tokens, torchrun
from tests.training.recipes import toy

TRAIN = "train --model llama --objective toy --pull 0.5 --data texts --use_cpu --json"
EDITED = {"model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.down_proj.bias"}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(STAGES, "toy", toy.Toy)


def changed(model, original):
    return {name for name, p in model.named_parameters() if not torch.equal(p, original.get_parameter(name))}


def test_it_trains_records_and_resumes_in_its_second_phase(cli, caplog):
    line = f"{TRAIN} --output_dir out --save_steps 1 --logging_steps 1"
    steps = [entry for entry in cli(line)["log"] if "loss" in entry]
    assert [entry["step"] for entry in steps] == [1, 2, 3, 4, 5, 6] and steps[0]["drift"] == 0 < steps[1]["drift"]
    assert [entry["learning_rate"] for entry in steps] == [0.5] * 3 + [0.25] * 3
    assert all(entry["loss"] == pytest.approx(entry["text"] + 0.5 * entry["drift"]) for entry in steps)
    assert load_file("out/checkpoint-1/model.safetensors").keys() == {"model.layers.0.mlp.down_proj.gains"}
    model = lc.from_checkpoint("out")
    (run,) = model.config.history["runs"]
    assert changed(model, lc.from_checkpoint("llama")) == EDITED
    assert (run["data"], run["settings"]["pull"], run["progress"]["steps"]) == (["texts"], 0.5, "6 of 6")

    unbroken = Path("out/model.safetensors").read_bytes()
    for name in ("report.json", "model.safetensors"):
        Path("out", name).unlink()
    for step in (2, 3):
        shutil.rmtree(f"out/phase-2/checkpoint-{step}")
    assert "pull was 0.5" in cli(f"{line} --resume --pull 2", fails=True)
    cli(f"{line} --resume")
    assert "Resuming from out/phase-2/checkpoint-1" in caplog.text
    assert Path("out/model.safetensors").read_bytes() == unbroken
    assert lc.from_checkpoint("out").config.history["runs"][0]["progress"]["steps"] == "6 of 6"


def test_its_settings_are_checked_and_shown_and_it_has_a_dry_run(cli):
    assert "pull: Input should be greater than or equal to 0" in cli(f"{TRAIN} --output_dir out --pull -1", fails=True)
    assert "How strongly the teacher holds" in cli("train --help")
    Path("llama/model.safetensors").unlink()
    (stage,) = cli(f"{TRAIN} --output_dir out --max_steps 40 --dry-run")["stages"]
    assert stage["steps"] == 80 and stage["seconds"] > 0 and not Path("out").exists()


def test_its_phases_run_on_a_model_in_memory(cli):
    model, original = lc.from_checkpoint("llama"), lc.from_checkpoint("llama")
    documents, ids = [{"input_ids": tokens(60).tolist()}], tokens(1, 20)

    def failing():
        yield from toy.toy_phases(documents, 1.0, 1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_in_memory(model, failing(), learning_rate=0.5)
    assert torch.equal(logits(model, ids), logits(original, ids)) and not model.config.history["runs"]

    log = train_in_memory(model, toy.toy_phases(documents, 1.0, 2), {"objective": "toy"}, learning_rate=0.5)
    assert changed(model, original) == EDITED and log[-1]["step"] == 4 and len(model.config.history["runs"]) == 1
    assert all(p.requires_grad for p in model.parameters()) and model.config.use_cache and not model.training


@pytest.mark.slow
def test_two_ranks_end_where_one_does(cli, tmp_path):
    lines = [f"{TRAIN} --output_dir ddp", f"{TRAIN} --output_dir fsdp --fsdp"]
    done = torchrun(toy.__file__, *lines, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    cli(f"{TRAIN} --output_dir one --per_device_train_batch_size 2")
    wanted, original = lc.from_checkpoint("one"), lc.from_checkpoint("llama")
    for folder in ("ddp", "fsdp"):
        found = lc.from_checkpoint(folder)
        assert changed(found, original) == EDITED
        for name in EDITED:
            close(*(own.get_parameter(name) - original.get_parameter(name) for own in (found, wanted)), 1e-4)
