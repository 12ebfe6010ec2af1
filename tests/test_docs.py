"""The manual is short, its links lead somewhere, and its Python, its recipes and its commands run.

A small Llama stands in for every model, and made-up files for the data. Nothing can reach a server.
"""

import glob
import json
import random
import re
import shutil
import socket
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import typer

import hf_longctx as lc
from hf_longctx.checkpoints.families import FAMILIES
from hf_longctx.cli import app, main
from hf_longctx.layers.block import MIXERS
from hf_longctx.messages import InputError
from hf_longctx.models.extension import METHODS
from hf_longctx.training.recipe.settings import read_settings
from hf_longctx.training.stages import STAGES
from tests.helpers import ROOT, stock, tokenizer
from tests.manual import MANUAL, blocks, broken_links, commands

PAGES = [*MANUAL, *ROOT.glob("CHANGELOG.md"), *sorted(ROOT.glob("model_cards/*.md"))]
WITH_CODE = [page for page in PAGES if re.search("```(python|yaml|sh)", page.read_text("utf-8"))]
# The walk-through needs a server, and has a test of its own.
WITH_COMMANDS = [page for page in MANUAL if any(commands(page.read_text("utf-8"))) and page.stem != "walkthrough"]

_HUB_MODEL = re.compile(r"HuggingFaceTB/[\w.-]+|EleutherAI/[\w.-]+|Qwen/[\w.-]+")
_SMALLER = {"max-length": "1024", "length": "512", "lengths": "512", "window": "256", "depths": "0.5", "samples": "1"}
_SMALLER |= {"budget": "2", "limit": "1", "count": "2", "max-new-tokens": "2", "search-documents": "1"}
_SMALLER |= {"tasks": "passkey"}  # the others need more room
_SMALLER_RUN = {"max-steps": "1", "eval-documents": "0", "save-strategy": "no"}
_MODELS = ("model", "tuned", "tokenizer", "folder")
_DATA = ("data", "eval_data", "file", "search", "source", "target", "document_ids")


def named(page):
    return page.relative_to(ROOT).as_posix()


def slow_if_it_trains(page):
    trains = any("train_recall(" in code for code in blocks(page.read_text("utf-8"), "python"))
    return pytest.param(page, marks=[pytest.mark.slow] if trains else [])


@pytest.fixture(autouse=True)
def _offline_and_restored(monkeypatch):
    """adding.md and stages.md add to these tables."""

    def refuse(_, address):
        pytest.fail(f"The manual's code tried to reach {address}.")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    with mock.patch.dict(MIXERS), mock.patch.dict(FAMILIES), mock.patch.dict(METHODS), mock.patch.dict(STAGES):
        yield


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) <= 20_000


def test_every_link_leads_to_its_file_and_its_heading():
    assert {named(page): links for page in PAGES if (links := broken_links(page))} == {}


@pytest.mark.parametrize("page", [slow_if_it_trains(page) for page in WITH_CODE], ids=named)
def test_the_python_runs_and_the_recipes_and_commands_are_valid(page, cli):
    stock("llama", eos_token_id=0, bos_token_id=None, max_position_embeddings=96).save_pretrained("llama")
    text, names = _HUB_MODEL.sub("llama", page.read_text("utf-8")), {}
    for code in blocks(text, "python"):
        exec(code.replace("builtin:python", "texts"), names)
    for recipe in blocks(text, "yaml"):
        Path("recipe.yaml").write_text(recipe)
        assert read_settings(Path("recipe.yaml"))
    for _, words in commands(text.replace("MODEL", "llama")):
        check_command(words)


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=named)
def test_the_commands_run(page, cli, monkeypatch, capsys):
    stock("llama", eos_token_id=0, bos_token_id=None, max_position_embeddings=512).save_pretrained("llama")
    monkeypatch.setattr("sys.stdin", mock.Mock(readline=lambda: "", isatty=lambda: False))
    for program, words in commands(_HUB_MODEL.sub("llama", page.read_text("utf-8"))):
        if program == "hf-longctx" and runs_here(words):
            words = with_stand_ins(words)
            with pytest.raises(SystemExit) as stop:
                main(words)
            assert stop.value.code in (None, 0, 3), (words, capsys.readouterr().err[-500:])  # 3: the model is no good


