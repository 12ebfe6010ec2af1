"""Checkpoints that load without a word elsewhere, and wrongly."""

import json

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.checkpoints.exporting.push import push_folder
from tests.helpers import DEVICE, close, logits, stock, tiny, tokens

IDS = tokens(1, 24)


def saved(folder, family="llama", edits=None, **fields):
    stock(family, **fields).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | (edits or {})))
    return str(folder)


def opened(folder):
    return lc.from_checkpoint(folder).to(DEVICE)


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
