import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hf_longctx.checkpoints.exporting.servers import served_methods
from hf_longctx.checkpoints.stock import stock_config_of
from hf_longctx.cli.common import extension
from hf_longctx.ops import check
from tests.helpers import close, logits, python, tokenizer, tokens


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def test_convert_extend_and_export(cli):
    ids = tokens(1, 60).cpu()
    assert cli("convert llama ours --json")["model_type"] == "longctx"
    close(logits(load("ours"), ids), logits(load("llama"), ids))
    report = cli("extend ours long --max_length 128 --method abf --param rope_theta=5e4 --json")
    assert (report["max_length"], report["rope_parameters"]["rope_theta"]) == (128, 50_000)
    assert cli("export long plain --json")["model_type"] == "llama"
    close(logits(load("plain"), ids), logits(load("long"), ids))
    assert AutoTokenizer.from_pretrained("plain").chat_template == tokenizer().chat_template
    assert "already in use" in cli("convert llama ours", fails=True)
    assert "no form for" in cli("extend llama x --max-length 99 --method lm_infinite --stock", fails=True)
    assert "takes a number" in cli("extend llama x --max-length 99 --param factor=big", fails=True)
    assert not Path("x").exists()


def test_a_search_writes_factors_that_stock_transformers_reads(cli):
    cli("extend llama out --max-length 128 --method longrope --search texts --budget 6 --stock")
    best = min(json.loads(Path("out.search.json").read_text())["trials"], key=lambda trial: trial["perplexity"])
    model = load("out")
    ids = torch.tensor([tokenizer()(Path(f"texts/{name}.txt").read_text()).input_ids[:128] for name in "ab"])
    assert model.config.rope_parameters["long_factor"] == best["long_factor"]
    assert model(ids, labels=ids).loss.exp().item() == pytest.approx(best["perplexity"], rel=1e-4)
    assert "No document" in cli("extend llama x --max-length 9999 --method longrope --search texts", fails=True)


def test_generate_reads_in_chunks_what_stock_reads_at_once(cli):
    command = "generate llama --file texts/a.txt --question When? --max-new-tokens 8 --chunk-size 100"
    assert "Extend it with --max-length" in cli(command, fails=True)
    cli("extend llama plain --max-length 1024 --stock")
    turn = {"role": "user", "content": Path("texts/a.txt").read_text().rstrip() + "\n\nWhen?"}
    prompt = tokenizer().apply_chat_template([turn], add_generation_prompt=True, return_tensors="pt")
    wanted = tokenizer().decode(load("plain").generate(**prompt, max_new_tokens=8)[0, -8:])
    assert cli(f"{command} --max-length 1024 --method yarn --json")["answers"][0]["answer"] == wanted
    assert cli(f"{command} --max-length 1024 --method yarn") == wanted + "\n"


def test_the_decay_plot(cli):
    pytest.importorskip("matplotlib")
    cli("eval decay llama --max-length 128 --method yarn --method lm_infinite --output d.svg")
    assert all(name in Path("d.svg").read_text() for name in ("unchanged", "yarn", "lm_infinite"))
    assert "exists already" in cli("eval decay llama --max-length 128 --output d.svg", fails=True)


@pytest.mark.slow
def test_doctor(cli, monkeypatch):
    report = cli("doctor --device cpu --json")
    assert report["ok"] and report["versions"]["torch"] == torch.__version__
    backends = dict.fromkeys(check.OPS, "cpu") | {"attention": "sdpa", "loss": "torch"}
    assert {op["op"]: op["backend"] for op in report["ops"]} == backends
    assert "Cannot use the device" in cli("doctor --device abacus", fails=True)

    from hf_longctx.ops.doctor import diagnose

    monkeypatch.setattr("hf_longctx.ops.ssd.cpu._unpadded", lambda state, a: torch.zeros(2, 24, 64, 128))
    assert {op["op"] for op in diagnose(torch.device("cpu"))["ops"] if not op["ok"]} == {"ssd"}


@pytest.mark.slow
def test_the_module_is_the_command():
    code = "import runpy; runpy.run_module('hf_longctx', run_name='__main__')"
    assert "lora_rank" in python(code, "train", "--help").stdout


