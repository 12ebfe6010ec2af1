"""Checkpoints and adapters that load without a word elsewhere, and wrongly."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.checkpoints.push import push_folder
from tests.helpers import DEVICE, close, logits, stock, tiny, tokens

IDS = tokens(1, 24)


def saved(folder, family="llama", edits=None, **fields):
    stock(family, **fields).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | (edits or {})))
    return str(folder)


def opened(folder):
    return lc.from_checkpoint(folder).to(DEVICE)


@torch.no_grad()
def as_if_trained(model):
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model.eval()


def test_a_mistral_with_windows_in_some_layers(tmp_path):
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    source = saved(tmp_path, "mistral", {"layer_types": kinds})
    close(logits(opened(source), IDS), logits(AutoModelForCausalLM.from_pretrained(source).to(DEVICE), IDS))


def test_llama_has_no_partial_rotation():
    model = tiny(head_dim=8, rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5})
    with pytest.raises(lc.InputError, match="partial_rotary_factor"):
        lc.to_stock(model)


def test_our_own_checkpoint_must_be_whole(tmp_path):
    tiny().save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(path).items() if "1.mixer.q_proj" not in name}, path)
    with pytest.raises(lc.InputError, match="q_proj"):
        lc.from_checkpoint(tmp_path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(lc.InputError, match="damaged or incomplete"):
        push_folder(tmp_path, "me/model", dry_run=True)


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
    peft = pytest.importorskip("peft")
    base = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base", family)).to(DEVICE)
    theirs = as_if_trained(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets)))
    theirs.save_pretrained(tmp_path / "adapter")
    ours = opened(tmp_path / "adapter")
    assert ours.config.model_type.startswith("longctx")
    close(logits(ours, IDS), logits(theirs, IDS), 1e-4)
