"""Several gloo ranks on 127.0.0.1. Set LONGCTX_TEST_RANKS=4 for four."""

import json
import os

import pytest
from safetensors.torch import load_file

from tests.helpers import close, stock, tokenizer, torchrun

RANKS = int(os.environ.get("LONGCTX_TEST_RANKS", "2"))
pytestmark = pytest.mark.slow


def test_every_way_gives_one_processs_step_and_really_splits_the_work(tmp_path):
    done = torchrun("-m", "tests.parallel.worker", tmp_path, ranks=RANKS)
    assert done.returncode == 0, done.stderr[-6000:]
    for rank in range(RANKS):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results["resumed"] and len(results["steps"]) == 30
        for name, step in results["steps"].items():
            assert max(step["loss"], step["update"]) < 1e-5, (name, step)
            assert step["gradient"] < 1e-4, (name, step)  # each tensor against its own size, as in `same_gradients`
            assert (step["share"] < 1.2 / RANKS) == ("fsdp" in name), (name, step)
            if name.startswith("sequence:"):
                assert len(step["tokens"]) == 4 and max(step["tokens"]) == -(-53 // RANKS), (name, step)
            elif not name.startswith("chunks"):
                assert len(step["tokens"]) == 4 // RANKS * (2 if "sequence" in name else 1), (name, step)


@pytest.fixture
def recipe(tmp_path):
    stock("bamba").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("".join(f"Line {n} of the text.\n" for n in range(60)))
    settings = "--model model --data text.txt --max_length 64 --max_steps 2 --use_cpu --optim sgd --learning_rate 0.1"
    return ["train", *settings.split(), "--json"]


def test_a_recipe_on_two_ranks_ends_as_on_one(recipe, tmp_path, datasets_cache, monkeypatch):
    from hf_longctx.cli import main

    split = ["--sequence_parallel_size", 2, "--fsdp", "--output_dir", "two"]
    done = torchrun("-m", "hf_longctx", *recipe, *split, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main([*recipe, "--per_device_train_batch_size", "2", "--output_dir", "one"])
    assert json.loads(done.stdout[done.stdout.index("{") :])["output_dir"] == "two"
    found = load_file("two/model.safetensors")
    for name, wanted in load_file("one/model.safetensors").items():
        close(found[name], wanted, 1e-5)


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
