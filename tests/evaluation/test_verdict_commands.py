"""The commands that measure recall or give a verdict."""

import json
from pathlib import Path

import pytest

import hf_longctx as lc
from hf_longctx.cli import main
from hf_longctx.data.corpus import texts_of
from hf_longctx.data.reading.sources import as_source
from hf_longctx.evaluation import judging
from hf_longctx.evaluation.quiz.texts import STAND_IN, stand_in_texts
from tests.evaluation.solver import prose
from tests.helpers import stock, tiny


@pytest.fixture
def book(cli):
    """And a model that is long enough for a row of the measure."""
    stock("llama", eos_token_id=0, bos_token_id=None, max_position_embeddings=512).save_pretrained("llama")
    Path("book.txt").write_text(prose(4000).replace(". ", ".\n"))


@pytest.fixture
def no_plots(monkeypatch):
    """A plot of recall takes over a second, so only the tests of cards draw one."""
    monkeypatch.setattr("hf_longctx.evaluation.reports.files.plot", lambda *_: None)


def test_the_command_and_files_as_windows_saves_them(cli, book, no_plots):
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + Path("book.txt").read_bytes().replace(b"\n", b"\r\n"))
    clean, windows = (cli(f"eval recall llama --data {n}.txt --lengths 640,1k --json") for n in ("book", "windows"))
    assert clean["lengths"] == windows["lengths"] and [row["length"] for row in clean["lengths"]] == [640, 1024]
    assert "llama at 1,024" in cli(f"eval compare {clean['output_dir']}")


def test_the_default_text_is_none_that_a_recipe_trains_on(cli, book):
    Path("mine.jsonl").write_text(json.dumps({"text": "Boats leave at six.", "question": "When?", "answer": "six"}))
    report = cli("eval recall llama --samples 1 --questions mine.jsonl --column context=text --json")
    assert report["data"] == [STAND_IN, "mine.jsonl"] and report["lengths"][0]["kinds"]["own"]["samples"] == 1


def test_a_failed_verdict_keeps_the_model_and_exits_with_3(cli, book, no_plots, capsys, monkeypatch):
    rise = judging._rise
    monkeypatch.setattr(judging, "_rise", lambda losses, _: rise(losses, -0.5))  # no model halves its perplexity
    for command in ("extend llama out --max-length 640 --verdict", "eval verdict llama out"):
        with pytest.raises(SystemExit, match="3"):
            main([*command.split(), "--data", "book.txt", "--samples", "3"])
        assert capsys.readouterr().out.startswith("The extension failed: ")
    assert json.loads(Path("out/report.json").read_text())["verdict"]["worked"] is False
    assert lc.from_checkpoint("out").config.context_length == 640


def test_extend_gives_a_verdict_on_request(cli, book):
    assert "verdict" not in cli("extend llama plain --max-length 1024 --json")
    verdict = cli("extend llama out --max-length 1024 --stock --verdict --data book.txt --samples 1 --json")["verdict"]
    assert (verdict["original"]["length"], verdict["final"]["length"]) == (512, 1024)
    assert verdict["sentence"] in Path("out/README.md").read_text().replace("\\", "").replace("&#x27;", "'")


def test_an_original_with_a_window_in_every_layer_is_measured_within_it(cli, book):
    """At its stated length it sees few of the sources, and any model would keep up with it."""
    model = lc.from_checkpoint("llama")
    model.config.update({"max_position_embeddings": 768, "sliding_window": 512})
    model.save_pretrained("llama")
    options = "--data book.txt --samples 1 --json"
    after_extending = cli(f"extend llama out --max-length 1024 --verdict {options}")["verdict"]
    for verdict in (after_extending, cli(f"eval verdict llama out {options}")):
        assert (verdict["original"]["length"], verdict["final"]["length"]) == (512, 1024)


@pytest.mark.slow
def test_the_verdicts_of_several_models_are_compared_on_one_card(cli, book):
    judged = "--verdict --data book.txt --samples 1 --json"
    grouped = cli(f"extend llama grouped --max-length 1024 --method self_extend {judged}")["verdict"]
    training = "--max_length 1024 --row_length 32 --max_steps 1 --data texts --eval_data book.txt --verdict_rows 1"
    tuned = cli(f"train --model llama --method yarn {training} --output_dir tuned --json")["verdict"]
    assert cli("eval compare grouped tuned --card tuned --json") == {"verdict": [grouped, tuned]}
    card = Path("tuned/README.md").read_text().replace("\\", "").replace("&#x27;", "'")
    assert "| floor | original at 512 | grouped at 1,024 | tuned at 1,024 |" in card
    assert "(verdict.png)" in card and Path("tuned/verdict.png").read_bytes().startswith(b"\x89PNG")
    assert f"- grouped: {grouped['sentence']}" in card and f"\n{tuned['sentence']}\n" in card

    Path("other.txt").write_text(Path("book.txt").read_text()[1000:])
    cli(f"extend llama other --max-length 1024 {judged.replace('book', 'other')}")
    cli("eval compare tuned other --card other")
    assert "| original of other at 512 | other at 1,024 |" in Path("other/README.md").read_text()

    cli("extend llama plain --max-length 1024")
    assert "plain has no verdict" in cli("eval compare plain tuned", fails=True)


