import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_longctx import LongCtxTrainer
from tests.helpers import python

QUICK = "--learning_rate 1e-2 --max_steps 6 --verdict_rows 1 --output_dir out --json"
STAGES = """
model: llama
max_length: 128
method: abf
learning_rate: 3e-3
max_steps: 4
save_steps: 2
logging_steps: 1
eval_documents: 1
verdict_rows: 1
stages:
  - {objective: pretrain, data: [{path: texts, weight: 3}, {path: chats.jsonl, weight: 1}], packing: concatenate}
  - {data: chats.jsonl, lora_rank: 2, row_length: 64, pose: true}
  - {objective: dpo, data: pairs.jsonl, dpo_params: {beta: 0.5}, row_length: 32, per_device_train_batch_size: 4}
"""


@pytest.fixture
def recipe(cli):
    pytest.importorskip("trl")
    chats = [{"instruction": f"Say {n}", "output": str(n)} for n in range(12)]
    pairs = [{"prompt": f"{n}?" * (1 if n else 20), "chosen": " yes", "rejected": " no"} for n in range(9)]
    for name, records in {"chats": chats, "pairs": pairs}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("stages.yaml").write_text(STAGES)
    return "stages.yaml"


@pytest.mark.parametrize("flags", ["yarn", "yarn --lora_rank 4 --row_length 32 --pose", "linear --across_documents"])
def test_extend_train_and_load_back(flags, cli):
    report = cli(f"train --model llama --data texts --max_length 64 --method {flags} {QUICK}")
    assert sum(row["tokens"] for row in report["perplexity"]) == 2 * 63
    assert sum(row["after"] for row in report["perplexity"]) < sum(row["extended"] for row in report["perplexity"])

    model, vocabulary = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert (model.config.model_type, model.config.max_position_embeddings) == ("longctx", 64)
    ends = torch.tensor([vocabulary(Path(f"texts/{name}.txt").read_text() + "<end>").input_ids[-64:] for name in "ab"])
    reported = sum(row["tokens"] * math.log(row["after"]) for row in report["perplexity"]) / (2 * 63)
    assert model(ends, labels=ends).loss.item() == pytest.approx(reported, rel=1e-4)


def test_a_new_hybrid_from_a_recipe_with_flags_on_top(cli):
    sizes = "{mixers: [mamba1, mamba2, attention], hidden_size: 32, num_attention_heads: 2}"
    Path("r.yaml").write_text(
        f"\ufeffArchitecture: {sizes}\r\n\r\ntokenizer: llama\r\nmax-steps: 99\r\ndata: [texts]\r\n"
    )
    out = cli("train r.yaml --max_length 48 --max_steps 3 --eval_data texts/b.txt --output_dir out")
    assert "Held-out perplexity by position" in out
    assert json.loads(Path("out/report.json").read_text())["log"][-1]["step"] == 3
    (reply,) = cli("generate out --file texts/a.txt --max-length 1024 --max-new-tokens 3 --json")["answers"]
    assert reply["prompt_tokens"] == 780


def test_streaming(cli):
    report = cli(
        f"train --model llama --data texts/a.txt texts/b.txt --streaming --eval_data texts/a.txt {QUICK}", fails=True
    )
    assert "also in eval_data" in report
    assert cli(f"train --model llama --data texts/a.txt texts/b.txt --streaming {QUICK}")["log"][-1]["step"] == 6