def test_inspect(cli):
    records = [
        {"q": "ab", "output": "c\x1b"},
        {"q": "a" * 40, "output": "de"},
        {"q": "x", "output": "y", "label": False},
    ]
    Path("d.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = "data inspect d.jsonl --tokenizer llama --column instruction=q --length 32"
    report = cli(f"{command} --json")
    wanted = {
        "documents": 2,
        "tokens": 20 + 59,
        "supervised_tokens": 3,
        "dropped_tokens": 59,
        "rows": 1,
        "fill": 20 / 32,
    }
    assert {name: report[name] for name in wanted} == wanted and report["left_out"]["rejected"] == 1
    assert "[user]ab[assistant]⟦c⟧" in cli(command)


def samples(path):
    found = [json.loads(line)["messages"] for line in Path(path).read_text().splitlines()]
    return found, [len(tokenizer().apply_chat_template(turns, return_dict=False)) for turns in found]


@pytest.mark.parametrize("form", ["batch", "chat"])
def test_synthesize_from_aligned_files(form, cli):
    for name, line in {"src": "s{n}", "ref": "t{n}", "ids": "doc{d}"}.items():
        Path(name).write_bytes("".join(line.format(n=n, d=n // 3) + "\r\n" for n in range(60)).encode())
    any_length = f"data synthesize src ref --document-ids ids --tokenizer llama --form {form} --instruction Go"
    command = f"{any_length} --length 200"
    report = cli(f"{command} --output a.jsonl --json")
    found, sizes = samples("a.jsonl")
    assert report["tokens"] == sum(sizes) and max(sizes) <= 200 and min(sizes[:-1]) > 130
    order = []
    for turns in found:
        asked, answered = (re.findall(r"[st](\d+)", " ".join(t["content"] for t in turns[side::2])) for side in (0, 1))
        assert asked == answered and len(asked) % 3 == 0 and len(turns) == (2 if form == "batch" else 2 * len(asked))
        assert turns[0]["content"].startswith("Go\n") and json.dumps(turns).count("Go") == 1
        order += map(int, asked)
    assert sorted(order) == list(range(60)) != order and all(order[i] + 2 == order[i + 2] for i in range(0, 60, 3))

    cli(f"{command} --output b.jsonl --count 30")
    cli(f"{command} --output c.jsonl --seed 1")
    assert samples("b.jsonl")[0][: len(found)] == found != samples("c.jsonl")[0] and len(samples("b.jsonl")[0]) == 30
    assert "exists already" in cli(f"{command} --output a.jsonl", fails=True)
    assert "No pair fits" in cli(f"{any_length} --output d.jsonl --length 5", fails=True)
    Path("ref").write_text("t0\n")
    assert "src has 60, ref has 1" in cli(f"{command} --output d.jsonl", fails=True) and not list(Path().glob("d.*"))


def test_synthesize_from_records_and_from_documents(cli):
    Path("d.csv").write_text("prompt,completion,label\na,b,true\nc,d,false\n")
    cli("data synthesize d.csv --tokenizer llama --output a.jsonl")
    assert samples("a.jsonl")[0][0][1]["content"] == "1. b"

    cli("data synthesize texts --form retrieval --tokenizer llama --length 500 --output b.jsonl")
    found, sizes = samples("b.jsonl")
    assert all(490 <= size <= 500 for size in sizes[:-1]) and len(sizes) > 3
    for question, answer in found:
        text, asked = question["content"].rsplit("\n\n", 1)
        assert text.count(answer["content"]) == 1 and asked.removeprefix("What is the")[:-1] in answer["content"]


def test_plan(cli):
    assert cli("plan llama --length 100 --json")["parameters"] == load("llama").num_parameters()
    assert "sequence_parallel_size: 4" in cli("plan llama --length 100 --memory 80GB --devices 8")
    assert "cross-attention scores" in cli("plan transformer --length 100 --source-length 500")
    assert "Only an encoder-decoder" in cli("plan llama --length 100 --source-length 5", fails=True)


def test_the_default_method_of_a_saved_stock_class_is_one_that_servers_apply():
    config = stock_config_of(AutoConfig.for_model("gemma2").to_dict())
    assert "yarn" not in served_methods(config)
    assert extension(32768, None, None, config, stock=False)["method"] in served_methods(config)
    assert extension(32768, None, None, config)["method"] == "yarn"  # here, nothing is served
