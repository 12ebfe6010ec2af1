"""`transformers serve` answers with a folder as `train` leaves it."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.helpers import tiny, tokenizer


@contextlib.contextmanager
def served(arguments, folder):
    """Run `transformers` with the arguments on a free port, and yield a client once it listens."""
    openai = pytest.importorskip("openai")
    pytest.importorskip("fastapi")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", *arguments, "--host=127.0.0.1", f"--port={port}"]
    env = os.environ | {"HF_MODULES_CACHE": str(folder / "modules"), "HF_HUB_OFFLINE": "1"}
    with (folder / "server.log").open("w") as log:
        server = psutil.Popen(command, cwd=folder, env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 300
        while not any(found.status == psutil.CONN_LISTEN for found in server.net_connections()):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()[-3000:]
            time.sleep(0.2)
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct)
    finally:
        if server.poll() is None:
            for process in [*server.children(recursive=True), server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            server.wait()


@pytest.mark.slow
def test_a_model_without_a_stock_form_is_served_as_it_generates(tmp_path):
    model, words = tiny("hybrid", max_position_embeddings=128).cpu(), tokenizer()
    model.save_pretrained(tmp_path / "ours")
    words.save_pretrained(tmp_path / "ours")
    chat = [{"role": "user", "content": "When does the tide come in?"}]
    ids = torch.tensor([words.encode("[user]When does the tide come in?[assistant]")])
    wanted = words.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)

    with served(["serve", "ours", "--trust-remote-code", "--device", "cpu"], tmp_path) as client:
        asked = {"model": "ours", "messages": chat, "max_tokens": 12, "temperature": 0}
        assert wanted and client.chat.completions.create(**asked).choices[0].message.content == wanted
        pieces = client.chat.completions.create(**asked, stream=True)
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces if piece.choices) == wanted
