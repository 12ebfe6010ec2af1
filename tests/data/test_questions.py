"""Questions that a model writes about the user's documents."""

import itertools
import json
import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import hf_longctx as lc
from hf_longctx.data.encode import Encoder
from hf_longctx.data.reading.sources import as_source
from hf_longctx.data.synthesis.grounding import grounded_pair
from hf_longctx.data.synthesis.questions import plan_contexts, write_questions
from hf_longctx.inference.reader import Reader
from hf_longctx.outputs.whole import locked
from tests.data.writer_server import FACT, completion, honest, rooms, serving
from tests.helpers import tokenizer

FORM = "data synthesize docs --form questions --tokenizer llama"
PASSAGE = "Mrs. O'Hara paid 3.5 shillings\nfor the CAFÉ's key, and no more. 東京タワーは港区にある。"


@pytest.fixture
def docs(cli):
    Path("docs").mkdir()
    for name in "abcde":
        Path(f"docs/{name}.txt").write_text(rooms(name))


@pytest.fixture
def server(docs, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as server:
        server.command = f"{FORM} --writer scribe --server {server.url}"
        yield server


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        ("Question: Who paid?\nAnswer: Mrs. O\u2019Hara.", ("Who paid?", "Mrs. O\u2019Hara")),
        ('Sure!\n\n**Question:** How much?\n\n**Answer:** "3.5 shillings".\nMore?', ("How much?", "3.5 shillings")),
        ("question: Why? answer: shillings for the cafe\u0301's key", ("Why?", "shillings for the cafe\u0301's key")),
        ("<think>Question: No?\nAnswer: key</think>Question: どこ\nAnswer\uff1a港区。", ("どこ", "港区")),
        ("Question: How much?\nAnswer: 5 shillings", "ungrounded"),
        ("Question: How much?\nAnswer: 3", "ungrounded"),
        ("Question: What?\nAnswer: shilling", "ungrounded"),
        ("Question: What?\nAnswer: paid for the key", "ungrounded"),
        ("Question: What?\nAnswer: ...", "ungrounded"),
        (f"Question: What?\nAnswer: {' '.join(PASSAGE.split())}", "ungrounded"),
        ("Question: Did she pay more?\nAnswer: No", "useless"),
        ("Question: Whose is the key?\nAnswer: key", "useless"),
        ("Question: What does the passage name?\nAnswer: key", "useless"),
        ("Question: Who paid?", "malformed"),
        ("Question: Who paid \ud83d?\nAnswer: Mrs. O'Hara", "malformed"),
        ("<think>Question: Who paid?\nAnswer: Mrs. O'Hara", "malformed"),
        pytest.param("Question:" + " " * 100_000 + "x", "malformed", id="blanks"),
        (" \n", "no_reply"),
        (None, "cut_off"),
    ],
)
def test_a_pair_is_kept_only_if_the_passage_holds_its_answer(reply, wanted):
    assert grounded_pair(reply, PASSAGE) == wanted


@pytest.mark.parametrize(
    ("passage", "quoted", "other"),
    [
        ("वह दिन लंबा था", "दिन", "दान"),
        ("அவன் கடல் பார்த்தான்", "கடல்", "கடலை"),
        ("เรือออกจากท่าเรือกรุงเทพมหานครตอนเช้า", "ท่าเรือกรุงเทพมหานครตอนเช้า", "ที่เรือ"),
        ("배는 서울에서 떠난다", "서울", "부산"),
        ("Gemi İZMİR'de", "izmir", "izmit"),
        ("It holds 10⁶ litres", "10⁶ litres", "106 litres"),
    ],
)
def test_a_quotation_is_told_in_any_script(passage, quoted, other):
    assert grounded_pair(f"Question: What?\nAnswer: {quoted}", passage) == ("What?", quoted)
    assert grounded_pair(f"Question: What?\nAnswer: {other}", passage) == "ungrounded"


