"""Programs written against a release keep working, and what they stored keeps opening."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.models.config import FORMAT_VERSION
from tests.compatibility import surface
from tests.compatibility.record import IDS
from tests.helpers import close, logits


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path, monkeypatch):
    """Works in a copy of one format version's files, and gives their logits."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(f"format-{request.param}"), tmp_path / "stored"))
    return load_file("logits.safetensors")


def test_public_names_signatures_and_flags():
    pinned, current = surface.pinned(), surface.current()
    assert surface.breaks(pinned, current) == []
    assert pinned == surface.promised(current, pinned), "Pin what is new: python -m tests.compatibility.surface"


def test_only_what_the_manual_shows_is_promised(tmp_path):
    (page := tmp_path / "page.md").write_text("Call `f(a, b)` with care, or:\n\n```sh\nrun --top_k 3\n```\n")
    found = {"lc.f": ["0.a", "1.b=1", "care=2", "old=3"], "lc.g": ["0.x"], "tool run": ["--top-k=1", "--seed=0"]}
    wanted = {"lc.f": ["0.a", "1.b=1", "old=3"], "tool run": ["--top-k=1"]}
    assert surface.promised(found, {"lc.f": ["old=3"]}, [page]) == wanted


def test_what_counts_as_a_break():
    old = {"f": ["0.a", "b=1"]}
    assert not surface.breaks(old, {"f": ["0.a=None", "1.c=0", "b=1", "**"], "g": ["0.x"]})
    for new in (["0.c=0", "1.a", "b=1"], ["0.a", "b=2"], ["0.a", "b=1", "c"]):
        assert surface.breaks(old, {"f": new})
    assert surface.breaks(old, {})


@pytest.mark.parametrize("name", ["decoder", "hybrid", "adapter"])
def test_a_stored_model_gives_its_logits(name, stored):
    load = lc.from_checkpoint if name == "adapter" else AutoModelForCausalLM.from_pretrained
    close(logits(load(name), IDS)[0], stored[name])


def test_a_stored_run_resumes(cli, stored, caplog):
    cli("train recipe.yaml --resume")
    assert "Resuming from" in caplog.text
    close(logits(lc.from_checkpoint("run"), IDS)[0], stored["run"], 1e-4)


@pytest.mark.parametrize("path", ["decoder/config.json", "adapter/longctx_adapter.json", "hybrid/provenance.json"])
def test_a_newer_format_is_refused(path, cli, stored):
    path = Path(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    command = f"push {path.parent} me/x --dry-run" if "provenance" in path.name else f"convert {path.parent} out"
    assert "Upgrade hf_longctx" in cli(command, fails=True)
