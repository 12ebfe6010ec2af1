"""What the user types is heeded or refused, and what is printed is whole."""

import json
from pathlib import Path

from hf_longctx import LongCtxTrainer
from hf_longctx.cli.common import print_table, report
from hf_longctx.training.resume import only_run_in
from tests.helpers import tokenizer


def test_every_file_is_read(cli):
    line = "generate llama --max-new-tokens 1 --max-length 4096 --json"
    a, b, both = (
        cli(line + files)["prompt_tokens"]
        for files in (" --file texts/a.txt", " --file texts/b.txt", " --file texts/a.txt --file texts/b.txt")
    )
    assert both == a + b + len("\n\n")


def test_flags_that_would_be_passed_over(cli):
    assert "one --question" in cli("generate llama --question Who? --question=Why?", fails=True)
    assert "--max-length" in cli("generate llama --question Who? --method linear", fails=True)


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
    assert cli(f"{line} --template-arg thinking=False")["prompt_tokens"] == cli(line)["prompt_tokens"] + 3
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
    assert "No answer is left" in cli(f"{TRAIN} --data chat.jsonl --overflow truncate --cut_answers", fails=True)
    sources = [
        json.dumps({"path": f"texts/{name}.txt", "weight": weight}) for name, weight in {"a": 1e9, "b": 1}.items()
    ]
    assert "Bring them closer" in cli(f"{TRAIN} --data", *sources, fails=True)
    with only_run_in(Path("out")):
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