def test_each_kind_is_true_of_its_whole_document(server, cli, caplog):
    result, found = cli(f"{server.command} --output out.jsonl --json"), records("out.jsonl")
    assert result["samples"] == len(found) == sum(result["kinds"].values()) == 40 and all(result["kinds"].values())
    for record in found:
        origin, asked = record["model_written"], re.findall(r"room (\w+)\?", record["question"])
        document, facts = Path(origin["document"]).read_text(), dict(FACT.findall(record["context"]))
        assert origin["writer"] == "scribe" and len(asked) == len(origin["passages"])
        if origin["kind"] == "unanswerable":
            assert asked[0] not in facts and record["answer"] == "The text does not say."
            assert record["context"].split() == document.replace(origin["passages"][0], "").split()
        else:
            assert record["context"] == document and record["answer"] == "; ".join(facts[room] for room in asked)
            assert len(asked) == 1 or int(asked[1][1:]) - int(asked[0][1:]) >= 24 / 3
    sizes = [len(row["input_ids"]) for row in lc.load_documents("out.jsonl", tokenizer())]
    assert (sum(sizes), max(sizes)) == (result["tokens"], result["longest"]) and "not read" not in caplog.text


def test_a_question_is_not_called_unanswerable_if_its_answer_is_elsewhere_too(server, cli):
    server.answer = lambda passage: completion(f"Question: What fell by {FACT.search(passage)[1]}?\nAnswer: The rain")
    result = cli(f"{server.command} --output out.jsonl --json")
    assert result["samples"] == 40 and result["kinds"]["unanswerable"] == 0


def test_whole_documents_are_held_out_with_their_parts_and_copies(server, cli, caplog):
    for name in "abcde":
        Path(f"docs/copy-{name}.txt").write_text(rooms(name).replace("\n\n", "\n"))
    result = cli(f"{server.command} --length 1k --count 30 --output train.jsonl --held-out test.jsonl --json")
    train, test = (
        {room[0] for record in records(path) for room, _ in FACT.findall(record["context"])}
        for path in ("train.jsonl", "test.jsonl")
    )
    assert len(test) == 1 and train == set("abcde") - test
    assert result["samples"] + result["held_out"]["samples"] == 30 and result["longest"] <= 1024
    assert "5 of 10 records are copies" in caplog.text and "5 of 5 documents are longer" in caplog.text


def test_errors_are_retried_and_bad_replies_are_counted(server, cli):
    cli(f"{server.command} --output calm.jsonl")
    server.faults = iter([(429, {}), (503, {}), None, "hang up", (500, b"Oops"), None, (429, {}), (429, {})])
    cli(f"{server.command} --output rough.jsonl --workers 3")
    assert records("rough.jsonl") == records("calm.jsonl")

    invented = completion("Question: What is there?\nAnswer: a horse")
    cut = completion("Question: What fell?\nAnswer: The", "length")
    failures = [completion(""), completion(None), (200, {"choices": []}), (200, {}), (200, b"<html>"), (400, {})]
    server.faults = iter([*failures, completion("Hello"), invented, honest(rooms("z")), cut])
    result = cli(f"{server.command} --output poor.jsonl --json")
    assert (
        result["dropped"] == {"no_reply": 6, "cut_off": 1, "malformed": 1, "ungrounded": 2} and result["samples"] == 40
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((401, {"error": "No such key"}), "No such key"),
        ((429, {}), "429"),
        (completion("<think>So", "length"), "max_tokens"),
    ],
)
def test_a_stopped_run_goes_on_and_asks_nothing_twice(fault, cause, server, cli):
    needed = cli(f"{server.command} --output whole.jsonl --json")["replies"]
    server.faults = itertools.chain([None] * 20, itertools.repeat(fault))
    assert cause in cli(f"{server.command} --output out.jsonl", fails=True)
    assert [path.name for path in Path().glob("out*")] == ["out.jsonl.replies"]
    server.faults, server.requests = iter(()), []
    cli(f"{server.command} --output out.jsonl")
    assert len(server.requests) == needed - 20 and records("out.jsonl") == records("whole.jsonl")


