"""Exports in a real llama-server and a real MLX server. `make test-servers` installs both."""

import io
import json
import os
import sys
import urllib.request
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from hf_longctx import InputError
from hf_longctx.checkpoints.exporting.gguf import export_gguf
from hf_longctx.checkpoints.exporting.rewrite import rewrite
from hf_longctx.checkpoints.exporting.servers import served_methods
from hf_longctx.checkpoints.load import read_config
from hf_longctx.evaluation.served.compare import compare_served
from hf_longctx.evaluation.served.server import Server
from tests.serving.models import EXTENDED, FAMILIES, HYBRID, TRAINED, reference_of, save_small
from tests.serving.programs import CONVERTER, PACKAGES, SERVERS, llama_server, mlx_server

pytestmark = [
    pytest.mark.servers,
    pytest.mark.skipif(not (SERVERS / ".installed").exists(), reason="needs the servers of `make test-servers`"),
]
SAME = 0.01  # nats a token. llama.cpp keeps its cache in 16 bits, and a dropped extension costs these models over 0.3.


@pytest.fixture(autouse=True)
def _with_sentencepiece(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PACKAGES), prepend=os.pathsep)


@pytest.fixture(scope="module")
def mlx():
    with mlx_server() as url:
        yield url


def extended(source, folder, length=EXTENDED, method=None):
    method = method or served_methods(read_config(source)[1])[0]
    rewrite(source, folder, extension={"max_length": length, "method": method}, dtype="float32")
    return str(folder)