def find_command(words):
    """Return the real command that the words name, its context, and the words that follow its name."""
    command, context, rest = typer.main.get_command(app), None, list(words)
    while hasattr(command, "commands"):
        context = command.make_context("hf-longctx", [], parent=context, resilient_parsing=True)
        command = command.commands[rest.pop(0)]
    return command, context, rest


def check_command(words):
    command, parent, rest = find_command(words)
    flags = command.make_context(words[0], rest, parent=parent).args
    if words[0] == "train":
        recipe = None if flags[0].startswith("-") else ROOT / flags.pop(0)
        if recipe and not recipe.exists():  # one of the reader's own
            recipe, flags = None, ["--model", "llama", "--data", "texts", "--output_dir", "out", *flags]
        try:
            read_settings(recipe, flags)
        except InputError as error:
            assert "Launch with torchrun" in str(error)  # the flags were read, and need several ranks


def runs_here(words):
    """Whether a command needs no server, converter, writing model or recipe. Those have tests of their own."""
    needs_more = {"doctor", "--server", "--writer"} & set(words) or any(w.endswith((".yaml", ".gguf")) for w in words)
    return not needs_more and (words[0] != "push" or "--dry-run" in words)


def with_stand_ins(words):
    """Make a command small, and the files that it reads, unless an earlier one has written them."""
    command, parent, rest = find_command(words)
    words = [found for word in words for found in (sorted(glob.glob(word)) if "*" in word else None) or [word]]
    flags = {word[2:].replace("_", "-"): at + 1 for at, word in enumerate(words) if word.startswith("--")}
    if words[0] == "train":
        given = {name.replace("-", "_"): words[at] for name, at in flags.items() if at < len(words)}
        added = _SMALLER_RUN
    else:
        given = command.make_parser(command.context_class(command, parent)).parse_args(args=rest)[0]
        takes = {option.name.replace("_", "-") for option in command.params}
        added = {name: _SMALLER[name] for name in takes & {"samples", "lengths", "depths", "max-new-tokens"}}
    if words[1] == "longbench":
        added |= {"data": "2wikimqa.jsonl", "tasks": "2wikimqa"}
        given["data"] = "2wikimqa.jsonl"
    for name, value in (_SMALLER | added).items():
        if name in flags:
            words[flags[name]] = value
        elif name in added:
            words += [f"--{name}", value]

    for name in filter(None, map(given.get, _MODELS)):
        if not Path(name).exists() and name != "transformer":
            lc.from_checkpoint("llama").save_pretrained(name)
            tokenizer().save_pretrained(name)
    for value in filter(None, map(given.get, _DATA)):
        for name in [value] if isinstance(value, str) else value:
            write_data(name.removeprefix("repo:"), short=words[0] in ("generate", "chat"))
    for name in filter(None, map(given.get, ("output", "output_dir"))):  # a page may show several ways to one folder
        shutil.rmtree(name, ignore_errors=True)
    return words


def write_data(name, short):
    path = Path(name)
    if path.exists() or name.startswith("builtin:"):
        return
    rng = random.Random(name)
    sentences = [" ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(6)) + "." for _ in range(240)]
    text = "\n".join(sentences[:2] if short else sentences)
    if name.endswith("/") or (name.islower() and not path.suffix):
        path /= "book.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pdf":
        from tests.data.test_documents import write_pdf

        write_pdf(path, sentences[:2])
    elif path.stem == "2wikimqa":
        path.write_text(json.dumps({"context": text[:600], "input": "Who?", "answers": ["Kiko"]}))
    elif path.suffix == ".jsonl":
        path.write_text(json.dumps({"context": text[:100], "question": "Who?", "answer": "Kiko"}))
    else:
        path.write_text("\n".join(f"document {n // 4}" for n in range(240)) if path.suffix == ".tsv" else text)
