"""The commands of docs/start/walkthrough.md run, on a small model and with a writer of the test's own."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import hf_longctx as lc
from tests.data.test_documents import write_docx, write_pdf
from tests.data.writer_server import rooms, serving
from tests.helpers import ROOT, close, logits, stock, tokenizer, tokens
from tests.serving.programs import running


def commands(changes):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/start/walkthrough.md").read_text("utf-8"), re.DOTALL))
    for old, new in changes.items():
        assert old in blocks
        blocks = blocks.replace(old, new)
    return [shlex.split(command) for command in re.split(r"\n(?=\S)", blocks.replace("\\\n", ""))]


def write_documents():
    Path("documents").mkdir()
    write_pdf("documents/report.pdf", ["Room p1 holds nine lamps.", "The rain fell on the hills all that day."])
    write_docx("documents/notes.docx", rooms("w", 3).split("\n\n"))
    Path("documents/page.html").write_text("<p>" + rooms("h", 3).replace("\n\n", "</p><p>") + "</p>")
    Path("documents/book.txt").write_text(rooms("t", 3))
    shutil.copytree("documents", "unseen")


@pytest.mark.slow
def test_from_a_folder_to_a_server(cli, tmp_path, monkeypatch):
    pytest.importorskip("turbohtml")
    openai = pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    stock("llama", eos_token_id=0, bos_token_id=None, max_position_embeddings=256).save_pretrained("chat")
    tokenizer().save_pretrained("chat")
    write_documents()

    with serving() as writer:
        smaller = {"HuggingFaceTB/SmolLM-135M-Instruct": "chat", "8k": "512", "recall": "recall --max_steps 4"}
        steps = commands(smaller | {"http://127.0.0.1:8080/v1": writer.url})
        shown = "".join(cli("", *words[1:]) for words in steps if words[0] == "hf-longctx")
    by_program = {words[0]: words[1:] for words in steps}
    assert by_program.keys() == {"pip", "llama-server", "hf-longctx", "transformers", "curl"}

    records = [json.loads(line) for line in Path("test.jsonl").read_text().splitlines()]
    assert {Path(r["model_written"]["document"]).suffix for r in records} == {".pdf", ".docx", ".html", ".txt"}
    assert all(sign in shown for sign in ("4 documents", "Forecast", "Every answer is in", "> When?"))
    tuned, ids = lc.from_checkpoint("runs/mine"), tokens(1, 300).cpu()
    close(logits(lc.from_checkpoint("runs/plain"), ids), logits(tuned, ids))
    assert tuned.config.context_length == 512

    request = json.loads(by_program["curl"][-1])
    text, question = request["messages"][0]["content"].split("\n\n")
    wanted = lc.OpenText(tuned, tokenizer(), text).ask(question, max_new_tokens=request["max_tokens"])["answer"]
    serve = by_program["transformers"]
    command = [sys.executable, "-m", "transformers.cli.transformers", *serve[: serve.index("--host")], "--device=cpu"]
    with running(command, tmp_path, HF_MODULES_CACHE=str(tmp_path / "modules")) as url:
        client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
        assert wanted and client.chat.completions.create(**request).choices[0].message.content == wanted
