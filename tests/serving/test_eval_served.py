"""`eval served`, against a server of the test's own that runs stock transformers and speaks each dialect."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import hf_longctx as lc
from hf_longctx.cli import main
from hf_longctx.evaluation.served.compare import compare_served
from hf_longctx.evaluation.served.probes import build_probes
from hf_longctx.evaluation.served.reference import Reference
from hf_longctx.evaluation.served.server import Server
from tests.helpers import logits, stock, tokenizer

pytest.importorskip("openai")
LENGTH = 256
TEXTS = ["The tide comes in at six. Rain fell on the hills today, and 42 boats stayed in the harbour."]
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}


def llama(**fields):
    return stock("llama", **{"max_position_embeddings": LENGTH, "rope_parameters": dict(YARN)} | fields).cpu()


@dataclass
class Served:
    model: object
    dialect: str = "llama.cpp"
    words: object = field(default_factory=tokenizer)
    context: int = LENGTH
    on_overflow: str = "refuse"
    names: tuple = ("mine",)

    def reply(self, asked):
        if self.dialect == "mlx" and asked.get("logprobs", True) is not True:
            return 400, {"error": "logprobs must be of type bool"}
        if chat := "messages" in asked:
            ids = self.words.apply_chat_template(asked["messages"], add_generation_prompt=True, return_dict=False)
        else:
            ids = self.words(asked["prompt"]).input_ids
        if len(ids) > self.context and self.on_overflow == "refuse":
            return 400, {"error": {"message": "the request exceeds the available context size"}}
        read, new, steps = ids[-self.context :], [], []
        for _ in range(asked["max_tokens"]):
            best = logits(self.model, torch.tensor([read + new]))[0, -1].log_softmax(0).topk(10)
            new.append(int(best.indices[0]))
            steps.append(list(zip(best.indices.tolist(), best.values.tolist())))
        text = self.words.decode(new, skip_special_tokens=True)
        choice = {"message": {"content": text}} if chat else {"text": text}
        choice["logprobs"] = self.logprobs(steps, chat) if asked.get("logprobs") else None
        usage = {"prompt_tokens": len(ids if self.on_overflow == "hide" else read)}
        return 200, {"choices": [choice], "usage": usage}

    def logprobs(self, steps, chat):
        if self.dialect == "none":
            return None
        if self.dialect == "vllm" and not chat:
            return {"top_logprobs": [{self.words.decode(token): value for token, value in step} for step in steps]}
        listed = [[{"token": self.words.decode(token), "logprob": value} for token, value in step] for step in steps]
        if self.dialect != "vllm":  # the others give ids, and MLX in no order
            listed = [[one | {"id": token} for one, (token, _) in zip(*pair)][::-1] for pair in zip(listed, steps)]
        return {"content": [{"top_logprobs": step} for step in listed]}


@contextlib.contextmanager
def listening(served):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name} for name in served.names]})

        def do_POST(self):
            self.send(*served.reply(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def send(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def compared(served, ours=None, chat=False):
    model, words = lc.from_checkpoint(ours or llama()), tokenizer()
    with listening(served) as url:
        return compare_served(Reference(model, words, build_probes(words, TEXTS, LENGTH, chat)), Server(url))


@pytest.mark.parametrize(
    ("dialect", "chat"), [("llama.cpp", True), ("mlx", False), ("vllm", False), ("vllm", True), ("none", False)]
)
def test_the_same_model_passes_and_one_without_its_extension_fails(dialect, chat):
    report = compared(Served(llama(), dialect), chat=chat)
    assert report["same"] and report["distance"] < 1e-3 and report["rows"][-1]["tokens"] > LENGTH - 20
    assert report["compared"] == ("greedy answers" if dialect == "none" else "probabilities")
    assert compared(Served(llama(rope_parameters=None), dialect), chat=chat)["cause"] == "extension"


def test_rounded_weights_pass_and_other_weights_fail():
    rounded, other = llama(), llama()
    for parameter in (weight for weight in rounded.parameters() if weight.ndim == 2):
        step = parameter.detach().abs().amax(1, keepdim=True) / 127
        parameter.data = (parameter.data / step).round() * step
    other.lm_head.weight.data += 0.2 * torch.randn_like(other.lm_head.weight)
    report = compared(Served(rounded))
    assert report["same"] and report["distance"] > 0.01
    assert compared(Served(other))["cause"] == "weights"


@pytest.mark.parametrize(("on_overflow", "cause"), [("refuse", "cut"), ("cut", "cut"), ("hide", "long")])
def test_a_short_context(on_overflow, cause):
    assert compared(Served(llama(), context=128, on_overflow=on_overflow))["cause"] == cause


def test_an_ignored_window():
    windowed, whole = (stock("mistral", sliding_window=w, max_position_embeddings=LENGTH).cpu() for w in (100, None))
    assert compared(Served(whole), windowed)["cause"] == "window"


def test_another_template_or_tokenizer():
    templated, merging = tokenizer(), tokenizer()
    templated.chat_template = "[system]Be kind." + templated.chat_template
    merging.split_special_tokens = True  # as if the added tokens were lost
    assert compared(Served(llama(), words=templated), chat=True)["cause"] == "template"
    assert compared(Served(llama(), words=merging), chat=True)["cause"] == "tokenizer"


def test_rope_that_changes_with_length_is_read_without_a_cache():
    dynamic = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 50, "factor": 4.0}
    dynamic |= {"short_factor": [1.0] * 5, "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0]}
    assert compared(Served(llama(rope_parameters=dynamic)), llama(rope_parameters=dynamic))["distance"] < 1e-3


def test_the_command(cli, capsys):
    llama().save_pretrained("llama")
    with listening(Served(llama(), names=("other", "runs/llama"))) as url:
        assert cli(f"eval served llama --server {url} --data texts --json")["served_name"] == "runs/llama"
    with listening(Served(llama(), names=("one", "other"))) as url:
        assert "--served-name" in cli(f"eval served llama --server {url}", fails=True)
    with listening(Served(llama(), context=128)) as url, pytest.raises(SystemExit) as stop:
        main(["eval", "served", "llama", "--server", url, "--data", "texts"])
    assert stop.value.code == 3 and "exceeds the available context" in capsys.readouterr().out
