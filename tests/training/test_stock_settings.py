"""A setting of `Trainer` works as in stock transformers, or is refused."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

import hf_longctx as lc
from hf_longctx.compat import fingerprint_of
from hf_longctx.training.engine.arguments import refuse_for_our_models
from hf_longctx.training.engine.checkpoints import last_whole_checkpoint
from tests.helpers import close, logits, stock, tiny, tokenizer, tokens

DOCUMENTS = [tokens(n, seed=n) for n in (4, 16)]
ROWS = [{"input_ids": ids.tolist()} for ids in DOCUMENTS]


def train(model, folder, collator=None, **options):
    options = {"max_steps": 1, "save_strategy": "no", "per_device_train_batch_size": 2} | options
    return lc.LongCtxTrainer(model, lc.LongCtxTrainingArguments(str(folder), **options), collator, ROWS).train()


SETTINGS = {
    "optimiser": {
        "weight_decay": 0.3,
        "adam_beta1": 0.5,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.1,
    },
    "schedule": {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-3}, "warmup_steps": 1},
    "batches": {"gradient_accumulation_steps": 2, "dataloader_drop_last": True, "average_tokens_across_devices": False},
    "epochs": {"max_steps": -1, "num_train_epochs": 1.5, "seed": 3, "data_seed": 4, "auto_find_batch_size": True},
    "sampler": {
        "train_sampling_strategy": "group_by_length",
        "remove_unused_columns": False,
        "label_names": ["labels"],
    },
    "smoothing": {"label_smoothing_factor": 0.2, "gradient_accumulation_steps": 2, "use_cache": True},
    "adafactor": {"optim": "adafactor", "torch_empty_cache_steps": 1, "include_num_input_tokens_seen": "non_padding"},
    "best": {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 1, "greater_is_better": True},
    "plateau": {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_on_start": True, "eval_accumulation_steps": 1},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_packed_training_equals_that_of_the_stock_model_on_padded_batches(name, tmp_path):
    rows = [{"input_ids": (ids := tokens(n, seed=n).tolist()), "labels": ids} for n in (4, 16, 9, 7, 12)]
    rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
    options = {"max_steps": 3, "learning_rate": 1e-2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    options |= {"per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True} | SETTINGS[name]
    theirs = stock("llama", attention_bias=False)  # a key's bias gets only rounding errors, which Adam would blow up
    ours, args = lc.from_checkpoint(theirs), TrainingArguments(tmp_path / "a", dataloader_pin_memory=False, **options)
    wanted = Trainer(theirs, args, DataCollatorForSeq2Seq(tokenizer()), rows, rows[:2])
    wanted.train()
    found = lc.LongCtxTrainer(ours, lc.LongCtxTrainingArguments(tmp_path / "b", **options), None, rows, rows[:2])
    found.train()
    close(logits(ours.eval(), tokens(1, 20)), logits(theirs.eval(), tokens(1, 20)), 1e-3)
    for mine, other in zip(found.state.log_history, wanted.state.log_history, strict=True):
        for key in other.keys() & {"loss", "eval_loss", "grad_norm", "learning_rate", "num_input_tokens_seen"}:
            assert mine[key] == pytest.approx(other[key], rel=1e-3), key


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("use_liger_kernel", True, "use_liger_kernel does not apply"),
        ("parallelism_config", SimpleNamespace(cp_size=2), "Use sequence_parallel_size"),
        ("fsdp_config", {"activation_checkpointing": True}, "Remove activation_checkpointing"),
    ],
)
def test_settings_that_our_models_cannot_heed(name, value, message, tmp_path):
    args = TrainingArguments(tmp_path)
    args.fsdp, args.fsdp_config = name == "fsdp_config", {}
    setattr(args, name, value)
    with pytest.raises(lc.InputError, match=message):
        refuse_for_our_models(args)


def test_the_trainer_refuses_them_and_several_gpus_in_one_process(tmp_path, monkeypatch):
    with pytest.raises(lc.InputError, match="use_liger_kernel"):
        train(tiny(), tmp_path, use_liger_kernel=True)
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(lc.InputError, match="Use torchrun"):
        train(tiny(), tmp_path)


def test_the_private_methods_that_we_override_or_call_exist():
    names = ["_save", "_save_rng_state", "_push_from_checkpoint", "_prepare_inputs"]
    assert [name for name in names if not hasattr(Trainer, name)] == []


def test_a_data_set_has_a_fingerprint_that_follows_its_rows():
    dataset = pytest.importorskip("datasets").Dataset
    one, same, other = (fingerprint_of(dataset.from_list(rows)) for rows in (ROWS, ROWS, ROWS[:1]))
    assert isinstance(one, str) and one == same != other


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


def test_a_step_without_labels_is_announced(tmp_path, caplog):
    args = lc.LongCtxTrainingArguments(tmp_path, max_steps=1, save_strategy="no")
    lc.LongCtxTrainer(tiny(), args, None, [{"input_ids": [3, 4, 5], "labels": [-100] * 3}]).train()
    assert "had no labels" in caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_reach_weights_that_came_in_half_precision(dtype, tmp_path):
    found, wanted = tiny().to(dtype), tiny().to(dtype).float()
    for model in (found, wanted):
        train(model, tmp_path, learning_rate=1e-5)
    assert all(map(torch.equal, found.parameters(), wanted.parameters()))


def test_bfloat16_weights_are_kept_on_request(tmp_path):
    model = tiny().bfloat16()
    train(model, tmp_path, keep_bf16_weights=True)
    assert model.dtype == torch.bfloat16


def test_checkpoints_come_by_time_and_only_the_latest_of_those_stay(tmp_path):
    train(tiny(), tmp_path, max_steps=7, save_strategy="steps", save_steps=3, save_minutes=1e-9)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"checkpoint-{step}" for step in (3, 4, 5, 6, 7)]
    assert lc.LongCtxTrainingArguments(tmp_path).save_minutes == 10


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
