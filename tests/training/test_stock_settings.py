"""A setting of `Trainer` works as in stock transformers, or is refused."""

import math
import os

import pytest
import torch
import torch.nn.functional as F

import hf_longctx as lc
from hf_longctx.training.resume import check_folder, claim_folder, last_whole_checkpoint
from hf_longctx.training.settings import read_settings
from tests.helpers import logits, stock, tiny, tokens

DOCUMENTS = [tokens(n, seed=n) for n in (4, 16)]
ROWS = [{"input_ids": ids.tolist()} for ids in DOCUMENTS]


def train(model, folder, collator=None, **options):
    options = {"max_steps": 1, "save_strategy": "no", "per_device_train_batch_size": 2} | options
    return lc.LongCtxTrainer(model, lc.LongCtxTrainingArguments(str(folder), **options), collator, ROWS).train()


def test_label_smoothing_scores_each_documents_next_token(tmp_path):
    model = tiny()
    scores = torch.cat([logits(model, ids[None])[0, :-1] for ids in DOCUMENTS])
    wanted = F.cross_entropy(scores, torch.cat([ids[1:] for ids in DOCUMENTS]), label_smoothing=0.1)
    assert train(model, tmp_path, label_smoothing_factor=0.1).training_loss == pytest.approx(float(wanted), rel=1e-5)


def test_neftune_noise_follows_each_documents_length(tmp_path):
    model, seen = tiny(), {}
    table = model.get_input_embeddings().weight.detach().clone()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.update(ids=args[0][0]))
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.update(noisy=args[0][0].detach()))
    train(model, tmp_path, neftune_noise_alpha=5, train_sampling_strategy="sequential")
    for noise in (seen["noisy"] - table[seen["ids"]]).split([4, 16]):
        assert float(noise.abs().max()) == pytest.approx(5 / math.sqrt(noise.numel()), rel=0.05)


def test_a_foreign_model_must_keep_packed_documents_apart(tmp_path):
    assert math.isfinite(train(stock("llama"), tmp_path, lc.PackingCollator(), use_cache=False).training_loss)
    with pytest.raises(lc.InputError, match="see each other"):
        train(stock("mamba"), tmp_path, lc.PackingCollator())


def test_weights_in_half_precision(tmp_path, caplog):
    with pytest.raises(lc.InputError, match="float16"):
        train(tiny().half(), tmp_path)
    train(tiny().bfloat16(), tmp_path)
    assert "rounds away updates" in caplog.text


def test_resuming_needs_whole_files_and_the_optimiser(tmp_path):
    train(tiny(), tmp_path, max_steps=3, save_strategy="steps", save_steps=1)
    for step, name in {3: "optimizer.pt", 2: "model.safetensors"}.items():
        path = tmp_path / f"checkpoint-{step}" / name
        path.write_bytes(path.read_bytes()[:-100])
        assert last_whole_checkpoint(tmp_path) == str(tmp_path / f"checkpoint-{step - 1}")
    (tmp_path / "checkpoint-1" / "optimizer.pt").unlink()
    with pytest.raises(lc.InputError, match="no optimiser state"):
        last_whole_checkpoint(tmp_path)


def test_a_finished_run_takes_no_further_step(tmp_path):
    trained, again = tiny(), tiny()
    options = {"max_steps": 3, "save_steps": 3, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}
    for model in (trained, again):
        trainer = lc.LongCtxTrainer(model, lc.LongCtxTrainingArguments(str(tmp_path), **options), None, ROWS)
        assert trainer.train(resume_from_checkpoint=True).global_step == 3
    assert all(map(torch.equal, trained.parameters(), again.parameters()))


def test_resuming_needs_the_same_data(tmp_path):
    text = tmp_path / "texts" / "a.txt"
    text.parent.mkdir()
    text.write_text("one")
    stages = recipe(tmp_path, f"output_dir: out\nresume: true\ndata: [{text.parent}]")
    claim_folder(tmp_path / "out", stages)
    text.write_text("one")
    check_folder(tmp_path / "out", stages)
    text.write_text("two")
    os.utime(text, (0, 0))
    with pytest.raises(lc.InputError, match="has changed"):
        check_folder(tmp_path / "out", stages)


def recipe(folder, text):
    (folder / "recipe.yaml").write_text(f"model: m\n{text}")
    return read_settings(folder / "recipe.yaml")


def test_a_name_that_looks_like_a_number(tmp_path):
    (stage,) = recipe(tmp_path, "output_dir: 1.10\ndata: [007, {path: 2.50, weight: 2}]")
    assert stage.arguments["output_dir"] == "1.10"
    assert stage.recipe.data == ["007", '{"path": "2.50", "weight": 2}']


def test_dpo_has_its_own_learning_rate_and_a_resumed_run_keeps_its_own(tmp_path):
    text = f"output_dir: {tmp_path / 'out'}\ndata: [d]\nresume: true\nstages: [{{}}, {{objective: dpo}}]"
    assert [stage.arguments["learning_rate"] for stage in recipe(tmp_path, text)] == [5e-5, 1e-6]
    claim_folder(tmp_path / "out", recipe(tmp_path, text + "\nlearning_rate: 5e-5"))
    check_folder(tmp_path / "out", recipe(tmp_path, text))


ALIASES = "\n".join(["a0: &a0 [x]", *(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "aliases stand for"),
        ("learning_rate: -1", "learning_rate must be"),
        ("report_to: nowhere", "not installed"),
        ("stages: [{}, {push_to_hub: true}]", "push_to_hub belongs to the whole run"),
    ],
    ids=["aliases", "rate", "report", "push"],
)
def test_recipes_that_are_refused(text, message, tmp_path):
    with pytest.raises(lc.InputError, match=message):
        recipe(tmp_path, f"output_dir: out\ndata: [d]\n{text}")
