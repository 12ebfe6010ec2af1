import math

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import hf_longctx as lc
from tests.helpers import KINDS, close, same_gradients, tiny, tokenizer, tokens

DOCUMENTS = [{"input_ids": tokens(length, seed=length).tolist()} for length in (2, 19, 5, 11)]


def arguments(folder, kind=None, **fields):
    usual = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    return (kind or lc.LongCtxTrainingArguments)(folder, disable_tqdm=True, **usual | fields)


def mean_loss(model):
    """Each document alone, and from its logits."""
    rows = [torch.tensor(document["input_ids"], device=model.device) for document in DOCUMENTS]
    losses = [torch.nn.functional.cross_entropy(model(r[None]).logits[0, :-1], r[1:], reduction="none") for r in rows]
    return torch.cat(losses).mean()


def takes_the_exact_step(trainer, kind):
    """One step of SGD at a rate of 1 takes away the gradient."""
    before = tiny(kind)
    mean_loss(before).backward()
    trainer.train()
    steps = {name: p - trainer.model.get_parameter(name) for name, p in before.named_parameters()}
    same_gradients(steps, {name: p.grad for name, p in before.named_parameters()}, 2e-3)  # a difference of weights


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (1, 4)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_trainer_makes_one_update_however_the_batch_is_cut(kind, batch, accumulation, tmp_path):
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    args = arguments(tmp_path, TrainingArguments, dataloader_pin_memory=False, **sizes)
    takes_the_exact_step(Trainer(tiny(kind), args, lc.PackingCollator(), DOCUMENTS), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_packed_rows_with_checkpointing_make_that_update_too(kind, tmp_path):
    pytest.importorskip("datasets")
    rows = lc.pack_dataset(DOCUMENTS, 21)
    trainer = lc.LongCtxTrainer(
        tiny(kind), arguments(tmp_path, gradient_accumulation_steps=2, logging_steps=1), train_dataset=rows
    )
    takes_the_exact_step(trainer, kind)
    assert len(rows) == 2 and trainer.model.is_gradient_checkpointing
    assert trainer.state.log_history[0]["tokens_per_second"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_trls_own_packing_is_exact(kind, tmp_path, datasets_cache):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = {"packing": True, "max_length": 21, "per_device_train_batch_size": 2, "bf16": False}
    args, data = arguments(tmp_path, trl.SFTConfig, **options), datasets.Dataset.from_list(DOCUMENTS)
    takes_the_exact_step(trl.SFTTrainer(tiny(kind), args, train_dataset=data, processing_class=tokenizer()), kind)


@pytest.mark.parametrize("batch", [1, 3])
def test_evaluation_is_weighted_by_tokens(batch, tmp_path):
    model = tiny("hybrid")
    found = lc.LongCtxTrainer(model, arguments(tmp_path, per_device_eval_batch_size=batch)).evaluate(DOCUMENTS)
    close(torch.tensor(found["eval_loss"]), mean_loss(model))


def test_compute_metrics_gets_logits(tmp_path):
    trainer = lc.LongCtxTrainer(
        tiny(), arguments(tmp_path), compute_metrics=lambda p: {"width": p.predictions.shape[-1]}
    )
    assert trainer.evaluate(DOCUMENTS)["eval_width"] == 97


def test_only_matrices_decay(tmp_path):
    model = tiny("hybrid", mamba1_inner_norms=True, qk_norm=True)
    optimizer = lc.LongCtxTrainer(model, arguments(tmp_path, weight_decay=0.1)).create_optimizer()
    decayed = {id(p) for group in optimizer.param_groups if group["weight_decay"] for p in group["params"]}
    for name, parameter in model.named_parameters():
        assert (id(parameter) in decayed) == (parameter.ndim > 1 and "A_log" not in name), name


@pytest.mark.parametrize(
    ("where", "message"), [("loss", "The loss is nan in step 2"), ("gradient", "not finite after step 2")]
)
def test_what_is_not_finite_stops_the_run_before_a_checkpoint(where, message, tmp_path):
    class Spoil(TrainerCallback):
        def on_save(self, *_, model, **__):
            if where == "loss":
                model.model.norm.register_forward_hook(lambda _, __, out: (out[0] * math.nan, out[1]))
            else:
                model.lm_head.weight.register_hook(lambda grad: grad * math.nan)

    args = arguments(tmp_path, max_steps=3, save_strategy="steps", save_steps=1)
    with pytest.raises(lc.InputError, match=message):
        lc.LongCtxTrainer(tiny(), args, train_dataset=DOCUMENTS, callbacks=[Spoil()]).train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]
