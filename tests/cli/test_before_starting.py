"""What a user can know before a run begins, and how lengths are written."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import TrainerCallback
from transformers.integrations import integration_utils

from hf_longctx import InputError, LongCtxTrainer
from hf_longctx.cli import main
from hf_longctx.evaluation.reports.files import headline
from hf_longctx.training.recipe.settings import read_settings
from hf_longctx.training.settings.lengths import read_length

TRAIN = "train --model llama --data texts --output_dir out --max_length 2x --method yarn --json"


@pytest.mark.parametrize(
    "flags",
    ["", "--per_device_train_batch_size 4 --gradient_accumulation_steps 3 --num_train_epochs 1.5 --lora_rank 2"],
)
def test_a_dry_run_needs_no_weights_writes_nothing_and_foretells_the_steps(flags, cli, monkeypatch):
    now, step = SimpleNamespace(seconds=0), LongCtxTrainer.training_step

    def taking_a_second(*args):
        now.seconds += 1
        return step(*args)

    line = f"{TRAIN} --eval_documents 0 --save_strategy no {flags}"
    with monkeypatch.context() as patch:
        patch.setattr(LongCtxTrainer, "training_step", taking_a_second)
        patch.setattr("hf_longctx.training.recipe.forecast.time", SimpleNamespace(perf_counter=lambda: now.seconds))
        Path("llama/model.safetensors").rename("weights")
        (stage,) = cli(f"{line} --dry-run")["stages"]
        Path("weights").rename("llama/model.safetensors")
    assert not Path("out").exists() and (stage["max_length"], stage["rows"]) == (64, 27)
    assert stage["tokens"] == sum(len(path.read_text()) + 1 for path in Path("texts").iterdir())
    assert stage["steps"] == cli(line)["log"][-1]["step"] and 0 < stage["memory_bytes"] < stage["device_bytes"]
    assert stage["seconds"] == pytest.approx(13 if flags else 81, abs=0.5)  # the batches that the real run takes


def test_a_dry_run_of_every_objective_and_of_one_that_would_not_fit(cli, capsys):
    pytest.importorskip("trl")
    Path("pairs.jsonl").write_text(json.dumps({"prompt": "Ready?", "chosen": " yes", "rejected": " no"}))
    stages = [
        {"objective": "recall", "max_steps": 1},
        {"streaming": True, "max_steps": 9},
        {"objective": "dpo", "data": "pairs.jsonl"},
    ]
    stages += [{"max_length": "100m", "method": "abf"}, {"max_length": "100m", "streaming": True, "max_steps": 3}]
    Path("r.yaml").write_text(
        f"model: llama\ndata: texts\nmax_length: 2x\noutput_dir: out\nstages: {json.dumps(stages)}"
    )
    with pytest.raises(SystemExit, match="3"):
        main(["train", "r.yaml", "--dry_run", "--json"])
    recall, stream, dpo, short, huge = json.loads(capsys.readouterr().out)["stages"]
    assert recall["tokens"] > 1000 and stream["tokens"] is None
    assert (stream["steps"], dpo["steps"], dpo["tokens"]) == (9, 3, len("Ready? yes no") + 2)
    assert short["memory_bytes"] < huge["device_bytes"] < huge["memory_bytes"]  # only a stream may fill such a row
    windows = "train --model llama --data texts --output_dir out --objective window --max_length 512 --method yarn"
    assert "Nothing was trained" in cli(f"{windows} --dry-run")
    (window,) = cli(f"{windows} --dry-run --json")["stages"]
    assert (window["steps"], recall["steps"] > 0, huge["steps"]) == (0, True, 3)
    assert all(stage["seconds"] > 0 and stage["memory_bytes"] > 0 for stage in (recall, stream, dpo, huge, window))
    assert "already in use" in cli("train r.yaml --dry-run --output_dir texts", fails=True)


def test_lengths(cli):
    written = {"4096": 4096, "16_384": 16384, "16K": 16384, "1.5k": 1536, "1m": 1048576, "4x": 128, "0.5X": 16}
    assert {text: read_length(text, "llama") for text in written} == written
    for text in ("", "k", "16kb", "1.5", "4 x", "1e3"):
        with pytest.raises(InputError, match="such as 4x"):
            read_length(text, "llama")
    assert cli("extend llama longer --max-length 4x --json")["max_length"] == 128
    assert cli("plan longer --length 2x --json")["length"] == 256
    found = cli("eval perplexity llama --data texts --max-length 1k --length 2x --short-length 0.5x --json")
    assert (found["context_length"], found["length"], found["short_length"]) == (1024, 64, 16)
    found = cli("eval recall llama --data texts --lengths 24x,1k --samples 1 --json")
    assert [row["length"] for row in found["lengths"]] == [768, 1024]
    assert cli("data inspect texts --tokenizer llama --length 1k --json")["row_length"] == 1024
    assert cli("data inspect texts --tokenizer llama --length 2x --json")["row_length"] == 64  # of its model
    assert "at least 1" in cli("generate llama --question Who? --chunk-size 0k", fails=True)
    Path("r.yaml").write_text("model: llama\ndata: d\noutput_dir: o\nmax_length: 64x\nrow_length: 1k\nchunk_size: 1e2")
    (found,) = read_settings(Path("r.yaml")).stages
    assert (found.stage.max_length, found.stage.row_length, found.arguments.chunk_size) == (2048, 1024, 100)


def test_plan_leads_with_its_answer(cli):
    line = "plan llama --length 1k --memory 1GB"
    found, (first, second, *_) = cli(f"{line} --json"), cli(line).splitlines()
    assert f"At 1,024 tokens, training needs about {found['training_bytes']['peak'] / 1e6:.3g} MB" in first
    assert f"{max(way['length'] for way in found['fits']):,} tokens" in second


def test_lora_has_its_own_learning_rate():
    flags = ["--model", "m", "--data", "d", "--output_dir", "o", "--lora_rank", "2"]
    recipes = [read_settings(None, flags + more) for more in ([], ["--learning_rate=5e-5"])]
    assert [recipe.stages[0].arguments.learning_rate for recipe in recipes] == [2e-4, 5e-5]


def test_measurements_reach_the_trackers(cli, monkeypatch):
    sent = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            sent.append(logs | {"step": state.global_step})

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Tracker)
    monkeypatch.setattr(
        "hf_longctx.training.stages.base.arguments.get_available_reporting_integrations", lambda: ["tensorboard"]
    )
    config = json.loads(Path("llama/config.json").read_text())
    Path("llama/config.json").write_text(json.dumps(config | {"max_position_embeddings": 640}))
    report = cli(f"{TRAIN} --max_steps 1 --eval_documents 1 --verdict_rows 1 --report_to tensorboard")
    assert sent[: len(report["log"])] == report["log"]
    scores = {f"longctx/{name}": value for name, value in headline(report["verdict"]).items()}
    assert scores and sent[-1] == scores | {"step": 1}
    spans = report["perplexity"]
    loss = sum(span["tokens"] * math.log(span["after"]) for span in spans) / sum(span["tokens"] for span in spans)
    assert sent[-2]["longctx/perplexity_after"] == pytest.approx(math.exp(loss)) and sent[-2]["step"] == 1
