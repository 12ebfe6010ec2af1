"""Several gloo ranks on 127.0.0.1. Set LONGCTX_TEST_RANKS=4 for four."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import parameters_to_vector

from hf_longctx import from_checkpoint
from tests.helpers import ROOT, close, same_gradients, stock, tokenizer, torchrun

RANKS = int(os.environ.get("LONGCTX_TEST_RANKS", "2"))
pytestmark = pytest.mark.slow


def test_every_way_gives_one_processs_step_and_really_splits_the_work(tmp_path):
    done = torchrun("-m", "tests.parallel.worker", tmp_path, ranks=RANKS)
    assert done.returncode == 0, done.stderr[-6000:]
    for rank in range(RANKS):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results["resumed"] and len(results["steps"]) == 40
        for name, step in results["steps"].items():
            assert max(step["loss"], step["update"]) < 1e-5, (name, step)
            assert step["gradient"] < 1e-4, (name, step)  # each tensor against its own size, as in `same_gradients`
            assert (step["share"] < 1.2 / RANKS) == ("fsdp" in name), (name, step)
            if name.startswith("sequence:"):
                assert len(step["tokens"]) == 4 and max(step["tokens"]) == -(-53 // RANKS), (name, step)
            elif not name.startswith("chunks"):
                assert len(step["tokens"]) == 4 // RANKS * (2 if "sequence" in name else 1), (name, step)


def test_dpo_on_several_ranks_takes_trls_step(tmp_path, datasets_cache):
    pytest.importorskip("trl")
    from tests.parallel.pairs_worker import CASES
    from tests.training.pairs import trls

    done = torchrun("-m", "tests.parallel.pairs_worker", tmp_path, ranks=RANKS)
    assert done.returncode == 0, done.stderr[-6000:]
    for (kind, lora, way), (gradients, log, tokens, share) in zip(
        CASES, torch.load(tmp_path / "steps.pt"), strict=True
    ):
        wanted = trls(tmp_path, kind, lora)
        same_gradients(gradients, wanted.gradients, 1e-5 if kind != "qwen3_5_text" else 1e-4)  # it rounds more
        for name in ("loss", "rewards/margins", "logps/chosen"):
            assert log[name] == pytest.approx(wanted.log[name], rel=1e-5, abs=1e-5), (kind, way, name)
        assert (share < 1.2 / RANKS) == ("fsdp" in way)
        most = 1.05 if kind == "gemma2" else 0.8  # our backbone also reads each prompt only once
        assert "sequence_parallel_size" not in way or tokens < most * wanted.tokens / RANKS


@pytest.fixture
def recipe(tmp_path):
    stock("bamba").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("".join(f"Line {n} of the text.\n" for n in range(60)))
    settings = "--model model --data text.txt --max_length 64 --method yarn --verdict_rows 1 --max_steps 2 --use_cpu"
    settings += " --optim sgd --learning_rate 0.1"
    return ["train", *settings.split(), "--json"]


@pytest.mark.parametrize("flags", ["", "--lora_rank 2 --lora_also_train norms"])
def test_a_recipe_on_two_ranks_ends_as_on_one(flags, recipe, tmp_path, datasets_cache, monkeypatch):
    from hf_longctx.cli import main

    recipe += flags.split()
    split = ["--sequence_parallel_size", 2, "--fsdp", "--output_dir", "two"]
    done = torchrun("-m", "hf_longctx", *recipe, *split, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main([*recipe, "--per_device_train_batch_size", "2", "--output_dir", "one"])
    assert json.loads(done.stdout[done.stdout.index("{") :])["output_dir"] == "two"
    reports = [json.loads((tmp_path / name / "report.json").read_text())["perplexity"] for name in ("one", "two")]
    assert reports[0] and all(two == pytest.approx(one, rel=1e-4) for one, two in zip(*reports, strict=True))
    found = load_file("two/model.safetensors")
    for name, wanted in load_file("one/model.safetensors").items():
        close(found[name], wanted, 1e-5)


def test_recall_in_shards_gives_one_ranks_update_and_no_rank_holds_the_model(cli, tmp_path):
    stock("llama", num_hidden_layers=8).save_pretrained("llama")
    line = "train --model llama --objective recall --max_length 128 --data texts --eval_documents 0 --use_cpu"
    line += " --max_steps 3 --warmup_steps 0 --optim sgd --learning_rate 0.1 --method yarn"
    worker = ROOT / "tests/parallel/recall_worker.py"
    done = torchrun(worker, *line.split(), "--fsdp", "--output_dir", "two", cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    cli(f"{line} --per_device_train_batch_size 2 --output_dir one")
    cli(f"{line.replace('rate 0.1', 'rate 0')} --per_device_train_batch_size 2 --output_dir start")

    start, one, two = (parameters_to_vector(from_checkpoint(name).parameters()) for name in ("start", "one", "two"))
    assert (two - one).norm() < 1e-3 * (one - start).norm()
    assert all(int((tmp_path / f"held-{rank}").read_text()) < 0.7 * start.nbytes for rank in range(2))


def test_a_rank_that_dies_ends_the_run(recipe, tmp_path):
    (tmp_path / "dying.py").write_text("""
import os, signal
from hf_longctx.cli import main
from hf_longctx.parallel.split import Split
if os.environ["RANK"] == "1":
    Split.by_heads = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main()
""")
    done = torchrun("dying.py", *recipe, "--sequence_parallel_size", 2, "--output_dir", "out", cwd=tmp_path)
    assert done.returncode != 0 and "SIGKILL" in done.stderr and not (tmp_path / "out" / "report.json").exists()