def test_both_outputs_are_locked_and_appear_together_or_not_at_all(server, cli):
    resource = pytest.importorskip("resource")
    line, usual = (
        f"{server.command} --output out.jsonl --held-out test.jsonl",
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    for name in ("out.jsonl", "test.jsonl"):
        with locked(Path(name)):
            assert "Another run" in cli(line, fails=True)
    cli(line)
    size = Path("out.jsonl").stat().st_size
    for name in ("out.jsonl", "test.jsonl"):
        Path(name).unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 10, usual[1]))  # the disk fills at the very end
    try:
        cli(line, fails=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert [path.name for path in Path().glob("*.jsonl*")] == ["out.jsonl.replies"]


def test_the_other_workers_stop_after_an_error(docs):
    encoder, failed, asked = Encoder(tokenizer()), threading.Event(), []
    contexts = plan_contexts(as_source("docs").open(), encoder, 16384, None, holds_out=False, seed=0)[:2]

    def reply(said):
        asked.append(said)
        if FACT.search(said[-1])[0] in contexts[0].text:
            raise lc.InputError("No such key.")
        failed.wait(60)
        return "Hello"

    before = set(threading.enumerate())
    with pytest.raises(lc.InputError, match="No such key"):
        write_questions(contexts, SimpleNamespace(name="", workers=2, reply=reply), encoder, 16384, Path("out.jsonl"))
    failed.set()
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon:
            thread.join(60)
    assert len(asked) <= 2


def test_what_is_sent(server, cli, monkeypatch):
    monkeypatch.setenv("SCRIBE_KEY", "made-up")
    flags = "--count 1 --instruction Briefly. --request-arg max_tokens=null --request-arg effort=low"
    cli(f"{server.command} --output out.jsonl --api-key-env SCRIBE_KEY {flags}")
    turns = server.requests[0].pop("messages")
    assert server.requests[0] == {"model": "scribe", "temperature": 0, "effort": "low"}
    assert "Briefly." in turns[0]["content"] and turns[-1]["role"] == "user" and len(turns[-1]["content"]) < 200
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer made-up"}
    assert "made-up" not in "".join(map(Path.read_text, Path().glob("out*")))


def test_no_variable_of_the_openai_library_reaches_the_server(server, cli, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer private\nX-Team: private")
    cli(f"{server.command} --output out.jsonl --count 1")
    assert len(server.headers) > 1 and "private" not in "".join(map(str, server.headers))
    assert os.environ["OPENAI_API_KEY"] == "private"


def test_a_local_writer(docs, cli, monkeypatch):
    """A random model does not end its reply within four tokens, so the second run scripts what it generates."""
    line = f"{FORM} --writer llama --count 1 --output out.jsonl"
    monkeypatch.setattr("hf_longctx.inference.writer.MOST_TOKENS", 4)
    assert "Replies were cut off" in cli(line, fails=True)
    assert len(Path("out.jsonl.replies").read_text().strip().splitlines()) >= 5

    def reply(reader, prompt, most):
        passage = reader.encoder.tokenizer.decode(prompt).rpartition("[user]")[2]
        return honest(passage)[1]["choices"][0]["message"]["content"]

    monkeypatch.setattr(Reader, "reply", reply)
    cli(line)
    assert [record["model_written"]["writer"] for record in records("out.jsonl")] == ["llama"]


def test_bad_input_is_refused_before_a_question_is_asked(server, cli, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)  # which names no server for us
    Path("old.jsonl").write_text("mine")
    causes = {
        FORM: "needs a --writer",
        f"{FORM} --writer scribe --server=": "takes an address",
        f"{FORM} --writer scribe --server {server.url.removeprefix('http://')}": "takes an address",
        f"{FORM} --writer llama --workers 2": "need a --server",
        server.command.replace("--form questions", ""): "need that form",
        f"{server.command} --api-key-env NO_SUCH_KEY": "must hold the key",
        f"{server.command} --held-out old.jsonl": "exists already",
        f"{server.command} --held-out ./out.jsonl": "two files",
        f"{server.command} --held-out test.jsonl --count 1": "greater --count",
        f"{server.command} --held-out test.jsonl".replace("docs", "docs/a.txt"): "has only one",
        f"{server.command} --count 2000000000": "must be at most",
        f"{server.command} --length 200": "leave no room",
    }
    for line, cause in causes.items():
        assert cause in cli(f"{line} --output out.jsonl", fails=True)
    assert not server.requests and not list(Path().glob("out*")) and Path("old.jsonl").read_text() == "mine"

    monkeypatch.setattr("tests.data.writer_server.Handler.do_GET", lambda handler: None)  # it hangs up
    assert "No server answers" in cli(f"{server.command} --output out.jsonl", fails=True)
