"""Adapters go both ways between our models and the stock ones, and survive a save and a merge."""

import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_longctx as lc
from tests.checkpoints.test_unusual import IDS, opened, saved
from tests.helpers import DEVICE, STOCK, close, logits, tokens

peft = pytest.importorskip("peft")


@torch.no_grad()
def as_if_trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def with_peft(base, adapter):
    return peft.PeftModel.from_pretrained(base.to(DEVICE), adapter).eval()


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"also_train": ["norms", "embeddings"]}) for family in STOCK),
        ("granitemoehybrid", {"targets": ["up_proj", "q_proj"], "alpha": 7}),
        ("mamba", {}),
        ("qwen3", {"targets": ["lm_head", "v_proj"]}),
    ],
)
def test_our_adapter_works_on_the_stock_base_and_on_ours(family, options, tmp_path):
    base, folder = saved(tmp_path / "base", family), tmp_path / "adapter"
    model = as_if_trained(lc.add_lora(opened(base), 2, **options))
    wanted = logits(model, IDS)
    model.save_pretrained(folder)
    close(logits(with_peft(AutoModelForCausalLM.from_pretrained(base), folder), IDS), wanted, 1e-4)
    close(logits(with_peft(opened(base), folder), IDS), wanted)
    again = lc.add_lora(opened(base), 2, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        again.load_adapter(folder, "default")
        merged = opened(folder)
    assert not [warning for warning in caught if "keys" in str(warning.message)]
    close(logits(again, IDS), wanted)
    close(logits(merged, IDS), wanted, 1e-4)


def test_names_are_those_of_the_base(tmp_path):
    """A server refuses weights that it does not know, so a stock decoder's adapter holds no copy under our names."""
    opened(saved(tmp_path / "stock")).save_pretrained(tmp_path / "ours")
    for base, name, other in [("stock", ".self_attn.", ".mixer."), ("ours", ".mixer.", ".self_attn.")]:
        lc.add_lora(opened(tmp_path / base), 2).save_pretrained(tmp_path / "adapter")
        keys = " ".join(load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
        assert name in keys and other not in keys


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
@pytest.mark.parametrize(("family", "plain"), [("llama", False), ("llama", True), ("granitemoehybrid", False)])
def test_a_checkpoint_resumes_and_works_on_the_stock_base(family, plain, tmp_path):
    base, rows = saved(tmp_path / "base", family), [{"input_ids": tokens(20).tolist()}]

    def train(name, resume=None):
        model = opened(base)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if plain else lc.add_lora(model, 2)
        args = lc.LongCtxTrainingArguments(tmp_path / name, max_steps=2, save_steps=1, learning_rate=0.05)
        lc.LongCtxTrainer(model, args, train_dataset=rows).train(resume)
        return logits(model.eval(), IDS)

    wanted = train("whole")
    close(train("resumed", str(tmp_path / "whole" / "checkpoint-1")), wanted)
    stock = with_peft(AutoModelForCausalLM.from_pretrained(base), tmp_path / "whole" / "checkpoint-2")
    close(logits(stock, IDS), wanted, 1e-4)


def test_peft_puts_an_adapter_with_stock_names_on_a_converted_copy(tmp_path):
    base = opened(saved(tmp_path / "stock"))
    base.save_pretrained(tmp_path / "ours")
    model = as_if_trained(lc.add_lora(base, 2))
    model.save_pretrained(tmp_path / "adapter")
    close(logits(with_peft(opened(tmp_path / "ours"), tmp_path / "adapter"), IDS), logits(model, IDS))


def test_an_adapter_with_our_names_on_a_stock_base_still_opens(tmp_path):
    base = saved(tmp_path / "base")
    model = as_if_trained(lc.add_lora(opened(base), 2, also_train=["norms"]))
    model.save_pretrained(tmp_path / "adapter")
    ours = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file({name: t.clone() for name, t in ours.items()}, tmp_path / "adapter" / "adapter_model.safetensors")
    assert ".mixer." in " ".join(load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    again = lc.add_lora(opened(base), 2, also_train=["norms"])
    again.load_adapter(tmp_path / "adapter", "default")
    close(logits(again, IDS), logits(model, IDS))
    close(logits(opened(tmp_path / "adapter"), IDS), logits(model, IDS))


def test_an_adapter_without_a_stock_form_says_so(tmp_path, caplog):
    model = peft.get_peft_model(opened(saved(tmp_path / "base")), peft.LoraConfig(r=2, use_dora=True))
    lc.LongCtxTrainer(model, lc.LongCtxTrainingArguments(tmp_path / "run")).save_model()
    assert "not on the stock one, because it uses use_dora" in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("family", "also_train"), [("llama", []), ("qwen3", ["norms", "embeddings"])])
def test_an_adapter_on_a_quantised_base(family, also_train, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = saved(tmp_path / "base", family, hidden_size=64, intermediate_size=64, num_attention_heads=2, head_dim=32)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    model = as_if_trained(lc.add_lora(lc.from_checkpoint(base, **options), 2, also_train=also_train))
    wanted = logits(model, IDS)
    model.save_pretrained(tmp_path / "adapter")
    quantised = lc.from_checkpoint(tmp_path / "adapter", **options)
    assert any(weight.dtype == torch.uint8 for weight in quantised.parameters())
    close(logits(quantised, IDS), wanted, 1e-4)
    for name, merged in {"direct": model.merge_and_unload(), "loaded": opened(tmp_path / "adapter")}.items():
        lc.to_stock(merged).save_pretrained(tmp_path / name)
        close(logits(opened(tmp_path / name), IDS), wanted, 1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_a_tied_head(tmp_path):
    model = as_if_trained(lc.add_lora(opened(saved(tmp_path / "base", "qwen3")), 2, targets=["lm_head"]))
    wanted = logits(model, IDS)
    model.save_pretrained(tmp_path / "adapter")
    close(logits(opened(tmp_path / "adapter"), IDS), wanted)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    close(logits(opened(tmp_path / "merged"), IDS), wanted)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_an_adapter_with_added_tokens(family, tmp_path):
    base = opened(saved(tmp_path / "base", family))
    base.resize_token_embeddings(104, mean_resizing=False)
    model = as_if_trained(lc.add_lora(base, 2, also_train=["embeddings"]))
    model.save_pretrained(tmp_path / "adapter")
    close(logits(opened(tmp_path / "adapter"), IDS), logits(model, IDS))


def test_saving_an_adapter_never_reads_its_base_as_one_of_ours(tmp_path):
    model = as_if_trained(lc.add_lora(opened(saved(tmp_path / "base", "mistral", {"head_dim": None})), 2))
    model.save_pretrained(tmp_path / "adapter")
    close(logits(opened(tmp_path / "adapter"), IDS), logits(model, IDS))


@pytest.mark.parametrize(
    ("family", "targets"), [("llama", ["q_proj", "down_proj"]), ("granitemoehybrid", ["input_linear"])]
)
def test_an_adapter_of_the_stock_model(family, targets, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", family)).to(DEVICE)
    theirs = as_if_trained(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets)))
    theirs.save_pretrained(tmp_path / "adapter")
    ours = opened(tmp_path / "adapter")
    assert ours.config.model_type.startswith("longctx")
    close(logits(ours, IDS), logits(theirs, IDS), 1e-4)
