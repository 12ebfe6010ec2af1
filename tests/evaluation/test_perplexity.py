import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.evaluation import EvaluationCallback, Reader, measure_perplexity, measure_retrieval
from hf_longctx.inference import reader
from tests.helpers import DEVICE, VOCAB, logits, stock, tiny, tokenizer, tokens

SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
FOREIGN = {
    "gpt2": {"n_positions": 40},
    "gemma2": {"final_logit_softcapping": 0.5, "intermediate_size": 8, "num_key_value_heads": 1, "head_dim": 8},
    "cohere": {"logit_scale": 3.0, "intermediate_size": 8},
}


def foreign(family):
    config = AutoConfig.for_model(
        family, **SIZES, **FOREIGN[family], initializer_range=0.2, bos_token_id=0, eos_token_id=0
    )
    return AutoModelForCausalLM.from_config(config).eval().to(DEVICE)


def direct(model, ids):
    ids = torch.as_tensor(ids, device=model.device)
    return F.cross_entropy(logits(model, ids[None])[0, :-1], ids[1:], reduction="none")


def perplexity(*losses):
    return pytest.approx(math.exp(torch.cat(losses).mean()), rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "mamba2", *FOREIGN])
def test_it_is_that_of_stock_logits(family):
    theirs, rows = foreign(family) if family in FOREIGN else stock(family), [tokens(n, seed=n) for n in (39, 12)]
    model = theirs if family in FOREIGN else lc.from_checkpoint(theirs)
    report = measure_perplexity(Reader(model, tokenizer()), [{"input_ids": r} for r in rows], length=32, short_length=9)
    losses = [direct(theirs, row[:32]) for row in rows]
    assert report["perplexity"] == perplexity(*losses) and (report["tokens"], report["cut_tokens"]) == (42, 7)
    assert report["positions"][2] == {
        "begin": 8,
        "end": 12,
        "tokens": 8,
        "perplexity": perplexity(*(x[7:11] for x in losses)),
    }
    pieces = [row[:32][at : at + 9] for row in rows for at in range(0, len(row[:32]) - 1, 8)]
    assert report["short_perplexity"] == perplexity(*(direct(theirs, piece) for piece in pieces))


def test_what_cannot_be_read_is_counted_and_not_scored(monkeypatch):
    model, documents = foreign("gpt2"), [{"input_ids": tokens(n)} for n in (50, 20)]
    report = measure_perplexity(Reader(model, tokenizer()), documents, length=64)
    assert report["unread"] == {"too_long": 1} and report["perplexity"] == perplexity(direct(model, tokens(20)))

    monkeypatch.setattr(reader, "token_losses", lambda *_: torch.empty(1 << 50))
    with pytest.raises(lc.InputError, match="2 are too long for this machine's memory"):
        measure_perplexity(Reader(model, tokenizer()), documents)


@pytest.mark.parametrize("kind", ["ours", "llama", "gpt2"])
def test_an_adapter_from_the_command(kind, cli):
    peft = pytest.importorskip("peft")
    if kind == "ours":
        model = lc.add_lora(lc.extend_context(lc.from_checkpoint("llama"), 128))
    else:
        if kind == "gpt2":
            foreign("gpt2").save_pretrained("gpt2-folder")
            tokenizer().save_pretrained("gpt2-folder")
        base = AutoModelForCausalLM.from_pretrained("llama" if kind == "llama" else "gpt2-folder")
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
    for name, parameter in model.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * ("lora_B" in name)
    model.eval().save_pretrained("adapter")
    report = cli("eval perplexity adapter --data texts/a.txt --length 30 --json")
    assert report["perplexity"] == perplexity(
        direct(model, tokenizer()(Path("texts/a.txt").read_text()).input_ids[:30])
    )


def test_a_run_is_recorded_resumes_and_goes_into_the_card(cli, monkeypatch):
    pytest.importorskip("matplotlib")
    command = "eval perplexity long --data texts --length 100 --short-length 0 --output run --json"
    cli("extend llama long --max-length 128")
    first = cli(command)
    assert first["revision"].startswith("sha256:") and first["data"] == ["texts"] and first["versions"]["torch"]
    assert json.loads(Path("run/report.json").read_text())["perplexity"] == first["perplexity"]

    Path("run/journal.jsonl").write_bytes(Path("run/journal.jsonl").read_bytes()[:-9])  # killed in the second document
    calls, compute = [], reader.token_losses
    monkeypatch.setattr(reader, "token_losses", lambda *args: calls.append(1) or compute(*args))
    assert cli(command) == first and len(calls) == 1
    assert cli(command.replace("long", "llama", 1).replace("run", "old"))["perplexity"] != first["perplexity"]

    shown = cli("eval compare old run --plot both.svg --card long")
    assert "llama: the model states 32 tokens" in shown
    assert f"{first['perplexity']:,.2f}" in Path("long/README.md").read_text()
    assert "llama" in Path("both.svg").read_text() and "mathdefault" not in Path("both.svg").read_text()
    assert "None of the perplexity reports" in cli("eval compare old --card long", fails=True)
    assert "is not a report" in cli("eval compare texts/a.txt", fails=True)
    assert "already in use" in cli(command.replace("run", "texts"), fails=True)


def test_the_callback_measures_during_training(tmp_path):
    model, held_out = tiny("hybrid"), [{"input_ids": tokens(30).tolist()}]
    args = lc.LongCtxTrainingArguments(tmp_path, max_steps=4, logging_steps=2, learning_rate=1e-2, save_strategy="no")
    trainer = lc.LongCtxTrainer(model, args, train_dataset=held_out, processing_class=tokenizer())
    measures = partial(measure_perplexity, documents=held_out), partial(measure_retrieval, lengths=[300], samples=1)
    trainer.add_callback(EvaluationCallback(trainer, *measures, every=2))
    trainer.train()
    lines = [line for line in trainer.state.log_history if "longctx/perplexity" in line]
    assert [line["step"] for line in lines] == [0, 2, 4] and lines[0]["longctx/retrieval_300"] == 0
    assert (
        lines[0]["longctx/perplexity"] > lines[-1]["longctx/perplexity"] == perplexity(direct(model.eval(), tokens(30)))
    )
    assert [line["step"] for line in trainer.state.log_history if "loss" in line] == [2, 4]
