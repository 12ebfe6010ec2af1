"""What a release's commands stored opens whole: models, adapters, reports, a search and a stopped run."""

import json
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import hf_longctx as lc
from tests.compatibility.record_commands import IDS, MODELS, REPORTS, SEARCH
from tests.helpers import close, logits

RELEASES = sorted(Path(__file__).parent.glob("format-*-commands-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    """Works in a copy of one release's files, and gives their logits."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return load_file("logits.safetensors")


def read(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_logits_and_keeps_its_records(name, stored):
    if "qlora" in name:
        pytest.importorskip("bitsandbytes")
    model = lc.from_checkpoint(name, dtype="float32")
    close(logits(model, IDS)[0], stored[name], 1e-4)

    facts = read(f"{name}/provenance.json")
    assert model.config.context_length == facts["context_length"]
    model.save_pretrained("again")
    again = read("again/provenance.json")
    assert (again["runs"], again["layers"]) == (facts["runs"], facts["layers"])
    assert again["extension"] == facts["extension"] or name == "exported"  # its config is plain transformers'


@pytest.mark.parametrize("kind", REPORTS)
def test_a_report_opens_whole(kind, cli, stored):
    (found,) = cli(f"eval compare reports/{kind} --json")[kind]
    assert read(f"reports/{kind}/report.json").items() <= found.items()
    assert re.search(r"\d\.\d|\d%", cli(f"eval compare reports/{kind}"))  # its table holds a score


def test_verdicts_open_whole_and_reports_still_match_their_model(cli, stored):
    found = cli("eval compare grouped recalls --json")["verdict"]
    for verdict, name in zip(found, ["grouped", "recalls"], strict=True):
        assert read(f"{name}/report.json")["verdict"].items() <= verdict.items()
    cli("eval compare reports/perplexity --card recalls")
    assert read("recalls/provenance.json")["evaluations"].keys() >= {"verdict", "perplexity"}
    assert "### Verdict" in Path("recalls/README.md").read_text()


def test_predictions_are_scored_again(cli, stored):
    (folder,) = {path.parent for path in Path("reports/longbench/predictions").rglob("*.jsonl")}
    assert cli(f"eval score {folder} --json")["scores"].keys() == {"2wikimqa"}


def test_a_search_goes_on(cli, stored):
    trials = read("searched.search.json")["trials"]
    shutil.rmtree("searched")
    cli(SEARCH.replace("--budget 2", "--budget 3"))
    found = read("searched.search.json")["trials"]
    assert len(found) == 3 and found[:2] == trials


def test_a_run_of_several_stages_resumes(cli, stored, caplog):
    finished = [path.stat().st_mtime_ns for path in sorted(Path("stages").glob("stage-*/model.safetensors"))]
    report = cli("train stages.yaml --resume --json")
    assert "Resuming from" in caplog.text
    assert [stage["objective"] for stage in report["earlier_stages"]] == ["recall", "window"]
    assert finished == [path.stat().st_mtime_ns for path in sorted(Path("stages").glob("stage-*/model.safetensors"))]
    close(logits(lc.from_checkpoint("stages"), IDS)[0], stored["stages"], 1e-4)
