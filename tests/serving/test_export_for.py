"""What `export` says of servers, and what it refuses. None of this needs a server."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, Qwen3_5Tokenizer

import hf_longctx as lc
from benchmarks.small_families import small_config
from hf_longctx.checkpoints.exporting.modelfile import modelfile
from hf_longctx.checkpoints.exporting.servers import RUNS, check_served, readings, served_methods
from hf_longctx.models.stock.config import adopt_config
from tests.helpers import STOCK, close, logits, stock, tiny_config, tokenizer, tokens

CONVERTER = """
import pathlib, sys
assert (pathlib.Path(sys.argv[1]) / "config.json").is_file()
pathlib.Path(sys.argv[sys.argv.index("--outfile") + 1]).write_text(sys.argv[-1])
"""


def config_of(family):
    return lc.from_checkpoint(stock(family)).config if family in STOCK else adopt_config(small_config(family))


@pytest.mark.parametrize(
    ("family", "first"),
    [("llama", "llama3"), ("qwen3", "yarn"), ("lfm2", "abf"), ("qwen3_moe", "abf"), ("phi3", "yarn"), ("glm4", "yarn")],
)
def test_the_method_that_servers_read(family, first):
    assert served_methods(config_of(family))[0] == first


@pytest.mark.parametrize(
    ("family", "extension", "server", "words"),
    [
        ("lfm2", {"method": "yarn"}, "mlx", "yarn scaling in lfm2.*llama.cpp.*--method abf"),
        ("qwen3", {"method": "llama3"}, "llama.cpp", "llama3 scaling in qwen3.*--method yarn"),
        ("llama", {"method": "yarn", "beta_fast": 8}, "llama.cpp", "beta_fast"),
        ("llama", {"method": "yarn", "attention_factor": 1}, "sglang", "attention_factor.*vllm"),
        ("llama", {"method": "dynamic"}, "vllm", "with length.*transformers serve"),
        ("qwen3", {"method": "sliding_window"}, "mlx", "sliding window"),
        ("olmo3", {"method": "abf"}, "llama.cpp", "base of the layers that have a window"),
    ],
)
def test_a_known_misreading_is_refused_with_a_way_that_works(family, extension, server, words):
    with pytest.raises(lc.InputError, match=words):
        check_served(lc.extend_context(config_of(family), 128, **extension), server)


@pytest.mark.parametrize("family", ["granitemoehybrid", "falcon_h1"])
def test_several_groups_in_mamba_are_refused_for_mlx_alone(family):
    """mlx-lm 0.32 takes one norm over all of their channels."""
    config = config_of(family)
    config.update({"mamba2_groups": 2, "mamba2_norm": "after_gate"})
    with pytest.raises(lc.InputError, match=r"a norm for each of Mamba-2's groups.*vllm.*transformers serve\.$"):
        check_served(config, "mlx")
    config.mamba2_groups = 1
    check_served(config, "mlx")


def test_what_has_not_been_checked_is_neither_refused_nor_promised():
    check_served(config_of("glm4"), "mlx")
    assert RUNS not in readings(config_of("glm4")).values()
    assert served_methods(tiny_config("hybrid"))  # which has no stock form


def test_the_output_and_the_card_say_which_servers_run_it(cli):
    cli("extend llama long --max-length 128 --method yarn --param beta_fast=8")
    assert "beta_fast" in cli("export long plain --for llama.cpp", fails=True) and not Path("plain").exists()
    said = cli("export long plain")
    assert "vllm runs this model" in said and "llama.cpp does not apply" in said
    assert "| vllm | runs this model |" in Path("plain/README.md").read_text()


@pytest.mark.parametrize(
    ("family", "server", "fields"),
    [
        ("qwen3_5_text", "mlx", {}),
        ("falcon_h1", "mlx", {}),
        ("falcon_h1", "llama.cpp", {"tie_word_embeddings": True}),
    ],
)
def test_a_form_for_one_server_is_still_the_same_model(family, server, fields, cli):
    source, ids = stock(family, **fields), tokens(1, 20)
    source.save_pretrained("source")
    Qwen3_5Tokenizer({"a": 0, "1": 1}, []).save_pretrained("source")
    assert f"--for {server}" in cli("export source plain --json")["servers"][server]
    assert cli(f"export source own --for {server} --json")["servers"][server] == RUNS
    for load in (lc.from_checkpoint, AutoModelForCausalLM.from_pretrained):
        close(logits(load("own"), ids), logits(source, ids))


def test_a_tokenizer_that_servers_would_replace_is_refused(cli):
    stock("qwen2", use_sliding_window=False).save_pretrained("source")
    assert "Qwen2Tokenizer" in cli("export source plain --tokenizer llama --for vllm", fails=True)


def test_a_gguf_file_is_written_whole_and_over_nothing(cli):
    Path("convert_hf_to_gguf.py").write_text("raise SystemExit('BPE pre-tokenizer was not recognized')")
    before = set(Path().iterdir())
    assert "pre-tokenizer" in cli("export llama mine.gguf --converter .", fails=True)
    assert "There is no" in cli("export llama mine.gguf --converter texts", fails=True)
    assert "export to a folder" in cli("export llama mine.gguf --converter . --for vllm", fails=True)
    assert ".gguf" in cli("export llama plain --outtype q8_0", fails=True)
    assert set(Path().iterdir()) == before

    Path("convert_hf_to_gguf.py").write_text(CONVERTER)
    Path("Modelfile").write_text("mine")
    cli("export llama mine.gguf --converter . --outtype q8_0")
    assert set(Path().iterdir()) - before == set(map(Path, ["mine.gguf", "Modelfile", "mine.Modelfile"]))
    assert Path("mine.gguf").read_text() == "q8_0" and Path("Modelfile").read_text() == "mine"
    assert "exists already" in cli("export llama mine.gguf --converter .", fails=True)


def test_more_stop_tokens_than_gguf_holds_are_refused(cli):
    Path("convert_hf_to_gguf.py").write_text(CONVERTER)
    Path("llama/generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6, 7]}))
    assert "stop tokens" in cli("export llama mine.gguf --converter .", fails=True)


def test_a_templates_text_stays_text_in_a_modelfile():
    words = tokenizer()
    words.chat_template = '{{ \'"""{{ .Prompt }}\\nFROM x\' }}' + words.chat_template
    lines = modelfile("my model.gguf", 128, words, [0]).splitlines()
    assert lines[:3] == ['FROM "./my model.gguf"', "PARAMETER num_ctx 128", 'PARAMETER stop "<end>"']
    assert len(lines) == 4 and lines[3].count('"""') == 2
    assert r'{{ "\u0022\u0022\u0022{{ .Prompt }}\nFROM x[user]" }}' in lines[3]
