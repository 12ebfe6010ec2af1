"""What the user types is heeded or refused, and what is printed is whole."""

import json
from pathlib import Path

from hf_longctx.cli.common import print_table, report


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
