"""What the user types is heeded or refused, and what is printed is whole."""

import json
import logging
import re
from pathlib import Path

import pytest
import torch

from hf_longctx import LongCtxTrainer, from_checkpoint
from hf_longctx.cli import main
from hf_longctx.cli.common import print_table, report
from hf_longctx.outputs.whole import locked
from tests.helpers import tokenizer


def test_every_file_is_read(cli):
    line = "generate llama --max-new-tokens 1 --max-length 4096 --json"
    a, b, both = (
        cli(line + files)["answers"][0]["prompt_tokens"]
        for files in (" --file texts/a.txt", " --file texts/b.txt", " --file texts/a.txt --file texts/b.txt")
    )
    assert both == a + b + len("\n\n")


def test_flags_that_would_be_passed_over(cli):
    assert "--max-length" in cli("generate llama --question Who? --method linear", fails=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("extend llama out --max-length 64 --max_length=128", "--max-length is given 2 times"),
        ("generate llama --question Who? --chat --no-chat", "--chat or --no-chat is given 2 times"),
        ("plan llama --length 8 --devices 1 --devices 2", "--devices is given 2 times"),
        ("extend llama out --max-length 64 --param factor=2 --param factor=4", "factor is given as both"),
        ("eval recall llama --samples 2000000000", "samples must be at most 100,000"),
        (f"generate llama --question Who? --max-new-tokens {2**31 - 1}", "but the model reads 32"),
        ("window llama out --data texts --keep nan", "must be a finite number"),
    ],
)
def test_a_value_that_would_be_lost_or_never_end_is_refused(line, cause, cli):
    Path("llama/model.safetensors").unlink()
    assert cause in cli(line, fails=True)