@pytest.mark.parametrize("flags", ["", "--lora_rank 2"])
@pytest.mark.slow
def test_stages_end_in_dpo_against_the_extended_and_tuned_model(flags, cli, recipe, caplog):
    report = cli(f"train {recipe} --output_dir out --json {flags}")
    assert [stage["row_length"] for stage in (*report["earlier_stages"], report)] == [128, 64, 32]
    assert report["log"][0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert report["log"][3]["rewards/margins"] > 0.01 and "1 of 9 pairs are longer than 32 tokens" in caplog.text
    assert AutoModelForCausalLM.from_pretrained("out").config.extension["max_length"] == 128


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(cli, recipe, caplog):
    def same_as_unbroken():
        found, wanted = load_file("out/model.safetensors"), load_file("whole/model.safetensors")
        return all(torch.equal(found[name], wanted[name]) for name in wanted)

    cli(f"train {recipe} --output_dir whole")
    killed_while_saving = f"""
import os, signal, sys, torch
from hf_longctx.cli import main
torch.set_num_threads({torch.get_num_threads()})
save = torch.save
def save_or_die(value, path, *args, **kwargs):
    if "stage-2/checkpoint-4/optimizer" in str(path):
        open(path, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    save(value, path, *args, **kwargs)
torch.save = save_or_die
main(sys.argv[1:])
"""
    env = {"HF_DATASETS_CACHE": "datasets"}
    assert (
        python(killed_while_saving, "train", recipe, "--output_dir", "out", env=env, check=False, cwd=".").returncode
        == -9
    )
    assert "Add --resume" in cli(f"train {recipe} --output_dir out", fails=True)
    assert "seed was 42" in cli(f"train {recipe} --output_dir out --resume --seed 1", fails=True)
    cli(f"train {recipe} --output_dir out --resume")
    assert same_as_unbroken()
    assert "Stage 1 is finished" in caplog.text and "Resuming from out/stage-2/checkpoint-2" in caplog.text

    Path("out/report.json").unlink()  # and during the last save of DPO, in the middle of its state
    Path("out/model.safetensors").unlink()
    Path("out/checkpoint-4/trainer_state.json").write_text('{"global_st')
    cli(f"train {recipe} --output_dir out --resume")
    assert same_as_unbroken() and "Resuming from out/checkpoint-2" in caplog.text


@pytest.mark.parametrize(
    ("recipe_text", "flags", "message"),
    [
        ("", "--data nowhere.txt", "There is no file or folder nowhere.txt"),
        ("learning_rte: 1", "", "Did you mean 'learning_rate'?"),
        ("stages: [{max_step: 1}]", "", "Did you mean 'max_steps'?"),
        ("stages: [{model: other}]", "", "belongs to the whole run"),
        ("stages: [{}, {data: bad.jsonl}]", "", "bad.jsonl, line 1: not valid JSON"),
        ("seed: 1\nseed: 2", "", "line 5: seed is given twice"),
        ("max_steps: many", "", "max_steps: Input should be a valid integer"),
        ("", "--max_lenght 9", "Did you mean '--max_length'?"),
        ("", "--model gpt2-folder", "The architecture 'gpt2' is not supported"),
        ("", "--output_dir texts", "texts is already in use"),
        ("", "--output_dir texts --resume", "texts is already in use"),
        ("", "--max_length 64 --method yran", "Did you mean 'yarn'?"),
        ("", "--lora_rank 2 --lora_targets qproj", "Did you mean 'q_proj'?"),
        ("", "--streaming", "needs max_steps"),
        ("objective: dpo", "", "DPO needs"),
        ("stages: [{max_length: 64}, {max_length: 128, method: dynamic}]", "", "trained with yarn scaling"),
        ("stages: [{}, {optim: galore_adamw}]", "", "Cannot use optim=galore_adamw"),
        ("lr_scheduler_type: cosine_with_min_lr", "", "min_lr"),
        ("eval_strategy: epoch", "--eval_documents 0", "need held-out data"),
    ],
)
def test_bad_input_gets_one_line_before_the_model_loads(recipe_text, flags, message, cli):
    Path("llama/model.safetensors").unlink()
    Path("bad.jsonl").write_text("{")
    Path("gpt2-folder").mkdir()
    Path("gpt2-folder/config.json").write_text('{"model_type": "gpt2"}')
    Path("r.yaml").write_text(f"model: llama\ndata: texts\noutput_dir: out\n{recipe_text}")
    assert message in cli(f"train r.yaml {flags}", fails=True)
    assert not Path("out").exists() and len(list(Path("texts").iterdir())) == 2


def test_a_run_that_a_signal_stopped_is_not_finished(cli, monkeypatch):
    step = LongCtxTrainer.training_step

    def stopping(trainer, *args):
        trainer.control.should_training_stop = True  # as the callback of enable_jit_checkpoint does
        return step(trainer, *args)

    monkeypatch.setattr(LongCtxTrainer, "training_step", stopping)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert "Add --resume" in cli(f"train --model llama --data texts --enable_jit_checkpoint {QUICK}", fails=True)
    assert not Path("out/report.json").exists()


def test_a_recall_stage_heeds_any_learning_rate(cli):
    flags = "--objective recall --max_length 64 --max_steps 1 --learning_rate 5e-5 --eval_documents 0"
    cli(f"train --model llama --data texts --output_dir out {flags}")
    assert json.loads(Path("out/config.json").read_text())["history"]["runs"][0]["settings"]["learning_rate"] == 5e-5


def test_a_run_that_will_not_fit_is_announced(cli, caplog, monkeypatch):
    monkeypatch.setattr("hf_longctx.training.recipe.forecast.memory_of", lambda _: 1000)
    cli(f"train --model llama --data texts --eval_documents 0 {QUICK}")
    assert "will not fit: its sft stage needs about" in caplog.text


@pytest.mark.slow
def test_a_carried_state_survives_resuming(cli):
    new = ["--architecture", "{mixers: [mamba2], hidden_size: 32}", "--tokenizer", "llama"]
    command = f"train --data texts --max_length 48 --chunk_size 20 --carry_state --save_steps 3 {QUICK}"
    wanted = cli(command, *new)["perplexity"]
    for name in ("report.json", "checkpoint-6/trainer_state.json"):
        Path("out", name).unlink()
    assert cli(command, *new, "--resume")["perplexity"] == wanted
    assert cli(command.replace("--carry_state", ""), *new, "--output_dir", "plain")["perplexity"] != wanted