def post(url, path, **body):
    request = urllib.request.Request(url.removesuffix("/v1") + path, json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@pytest.mark.parametrize(
    ("family", "flags"), [*((family, "") for family in [*FAMILIES, HYBRID]), ("llama", "--method llama3")]
)
def test_a_family_gives_our_probabilities_beyond_its_old_length(family, flags, mlx, cli, tmp_path):
    """Each is extended as `extend` chooses, and Llama also as recall training does."""
    save_small(family, tmp_path / "source")
    cli(f"extend source long --max-length {EXTENDED} --stock {flags}")
    cli(f"export long model.gguf --converter {CONVERTER} --outtype f32")
    cli("export long plain --for mlx")
    reference = reference_of("long")

    with llama_server(tmp_path / "model.gguf", EXTENDED) as url:
        reports = [compare_served(reference, Server(url))]
    reports.append(compare_served(reference, Server(mlx, str(tmp_path / "plain"))))
    for report in reports:
        far = [row["distance"] for row in report["rows"] if row["tokens"] > 3 * TRAINED and row["distance"] is not None]
        assert report["same"] and report["compared"] == "probabilities" and max(far) < SAME, report


@pytest.mark.parametrize(
    ("family", "method", "cause"), [("qwen3_moe", "yarn", "extension"), ("mistral", "sliding_window", "window")]
)
def test_what_is_refused_for_mlx_is_another_model_there(family, method, cause, mlx, tmp_path):
    model = extended(save_small(family, tmp_path / "source"), tmp_path / "long", method=method)
    with pytest.raises(InputError, match="mlx does not apply"):
        rewrite(model, tmp_path / "plain", stock=True, server="mlx")
    rewrite(model, tmp_path / "plain", stock=True)
    assert compare_served(reference_of(model), Server(mlx, str(tmp_path / "plain")))["cause"] == cause


@pytest.mark.parametrize(("family", "flags"), [("llama", ""), ("qwen3", "--full_layers 3"), ("llama", "--window 16")])
def test_a_converted_decoder_gives_our_probabilities(family, flags, mlx, cli, tmp_path):
    """llama.cpp misreads the windows, so they are refused for it."""
    save_small(family, tmp_path / "source", num_hidden_layers=4)
    if family == "qwen3":  # with Qwen's own vocabulary
        save_small("qwen2", tmp_path / "qwen2")
        save_small(family, tmp_path / "source", num_hidden_layers=4, head_dim=32, vocab_size=151936)
        AutoTokenizer.from_pretrained(tmp_path / "qwen2").save_pretrained(tmp_path / "source")
    line = "train --model source --objective hybrid --data texts --eval_documents 0 --max_steps 2 --output_dir out"
    cli(f"{line} {flags}")
    cli("export out plain --for mlx")
    reference = reference_of("out")
    reports = [compare_served(reference, Server(mlx, str(tmp_path / "plain")))]
    export = f"export out model.gguf --converter {CONVERTER} --outtype f32"
    if "window" in flags:
        assert "would not run this model" in cli(export, fails=True)
    else:
        cli(export)
        with llama_server(tmp_path / "model.gguf", EXTENDED) as url:
            reports.append(compare_served(reference, Server(url)))
    for report in reports:
        assert report["same"] and report["distance"] < SAME, json.dumps(report)


def test_pythia_runs_in_mlx_and_is_refused_for_llama_cpp(mlx, tmp_path):
    """Its length is stated as 64, since MLX is slow on a CPU."""
    extension = {"max_length": EXTENDED, "original_max_position_embeddings": TRAINED}
    (method, *_), model = served_methods(read_config("EleutherAI/pythia-160m")[1]), tmp_path / "long"
    rewrite("EleutherAI/pythia-160m", model, extension=extension | {"method": method}, dtype="float32")
    with pytest.raises(InputError, match=r"llama.cpp does not apply RoPE's base in gpt_neox.*mlx"):
        export_gguf(str(model), tmp_path / "model.gguf", CONVERTER)
    rewrite(str(model), tmp_path / "plain", stock=True, server="mlx")
    report = compare_served(reference_of(model), Server(mlx, str(tmp_path / "plain")))
    assert report["same"] and report["distance"] < 0.05, report  # MLX approximates its GELU


def test_the_commands_export_in_8_bits_and_tell_what_a_server_misreads(cli, capsys, tmp_path):
    from hf_longctx.cli import main

    def check(gguf, context):
        with llama_server(gguf, context) as url, pytest.raises(SystemExit) as stop:
            main(["eval", "served", "long", "--server", url, "--json"])
        return stop.value.code or 0, json.loads(capsys.readouterr().out)["cause"]

    extended(save_small("llama", tmp_path / "source"), Path("long"))
    rewrite("source", Path("unscaled"), extension={"max_length": EXTENDED, "method": "linear", "factor": 1})
    cli(f"export long mine.gguf --converter {CONVERTER} --outtype q8_0")
    assert cli(f"export unscaled unscaled.gguf --converter {CONVERTER} --json")["modelfile"] == "unscaled.Modelfile"
    assert f"num_ctx {EXTENDED}" in Path("Modelfile").read_text()
    assert check("mine.gguf", EXTENDED) == (0, None)
    assert check("unscaled.gguf", EXTENDED) == (3, "extension")


def test_a_context_that_is_too_short_is_named(tmp_path):
    model = extended(save_small("llama", tmp_path / "source"), tmp_path / "long", length=1024)
    export_gguf(model, tmp_path / "model.gguf", CONVERTER)
    with llama_server(tmp_path / "model.gguf", 512) as url:
        assert compare_served(reference_of(model), Server(url))["cause"] == "cut"


def test_added_tokens_and_stop_tokens_survive_beside_a_sentencepiece_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(PACKAGES)])
    import sentencepiece

    source, trained = Path(save_small("llama", tmp_path / "source", vocab_size=304)), io.BytesIO()
    lines = iter(["The tide comes in at six.", "Rain fell on the hills today."] * 9)
    options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=trained, **options)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    words = LlamaTokenizer({pieces.id_to_piece(index): index for index in range(300)}, [])
    words.add_tokens(["<|turn|>", "<|done|>"], special_tokens=True)
    words.add_tokens(["<cite>"])
    words.save_pretrained(source)
    (source / "tokenizer.model").write_bytes(trained.getvalue())
    model = AutoModelForCausalLM.from_pretrained(source)
    model.generation_config.eos_token_id = [words.eos_token_id, 301]
    model.save_pretrained(source)
    export_gguf(str(source), tmp_path / "model.gguf", CONVERTER)

    with llama_server(tmp_path / "model.gguf", EXTENDED) as url:
        assert post(url, "/tokenize", content="<|turn|><|done|><cite>")["tokens"] == [300, 301, 302]
        for token, stop in ((words.eos_token_id, "eos"), (301, "eos"), (300, "limit")):
            assert post(url, "/completion", prompt="The", n_predict=4, logit_bias=[[token, 99]])["stop_type"] == stop