def test_a_log_holds_no_bars(cli, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main(["eval", "perplexity", "llama", "--data", "texts", "--length", "16", "--short-length", "0"])
    assert not re.search("[\r\x1b]", capsys.readouterr().err)


@pytest.mark.parametrize(
    "line",
    [
        "extend llama out --max-length {}",
        "extend llama out --max-length 64 --method sliding_window --param sliding_window={}",
        "generate llama --question Who? --max-length {}",
        "generate llama --question Who? --max-new-tokens {}",
        "data inspect texts --tokenizer llama --length {}",
        "data synthesize texts --form retrieval --tokenizer llama --output out --length {}",
        "eval perplexity llama --data texts --output out --length {}",
        "eval recall llama --output out --lengths {}",
        "eval retrieval llama --output out --lengths 1k,{}",
        "eval longbench llama --data texts --output out --window {}",
        "eval decay llama --max-length {}",
        "plan transformer --length 8 --source-length {}",
        "train --model llama --data texts --output_dir out --max_length {}",
    ],
)
def test_an_absurd_length_is_refused_before_the_model_loads(line, cli):
    Path("llama/model.safetensors").unlink()
    assert re.search("must (be at most|lie between)", cli(line.format(10**20), fails=True)) and not Path("out").exists()


def test_a_second_evaluation_leaves_the_first_s_files(cli, monkeypatch):
    monkeypatch.setattr("hf_longctx.evaluation.reports.files.find_spec", lambda _: None)  # plots are slow
    record = {"input": "Who?", "context": "Rain fell. " * 9, "answers": ["Kiko"]}
    Path("musique.jsonl").write_text(f"{json.dumps(record)}\n" * 2)
    line = "eval longbench llama --data musique.jsonl --window 80 --output run --json"
    assert cli(line)["output_dir"] == "run"
    first = {path: path.read_bytes() for path in (Path("run/report.json"), *Path("run").glob("predictions/*/*"))}
    assert cli(f"{line} --limit 1")["output_dir"] == cli(f"{line} --limit 1")["output_dir"] == "run/run-2"
    assert len(first) == 2 and first == {path: path.read_bytes() for path in first}
    assert len(Path("run/run-2/predictions/truncate/musique.jsonl").read_text().splitlines()) == 1
    assert [found["limit"] for found in cli("eval compare run --json")["longbench"]] == [None, 1]


def test_greedy_decoding_ignores_the_checkpoints_penalties(cli):
    line = "generate llama --question Who? --max-new-tokens 24 --max-length 64 --json"
    wanted = cli(line)
    Path("llama/generation_config.json").write_text(json.dumps({"repetition_penalty": 5.0, "no_repeat_ngram_size": 1}))
    assert cli(line) == wanted


def test_output_is_whole_and_literal(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    print_table("runs", ["name", *"abcdefgh"], [["a:smile:", *["0.0123"] * 8]])
    report(lambda: {"perplexity": float("inf")}, print, as_json=True)
    out = capsys.readouterr().out
    assert "a:smile:" in out and out.count("0.0123") == 8 and out.endswith('{"perplexity": null}\n')


def test_arguments_for_the_chat_template(cli):
    Path("llama/chat_template.jinja").write_text("{{ messages[-1].content }}{{ '!!!' if thinking is false }}")
    line = "generate llama --question Who? --max-new-tokens 1 --json"
    (told,), (usual,) = cli(f"{line} --template-arg thinking=False")["answers"], cli(line)["answers"]
    assert told["prompt_tokens"] == usual["prompt_tokens"] + 3
    assert "no variable" in cli(f"{line} --template-arg thought=false", fails=True)


TRAIN = "train --model llama --output_dir out --max_steps 1 --eval_documents 0 --save_strategy no"


def write_chat(question):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes."}]
    Path("chat.jsonl").write_text(json.dumps({"messages": turns}))


def test_a_model_stops_where_its_answers_ended(cli):
    words = tokenizer()
    words.add_special_tokens({"extra_special_tokens": ["~"]})
    words.chat_template = "{% for m in messages %}{{ m.content }}~{% endfor %}"
    words.save_pretrained("llama")
    write_chat("Ready?")
    cli(f"{TRAIN} --data chat.jsonl")
    stops = json.loads(Path("out/generation_config.json").read_text())["eos_token_id"]
    assert stops == [0, words.convert_tokens_to_ids("~")]


def test_runs_that_could_not_do_what_was_asked(cli):
    write_chat("Ready?" * 20)
    cut = f"{TRAIN} --data chat.jsonl --overflow truncate --cut_answers"
    assert "No answer is left" in cli(cut, fails=True) and "No answer is left" in cli(f"{cut} --streaming", fails=True)
    sources = [
        json.dumps({"path": f"texts/{name}.txt", "weight": weight}) for name, weight in {"a": 1e9, "b": 1}.items()
    ]
    assert "Bring them closer" in cli(f"{TRAIN} --data", *sources, fails=True)
    with locked(Path("out")):
        assert "Another run" in cli(f"{TRAIN} --data texts --resume", fails=True)
    assert not Path("out").exists()


def test_a_stream_is_shuffled(cli, monkeypatch):
    Path("sorted.jsonl").write_text("".join(json.dumps({"input_ids": [n] * 8}) + "\n" for n in range(3, 90)))
    seen, step = [], LongCtxTrainer.training_step

    def watched(trainer, model, batch, *rest):
        seen.append(int(batch["input_ids"][0, 0]))
        return step(trainer, model, batch, *rest)

    monkeypatch.setattr(LongCtxTrainer, "training_step", watched)
    cli(f"{TRAIN} --data sorted.jsonl --streaming --max_length 8 --max_steps 6")
    assert len(set(seen)) == 6 and max(seen) > 20


@pytest.mark.parametrize(("most_bytes", "flags"), [(100_000, "--lora_rank 2"), (250_000, "")])
def test_a_full_disk_ends_training_with_one_line_and_the_run_resumes(most_bytes, flags, cli):
    resource = pytest.importorskip("resource")
    line, limits = f"{TRAIN} --data texts --save_strategy steps {flags}", resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        message = cli(line, fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Is the disk full?" in message
    cli(f"{line} --resume")
    assert from_checkpoint("out").config.history["runs"][0]["progress"]["steps"] == "1 of 1"


def test_a_lora_run_does_not_warn_of_another_model_type(cli, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    cli(f"{TRAIN} --data texts --lora_rank 2 --save_strategy steps")
    assert Path("out/checkpoint-1/adapter_config.json").is_file() and "instantiate" not in caplog.text


@pytest.mark.parametrize(
    "line",
    [
        "eval perplexity llama --data texts",
        "eval retrieval llama --data texts --lengths 300 --samples 1 --depths 0",
        "extend llama long --max-length 64 --method longrope --search texts --budget 1",
    ],
)
def test_a_faulty_file_can_be_left_out_wherever_text_is_read(line, cli):
    Path("texts/0.txt").write_bytes(b"caf\xe9")
    assert "--skip-bad-rows" in cli(line, fails=True)
    cli(f"{line} --skip-bad-rows")


def test_every_command_that_takes_text_has_the_flag(cli):
    for command in ("chat", "window", "eval recall", "eval verdict", "eval served", "data synthesize"):
        assert "--skip-bad-rows" in cli(f"{command} --help")


def test_a_search_on_a_cpu_measures_in_float32_and_saves_the_type_that_it_found(cli):
    from_checkpoint("llama", dtype="bfloat16").save_pretrained("half")
    search = "--max-length 64 --method longrope --search texts --budget 1 --tokenizer llama"
    cli(f"extend half found {search}")
    cli(f"extend half wanted {search} --dtype float32")
    assert Path("found.search.json").read_text() == Path("wanted.search.json").read_text()
    assert from_checkpoint("found", dtype="auto").dtype == torch.bfloat16


def test_plots_and_cards_are_written_under_a_lock(cli):
    cli("eval perplexity llama --data texts --output run")
    lines = {"a.png": "eval decay llama --max-length 64 --output", "b.png": "eval compare run --plot"}
    for output, line in (lines | {"llama": "eval compare run --card"}).items():
        with locked(Path(output)):
            assert "Another run" in cli(f"{line} {output}", fails=True)


def test_a_question_with_half_an_emoji_is_named(cli):
    Path("q.jsonl").write_text(r'{"context": "cut here \ud83d", "question": "Where?", "answer": "here"}')
    assert "q.jsonl, line 1" in cli("eval qa llama llama --data q.jsonl", fails=True)
