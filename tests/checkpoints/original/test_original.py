"""Checkpoints of the mamba_ssm package, against logits that its own code computed."""

import json

import pytest
import torch
from safetensors.torch import load_file

import hf_longctx as lc
from tests.checkpoints.original.record_original import CONFIGS, RECORD
from tests.helpers import close, logits


def saved(name, folder, **changes):
    tensors = {key.partition("/")[2]: t for key, t in load_file(RECORD).items() if key.startswith(f"{name}/")}
    ids, wanted = tensors.pop("ids"), tensors.pop("logits")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    return ids, wanted


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_equal_mamba_ssms(name, tmp_path):
    ids, wanted = saved(name, tmp_path)
    close(logits(lc.from_checkpoint(tmp_path), ids), wanted)


def test_a_pure_mamba_exports_to_transformers(tmp_path):
    ids, wanted = saved("mamba1", tmp_path)
    close(logits(lc.to_stock(lc.from_checkpoint(tmp_path)), ids), wanted)


def test_an_option_that_we_lack_is_named(tmp_path):
    saved("mamba2", tmp_path, ssm_cfg={"layer": "Mamba2", "norm_before_gate": True})
    with pytest.raises(lc.InputError, match="norm_before_gate=True"):
        lc.from_checkpoint(tmp_path)
