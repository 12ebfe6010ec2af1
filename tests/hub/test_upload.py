import json
import traceback
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard

import hf_longctx as lc
from tests.helpers import close, logits, python, tiny, tokenizer, tokens
from tests.hub.server import TOKEN

MODEL = {"config.json", "generation_config.json", "model.safetensors", "README.md", "provenance.json"}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
STUB = {"modeling_hf_longctx.py"}
RUN_THE_CARDS = """
import re, sys, torch
from huggingface_hub import hf_hub_download
for repo in sys.argv[1:]:
    assert repo != "me/plain" or "hf_longctx" not in sys.modules
    names = {}
    exec(re.search("```python(.*?)```", open(hf_hub_download(repo, "README.md")).read(), re.S)[1], names)
    torch.save(names["model"](torch.arange(50)[None]).logits, repo[3:] + ".pt")
"""


@pytest.mark.slow
def test_a_new_process_loads_each_kind_by_name_with_its_card_s_snippet(hub, cli, tmp_path):
    ours, hybrid = lc.extend_context(lc.from_checkpoint(tmp_path / "llama"), 128), tiny("hybrid").cpu()
    ours.push_to_hub("me/decoder")
    hybrid.push_to_hub("me/hybrid", tokenizer=tokenizer(), tags="mamba", max_shard_size="40KB")
    ours.save_pretrained("ours")
    cli("push ours me/plain --stock")
    cli("push llama me/base")
    adapted = lc.add_lora(lc.extend_context(lc.from_checkpoint("llama"), 256, "abf"))
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * ("lora_B" in name)
    with pytest.raises(lc.InputError, match="base model is not on the Hub"):
        adapted.push_to_hub("me/adapter")
    adapted.push_to_hub("me/adapter", base="me/base")

    assert hub.repos["me/decoder"].keys() == MODEL | TOKENIZER | STUB and hub.repos["me/plain"].keys() == MODEL
    assert "mamba" in ModelCard(hub.repos["me/hybrid"]["README.md"].decode()).data.tags
    for data in (data for files in hub.repos.values() for data in files.values()):
        assert TOKEN.encode() not in data and str(tmp_path).encode() not in data
    wanted = {"plain": ours, "decoder": ours, "hybrid": hybrid, "adapter": adapted.eval()}
    python(RUN_THE_CARDS, *(f"me/{name}" for name in wanted), env=hub.env, cwd=tmp_path)
    for name, model in wanted.items():
        close(torch.load(f"{name}.pt"), logits(model, torch.arange(50)[None]))


def test_the_trainer_pushes_the_model_and_nothing_else(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    options = {"push_to_hub": True, "hub_token": TOKEN, "hub_model_id": "me/run", "hub_private_repo": True}
    args = lc.LongCtxTrainingArguments(tmp_path / "run", max_steps=2, save_steps=1, **options)
    rows = [{"input_ids": tokens(20).tolist()}]
    trainer = lc.LongCtxTrainer(tiny("hybrid"), args, train_dataset=rows, processing_class=tokenizer())
    trainer.train()
    assert b"| steps | 2 of 2 |" in hub.repos["me/run"]["README.md"] and hub.private["me/run"]
    (tmp_path / "run" / "train.jsonl").write_text("{}")
    trainer.push_to_hub(license="mit")
    assert hub.repos["me/run"].keys() == MODEL | TOKENIZER | STUB
    assert ModelCard(hub.repos["me/run"]["README.md"].decode()).data.license == "mit"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_the_plain_trainer_pushes_a_model_that_loads(hub, tmp_path):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    model = tiny("hybrid")
    Trainer(model, TrainingArguments(tmp_path / "run", hub_model_id="me/run")).push_to_hub()
    assert hub.repos["me/run"].keys() >= MODEL | STUB
    close(logits(AutoModelForCausalLM.from_pretrained("me/run"), tokens(1, 9).cpu()), logits(model, tokens(1, 9)).cpu())


def test_a_recipe_pushes_its_result(hub, cli):
    flags = "--lora_rank 2 --max_steps 2 --save_steps 1 --push_to_hub --hub_model_id me/run"
    cli(f"train --model llama --data texts --max_length 64 --output_dir out {flags}")
    assert hub.repos["me/run"].keys() - {"perplexity.png"} == MODEL | TOKENIZER | STUB
    assert hub.repos["me/run"]["model.safetensors"] == Path("out/model.safetensors").read_bytes()


def test_a_dry_run_and_a_private_one(hub, cli):
    Path("llama/optimizer.pt").write_text("")
    report = cli("push llama me/x --dry-run --json")
    assert report["left_out"] == ["optimizer.pt"] and "model.safetensors" in report["files"] and not hub.calls
    cli("push llama me/secret --private")
    cli("push llama me/open")
    assert (
        hub.private == {"me/secret": True, "me/open": False} and hub.repos["me/open"].keys() == report["files"].keys()
    )
    assert "exists and is public" in cli("push llama me/open --private", fails=True)
    assert "no whole model" in cli("push texts me/x", fails=True)
    assert "no name for a repository" in cli("push llama a/b/c", fails=True)
    weights = Path("llama/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "damaged or incomplete" in cli("push llama me/x --dry-run", fails=True)


def test_a_missing_or_refused_token(hub, cli, monkeypatch, caplog):
    monkeypatch.delenv("HF_TOKEN")
    assert "There is no token" in cli("push llama me/x", fails=True) and not hub.calls
    for wrong, message in {"hf_wrong": "refused the token", "hf_wrong\nline": "token"}.items():
        with pytest.raises(lc.InputError, match=message) as caught:
            tiny().push_to_hub("me/x", token=wrong)
        assert "hf_wrong" not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_pushing_again_finishes_a_broken_upload(hub, cli):
    hub.hang_up_on = "/commit/"
    assert "connection to the Hub failed" in cli("push llama me/x", fails=True) and hub.repos["me/x"] == {}
    hub.hang_up_on = None
    cli("push llama me/x")
    assert "model.safetensors" in hub.repos["me/x"] and sum(call.startswith("PUT") for call in hub.calls) == 1


def test_what_is_on_the_hub_already(hub, tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "x", push_to_hub=True, repo_id="me/x")
    files = hub.repos["me/x"]
    lc.extend_context(model, 64).push_to_hub("me/x", max_shard_size="40KB")
    assert b"yarn" in files["README.md"] and "model.safetensors" not in files
    files["README.md"] = edited = files["README.md"].replace(b"## Limits", b"## My limits")
    lc.extend_context(model, 128).push_to_hub("me/x")
    assert files["README.md"] == edited and json.loads(files["config.json"])["max_position_embeddings"] == 128
    with pytest.raises(lc.InputError, match="holds a model"):
        lc.add_lora(model).push_to_hub("me/x", base="me/base")


def test_a_model_whose_verdict_failed_is_pushed_only_on_request(hub, cli):
    report = Path("llama/report.json")
    report.write_text(json.dumps({"verdict": {"worked": False, "sentence": "The extension failed."}}))
    for flags in ("", "--dry-run", "--stock"):
        assert "The extension failed. Add --push-failed" in cli(f"push llama me/model {flags}", fails=True)
    assert cli("push llama me/model --push-failed --json")["commit"]
    report.write_text(json.dumps({"verdict": {"worked": None}}))
    assert cli("push llama me/model --dry-run --json")["left_out"] == ["report.json"]
