"""What importing the package tells other libraries."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers

import hf_longctx as lc
from benchmarks.small_families import small_model
from hf_longctx.integrations import peft as our_peft
from tests.helpers import close, logits, tiny, tokens

peft = pytest.importorskip("peft")


def test_peft_s_default_targets_are_every_linear_layer_of_the_mixers():
    base = tiny("hybrid", mixers=["deltanet", "short_conv", "mamba1"], delta_key_heads=2, delta_value_heads=2)
    linear = sum(isinstance(module, torch.nn.Linear) for module in base.model.modules())
    model = peft.get_peft_model(base, peft.LoraConfig(r=2))
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * linear


@pytest.mark.parametrize("kind", ["decoder", "hybrid"])
def test_label_smoothing_in_the_plain_trainer_scores_the_next_token(kind, tmp_path):
    model, ids = tiny(kind), tokens(2, 9)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, label_smoothing_factor=0.1))
    wanted = F.cross_entropy(logits(model, ids)[:, :-1].mT, ids[:, 1:], label_smoothing=0.1)
    close(trainer.compute_loss(model, {"input_ids": ids, "labels": ids}), wanted)


@pytest.mark.parametrize("make", [tiny, lambda: lc.from_checkpoint(small_model("olmo2"))], ids=["backbone", "stock"])
def test_the_package_learns_where_peft_alone_saves_an_adapter(make, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(our_peft, "AFTER_ADAPTER_SAVE", [lambda *given: saved.append(given)])
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(lc.extend_context(make(), 128), config)
    adapted.save_pretrained(tmp_path / "first")
    twin = copy.deepcopy(adapted)
    twin.save_pretrained(tmp_path / "twin")
    pickle.loads(pickle.dumps(config)).save_pretrained(tmp_path / "config alone")
    assert saved == [(adapted.get_base_model(), tmp_path / "first"), (twin.get_base_model(), tmp_path / "twin")]
    assert peft.PeftConfig.from_pretrained(tmp_path / "config alone").r == 2 and adapted.config.extension["trained"]
