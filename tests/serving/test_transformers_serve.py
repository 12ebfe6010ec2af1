"""`transformers serve` answers with a folder as `train` leaves it."""

import sys

import pytest
import torch

from hf_longctx.evaluation.served.compare import compare_served
from hf_longctx.evaluation.served.server import Server
from tests.helpers import tiny, tokenizer
from tests.serving.models import reference_of
from tests.serving.programs import running


@pytest.mark.slow
def test_a_model_without_a_stock_form_is_served_as_it_generates(tmp_path):
    openai = pytest.importorskip("openai")
    pytest.importorskip("fastapi")
    model, words = tiny("hybrid", max_position_embeddings=128).cpu(), tokenizer()
    model.save_pretrained(tmp_path / "ours")
    words.save_pretrained(tmp_path / "ours")
    chat = [{"role": "user", "content": "When does the tide come in?"}]
    ids = torch.tensor([words.encode("[user]When does the tide come in?[assistant]")])
    wanted = words.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :], skip_special_tokens=True)

    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", "ours", "--trust-remote-code"]
    with running([*serve, "--device", "cpu"], tmp_path, HF_MODULES_CACHE=str(tmp_path / "modules")) as url:
        client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))
        asked = {"model": "ours", "messages": chat, "max_tokens": 12, "temperature": 0}
        assert wanted and client.chat.completions.create(**asked).choices[0].message.content == wanted
        pieces = client.chat.completions.create(**asked, stream=True)
        assert "".join(piece.choices[0].delta.content or "" for piece in pieces if piece.choices) == wanted
        assert compare_served(reference_of(tmp_path / "ours", chat=True), Server(url, "ours"))["same"]