@pytest.mark.parametrize("files", [1, 40])
def test_fine_tuning_is_judged_on_the_rows_that_extend_reads(files, cli, book, no_plots):
    lines = Path("book.txt").read_text().splitlines()
    Path("held").mkdir()
    for number in range(files):
        Path(f"held/{number:02}.txt").write_text("\n".join(lines[number::files]))
    extended = cli("extend llama extended --max-length 640 --verdict --data held --samples 2 --json")["verdict"]
    training = "--max_length 640 --row_length 32 --max_steps 1 --data texts --eval_data held --verdict_rows 2"
    tuned = cli(f"train --model llama --method yarn {training} --output_dir tuned --json")["verdict"]
    assert tuned["data"] == ["held"] and tuned["original"] == extended["original"]


@pytest.mark.slow
def test_after_stages_the_original_is_the_user_s_model(cli, book):
    stages = "[{objective: pretrain, max_length: 768, learning_rate: 1e-2}, {objective: recall, max_length: 1024}]"
    Path("r.yaml").write_text(f"model: llama\ndata: texts\neval_data: book.txt\nverdict_rows: 1\nstages: {stages}")
    command = "train r.yaml --max_steps 2 --output_dir out --resume"
    report = cli(f"{command} --json")
    untouched = cli("eval recall llama --data book.txt --lengths 512,1024 --samples 1 --json")["lengths"][0]
    assert untouched.items() <= report["verdict"]["original"].items()
    assert report["verdict"]["final"]["length"] == 1024 and "verdict" not in report["earlier_stages"][0]

    saved = Path("out/model.safetensors").stat().st_mtime_ns  # a run that was stopped during the verdict
    Path("out/report.json").write_text(json.dumps({name: v for name, v in report.items() if name != "verdict"}))
    assert report["verdict"]["sentence"] in cli(command) and Path("out/model.safetensors").stat().st_mtime_ns == saved
    cli("export out plain")
    assert "### Verdict" in Path("plain/README.md").read_text()


def test_the_stand_in_text_is_in_no_built_in_corpus():
    def stretches(texts):
        lines = [line.strip() for text in texts for line in text.splitlines() if len(line.strip()) > 20]
        return set(zip(lines, lines[1:], lines[2:], lines[3:]))

    built_in = stretches(
        text for name in ("python", "reference") for text in texts_of(as_source(f"builtin:{name}").open())
    )
    stand_in = stretches(stand_in_texts())
    assert len(stand_in) > 10_000 and len(stand_in & built_in) < len(stand_in) / 200  # a few licences and idioms


@pytest.mark.parametrize(
    ("stages", "wanted"),
    [
        ("[{data: texts}]", "standard packages"),
        ("[{data: book.txt}, {data: texts, eval_data: book.txt}]", "held-out parts"),
        ("[{data: book.txt, eval_documents: 0}, {data: texts, eval_data: book.txt}]", "standard packages"),
        ("[{data: book.txt, max_length: 600}, {data: book.txt}]", "standard packages"),
    ],
    ids=["too little", "an earlier stage's", "trained on", "trained on in part"],
)
def test_the_verdict_reads_no_text_that_a_stage_trained_on(stages, wanted, cli, book, no_plots):
    shared = "model: llama\nmax_length: 640\nrow_length: 32\nmax_steps: 1\neval_documents: 1\nverdict_rows: 1"
    Path("r.yaml").write_text(f"{shared}\nmethod: yarn\nstages: {stages}")
    (name,) = cli("train r.yaml --output_dir out --json")["verdict"]["data"]
    assert wanted in name and wanted in Path("out/README.md").read_text().replace("\\", "")


def test_the_notice_on_an_untrained_extension_comes_once(caplog):
    for _ in range(2):
        lc.extend_context(tiny(), 128)
    assert caplog.text.count("may lose much of its recall") == 1


def test_recall_training_within_the_stated_length_is_judged_from_the_original_s_reach(cli, book, no_plots, monkeypatch):
    monkeypatch.setattr("hf_longctx.evaluation.saved_verdict.find_reach", lambda reader, text, stated, rows: 448)
    line = "train --model llama --objective recall --data book.txt --max_steps 1 --verdict_rows 1 --use_cpu"
    verdict = cli(f"{line} --output_dir out --json")["verdict"]
    assert (verdict["original"]["length"], verdict["final"]["length"]) == (448, 512)
    assert lc.from_checkpoint("out").config.extension is None
