"""From a decoder to a hybrid."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.checkpoints.exporting.servers import RUNS
from hf_longctx.data.encode import Encoder
from hf_longctx.training.hybrid.design import Design
from hf_longctx.training.hybrid.forms import assemble
from hf_longctx.training.hybrid.losses import read_as_teacher
from hf_longctx.training.hybrid.muon import Muon
from hf_longctx.training.hybrid.rows import Rows
from hf_longctx.training.hybrid.starts import start_students
from hf_longctx.training.hybrid.train import hybrid_phases
from hf_longctx.training.recall import precision
from hf_longctx.training.recall.practice import Practice, Row
from hf_longctx.training.recall.text import Texts
from tests.helpers import close, logits, stock, stop_before, tiny, tokenizer, tokens, torchrun

PROSE = "In 1871 the engineer Ada Whitlock finished a lighthouse on Skerry Point, where it guided the herring fleet. "
DOCUMENTS = [{"input_ids": tokenizer()(PROSE * 9, add_special_tokens=False).input_ids}]
PLAIN = {"attention_bias": False, "mlp_bias": False}
LINE = "train --model llama --objective hybrid --data texts --eval_documents 0 --use_cpu"
# A decoder's family and fields, the window, and the family of the hybrid.
CASES = [
    ("llama", PLAIN, None, "granitemoehybrid"),
    ("llama", {}, None, "bamba"),
    ("qwen2", {"use_sliding_window": False}, None, "granitemoehybrid"),
    ("qwen3", {"attention_bias": True}, None, "qwen3_5_text"),
    ("llama", PLAIN | {"head_dim": 40}, None, "granitemoehybrid"),  # it has more values than Mamba-2 has channels
    ("llama", PLAIN, 8, "ministral"),
    ("qwen3", {}, 8, "qwen3"),
]


def decoder(family="llama", **fields):
    return lc.from_checkpoint(stock(family, **{"max_position_embeddings": 64} | fields))


def started(model, **design):
    return hybrid_phases(model, Encoder(tokenizer()), Texts([DOCUMENTS]), Design(**design), 3, 0.01, 1, 0)


@pytest.mark.parametrize(("family", "fields", "window", "exported"), CASES)
def test_the_stock_model_computes_what_was_trained(family, fields, window, exported):
    model, ids = decoder(family, **fields), tokens(2, 40)
    edit, _ = started(model, full_layers=[1], window=window)
    teacher = logits(model, ids)
    with torch.no_grad():
        for parameter in edit.attach(model.requires_grad_(False)).parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    trained = logits(model, ids, use_cache=False)
    with edit.disabled(model):
        assert torch.equal(logits(model, ids), teacher) and not torch.allclose(trained, teacher, atol=1e-3)

    plain = lc.to_stock(edit.merge(model))
    assert plain.config.model_type == exported
    close(logits(plain, ids), trained, 1e-4)
    assert torch.equal(logits(model, ids), teacher)


@pytest.mark.parametrize(("family", "fields"), [case[:2] for case in CASES[:4]])
def test_the_kept_layers_are_the_decoder_s(family, fields):
    model, ids = decoder(family, **fields), tokens(1, 40)
    close(logits(assemble(model, Design().config_for(model.config, []), {}), ids), logits(model, ids))


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("qwen3", None), ("qwen3", 4)])
def test_each_phase_lowers_its_loss_on_unseen_rows(family, window):
    model = decoder(family)
    edit, phases = started(model, full_layers=[1], window=window)
    edit.attach(model.requires_grad_(False))
    assert len(phases) == (1 if family == "llama" else 2)  # Mamba-2 has learned alone in its start
    for phase in phases:
        unseen, optimizer = [phase.data[number] for number in (100, 101)], Muon(model, 0.005)
        before = {name: value.item() for name, value in phase.loss(model, unseen).items()}
        for number in range(12):
            phase.loss(model, [phase.data[number]])["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        assert phase.loss(model, unseen)["loss"] < before["loss"]
        assert before.get("divergence", before["loss"]) < 1  # an output of zero would have the error 1


@pytest.mark.parametrize(("size_of_logits", "expected"), [(0.1, torch.bfloat16), (1000, torch.float32)])
def test_a_cpu_rounds_only_a_model_that_survives_it(size_of_logits, expected, monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_bfloat16", lambda: True)
    model, seen = decoder(tie_word_embeddings=False), set()
    model.lm_head.weight.data *= size_of_logits
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    edit, (phase,) = started(model)
    assert all(torch.equal(weight, weights[name]) for name, weight in model.state_dict().items())

    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    loss = phase.loss(edit.attach(model.requires_grad_(False)), [phase.data[0]])["loss"]
    assert seen == {expected} and loss.isfinite()


@pytest.mark.parametrize("head_dim", [12, 20])  # Mamba-2's heads are as wide, or a fifth of it
def test_mamba_s_start_learns_attention_that_averages_three_tokens(head_dim):
    model = decoder("mistral", head_dim=head_dim, sliding_window=3, max_position_embeddings=256)
    model.model.layers[0].mixer.q_proj.weight.data.zero_()
    model.model.embed_tokens.weight.data[:, 0] = 1  # trained models have such a constant, and the gates need one
    rows = [Row(ids, list(range(256))) for ids in tokens(24, 256).tolist()]

    def error_on_unseen_rows(rehearsals):
        config, lessons = Design().config_for(model.config, [0]), []
        student = start_students(model, config, [0], rows[:20], rehearsals)[0]
        read_as_teacher(model, rows[20:], [0], lessons.append)
        return lessons[0].error(student.plain())

    assert error_on_unseen_rows(150) < error_on_unseen_rows(0) / 3


def test_every_other_text_of_a_start_is_wrapped():
    encoder = Encoder(tokenizer())
    practice = Practice(Texts([DOCUMENTS]), [DOCUMENTS[0]["input_ids"]], encoder, (256, 256), 2, seed=0)
    rows = Rows(practice).of_one_length(2)
    wrapped, unwrapped = (encoder.tokenizer.decode(row.ids[:256]).split("\n") for row in rows)
    assert len(wrapped) > 1 and max(map(len, wrapped[:-1])) <= 100 < len(unwrapped[0])
    assert rows[0].positions == rows[1].positions and len(rows[0].ids) == len(rows[0].positions)


@pytest.mark.parametrize("needed", [0, 2])
def test_the_layer_that_matters_keeps_its_attention(needed):
    model = decoder(**PLAIN)
    for index, layer in enumerate(model.model.layers):
        layer.mixer.o_proj.weight.data *= 1 if index == needed else 0.01
    ids = tokens(1, 40)
    before, hybrid = logits(model, ids), lc.hybridize(model, tokenizer(), DOCUMENTS, steps=2)
    assert hybrid.config.attention_layers == [needed] and hybrid.config.history["runs"][-1]["progress"]["steps"]
    hybrid.model.embed_tokens.weight.data.zero_()
    assert torch.equal(logits(model, ids), before)


def test_a_step_of_muon_has_the_direction_of_torch_s():
    layer = torch.nn.Linear(20, 12)
    ours, theirs = layer.weight, torch.nn.Parameter(torch.eye(12, 20))
    optimizers = [Muon(layer, 0.1), torch.optim.Muon([theirs], 0.1, weight_decay=0, momentum=0.8)]
    for gradient in torch.randn(2, 12, 20):
        ours.data, theirs.data = torch.eye(12, 20), torch.eye(12, 20)
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    close(ours - torch.eye(12, 20), theirs - torch.eye(12, 20), 0.1)  # torch's is in bfloat16


@pytest.mark.parametrize(("flags", "folder"), [("--max_steps 4", ""), ("--max_steps 8 --window 8", "phase-2/")])
def test_a_stopped_stage_resumes_to_the_same_weights(flags, folder, cli, caplog):
    stock("llama", eos_token_id=0, bos_token_id=None, **PLAIN).save_pretrained("llama")
    line = f"{LINE} {flags} --save_steps 2 --output_dir out --json"
    cli(line)
    unbroken = stop_before(f"{folder}checkpoint-4")
    cli(f"{line} --resume")
    assert f"out/{folder}checkpoint-2" in caplog.text and Path("out/model.safetensors").read_bytes() == unbroken


@pytest.mark.parametrize(
    "stages", ["[{objective: hybrid}, {objective: recall, max_length: 128}]", "[{objective: hybrid, max_length: 128}]"]
)
def test_it_precedes_or_follows_recall_training(stages, cli):
    Path("recipe.yaml").write_text(f"{{model: llama, data: texts, max_steps: 2, output_dir: out, stages: {stages}}}")
    cli("train recipe.yaml --eval_documents 0 --use_cpu --json")
    config = lc.from_checkpoint("out").config
    assert (config.context_length, config.mixers.count("mamba2")) == (128, 2)
    assert {run["settings"]["objective"] for run in config.history["runs"]} == {"hybrid", "recall"}
    assert cli("export out plain --json")["model_type"] == "bamba"


def test_a_run_ends_with_a_verdict_also_after_a_further_stage(cli):
    stock("llama", eos_token_id=0, bos_token_id=None, max_position_embeddings=1024).save_pretrained("llama")
    stages = "[{objective: hybrid, full_layers: [0]}, {objective: pretrain, row_length: 32}]"
    Path("recipe.yaml").write_text(f"{{model: llama, data: texts, max_steps: 2, output_dir: out, stages: {stages}}}")
    verdict = cli("train recipe.yaml --verdict_rows 1 --use_cpu --json")["verdict"]
    assert "conversion" in verdict["sentence"] and "cache at 1,024 tokens" in Path("out/README.md").read_text()
    assert verdict["running"]["final"]["cache_bytes"] < verdict["running"]["original"]["cache_bytes"]


def test_a_dry_run_and_half_precision(cli):
    (forecast,) = cli(f"{LINE} --max_steps 9 --output_dir out --dry-run --json")["stages"]
    assert forecast["steps"] == 9 and forecast["seconds"] > 0
    cli(f"{LINE} --max_steps 2 --dtype bfloat16 --full_layers 1 --output_dir out --json")
    saved, source = (lc.from_checkpoint(name).model.layers[1].mixer.q_proj.weight for name in ("out", "llama"))
    assert torch.equal(saved, source)


def test_windows_are_exported_under_the_name_that_servers_know(cli):
    stock("llama", eos_token_id=0, bos_token_id=None, **PLAIN).save_pretrained("llama")
    cli(f"{LINE} --max_steps 2 --window 8 --output_dir out --json")
    servers = cli("export out plain --json")["servers"]
    assert [name for name, reading in servers.items() if reading == RUNS] == ["vllm", "mlx"]
    assert json.loads(Path("plain/config.json").read_text())["model_type"] == "mistral"
    ids = tokens(1, 30)
    close(logits(AutoModelForCausalLM.from_pretrained("plain"), ids), logits(lc.from_checkpoint("out"), ids))


@pytest.mark.slow
def test_two_ranks_end_where_one_does_with_two_rows_a_step(cli, tmp_path):
    for ranks, flags in {2: "--output_dir two", 1: "--output_dir one --gradient_accumulation_steps 2"}.items():
        line = f"{LINE} --max_steps 4 {flags}"
        done = torchrun(Path(__file__).parent / "recipes" / "toy.py", line, ranks=ranks, cwd=tmp_path)
        assert done.returncode == 0, done.stderr[-6000:]
    ids = tokens(1, 30)
    close(logits(lc.from_checkpoint("two"), ids), logits(lc.from_checkpoint("one"), ids), 1e-3)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (decoder, {"keep": 1}, "keep"),
        (decoder, {"full_layers": [0, 1, 2]}, "some must not"),
        (decoder, {"full_layers": [3]}, "layers 0 to 2"),
        (decoder, {"window": 1024}, "window"),
        (decoder, {"window": 40}, "at least 80 tokens"),
        (decoder, {"window": 8}, "No server would run"),  # Ministral has no biases
        (decoder, {"steps": 0}, "one step"),
        (lambda: decoder("mistral"), {}, "plain, full attention"),
        (lambda: tiny("hybrid"), {}, "plain, full attention"),
        (lambda: lc.extend_context(decoder(), 256, "yarn"), {}, "untrained"),
        (lambda: stock("llama"), {}, "from_checkpoint"),
    ],
)
def test_what_it_cannot_convert_is_refused(model, arguments, message):
    with pytest.raises(lc.InputError, match=message):
        lc.hybridize(model(), tokenizer(), DOCUMENTS, **arguments)
