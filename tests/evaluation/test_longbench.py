import json
import re
import zipfile
from pathlib import Path

import pytest

from hf_longctx import InputError, evaluation
from hf_longctx.evaluation import Question, load_longbench
from hf_longctx.evaluation.longbench import records
from hf_longctx.evaluation.longbench.tasks import TASKS
from tests.helpers import SHARED

DATA = SHARED / "longbench"
shared = pytest.mark.skipif(not DATA.is_dir(), reason="needs the sample data")
STORY = "Rain fell all day. " * 60 + "The parrot is called Kiko. " + "Boats came and went.\n" * 60
RECORD = {"input": "What is the parrot called?", "context": STORY, "answers": ["Kiko"], "all_classes": None}


def write(path, *rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))


@shared
def test_the_published_scores(cli):
    pytest.importorskip("jieba")
    wanted = json.loads((DATA / "published_scores.json").read_text())
    found = cli("eval score --json", str(DATA / "predictions"))["scores"]
    assert len(found) == 12 and found == pytest.approx({task: wanted[task] for task in found}, abs=0.005)


@shared
def test_longbench_s_own_files_are_read():
    assert {n: t.max_new_tokens for n, t in TASKS.items()} == json.loads((DATA / "dataset2maxlen.json").read_text())
    assert records.read_prompts(DATA / "dataset2prompt.json").keys() == TASKS.keys()
    assert len(load_longbench(DATA / "records")) == 5


@pytest.mark.parametrize(
    ("task", "prediction", "answer", "score"),
    [
        ("musique", "The red, red fox!", "a red fox", 80),
        ("samsum", "\na b c d\nx y", "a c", 200 / 3),
        ("gov_report", "", "a c", 0),
        ("gov_report", " ".join(f"w{n}" for n in range(1500)), "w0", 200 / 1501),
        ("dureader", "今天 下雨", "今天", 200 / 3),
        ("lsht", "体育或财经", "体育", 50),
        ("passage_retrieval_zh", "段落7，不是段落8", "段落7", 50),
        ("repobench-p", "# next\nx = 12", "x = 13", 83),
    ],
    ids=range(8),
)
def test_metrics_by_hand(task, prediction, answer, score):
    pytest.importorskip("jieba")
    assert TASKS[task].score(prediction, ["?0", answer], ["体育", "财经", "娱乐"]) == pytest.approx(score, abs=1e-4)


def parrot(prompt):
    return "The parrot is called Kiko." if "Kiko" in prompt else "No idea."


@pytest.mark.parametrize("strategy", ["compress", "summarize", "map_reduce"])
def test_the_baselines_find_what_truncation_cuts_and_keep_to_the_window(strategy, scripted):
    reader, question = scripted(parrot), Question(STORY, RECORD["input"], max_new_tokens=20)
    cut = evaluation.truncate(reader, question, 500)
    assert (cut.text, cut.prompt_tokens, cut.prompt_tokens + cut.cut_tokens) == (
        "No idea.",
        480,
        len(question.tokens(reader)),
    )
    assert reader.prompts[0][0].startswith("Rain") and reader.prompts[0][0].endswith("called?\nAnswer:")

    answer = getattr(evaluation, strategy)(reader, question, 500)
    assert "Kiko" in answer.text and max(size for _, size in reader.prompts) <= 500
    assert answer.calls == len(reader.prompts) - 1 and bool(answer.cut_tokens) == (strategy == "compress")
    seen = "".join(text for text, _ in reader.prompts[1:])
    assert strategy == "compress" or len(re.findall("Rain fell all day|Boats came and went", seen)) == 120


def test_a_run_writes_predictions_that_score_the_same(scripted, tmp_path):
    found = {"hotpotqa": [RECORD | {"context": STORY + "{input}"}]}
    options = {"strategies": ["whole", "truncate"], "window": 500, "prompts": {"hotpotqa": "{x} {input} {context}"}}
    report = evaluation.measure_longbench(reader := scripted(parrot), found, **options, predictions=tmp_path)
    assert reader.prompts[0][0] == f"{{x}} {RECORD['input']} {STORY}{{input}}"
    assert report["scores"] == evaluation.score_predictions(tmp_path / "whole")["scores"] == {"hotpotqa": 40}
    assert [report["strategies"]["truncate"]["hotpotqa"][name] for name in ("score", "cut_records")] == [0, 1]


def test_the_command_on_an_archive(cli):
    write("data/2wikimqa.jsonl", *(RECORD | {"_id": f"r{n}"} for n in range(3)))
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.write("data/2wikimqa.jsonl")
    Path("out.txt").write_bytes(b"\xef\xbb\xbfr0\r\n\r\nr2 # wrong\r\n")
    out = cli("eval longbench llama --data data.zip --exclude out.txt --window 300 --strategies truncate,compress")
    assert "n=1" in out and "truncate: 1 records lost" in out
    assert "has no file for narrativeqa" in cli("eval longbench llama --data data --tasks plamo", fails=True)


def test_the_hub_gives_the_archive(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/qasper.jsonl", json.dumps(RECORD))
    served = {("THUDM/LongBench", "data.zip", "dataset"): str(tmp_path / "data.zip")}
    monkeypatch.setattr(records, "hf_hub_download", lambda name, file, repo_type: served[name, file, repo_type])
    assert load_longbench()["qasper"][0]["answers"] == ["Kiko"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [('{"input": ', "not valid JSON"), ("[1]", "a record"), (RECORD | {"answers": []}, "there is no 'answers'")],
    ids=range(3),
)
def test_a_broken_record_is_named(line, cause, tmp_path):
    write(tmp_path / "qasper.jsonl", RECORD, "", line)
    with pytest.raises(InputError, match=rf"qasper\.jsonl, line 3.*{cause}"):
        load_longbench(tmp_path)
