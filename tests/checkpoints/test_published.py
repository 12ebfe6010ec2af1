"""A published model of each family, by its name and the values of its config.json, against stock transformers.

published.json leaves out settings that only affect initialisation. Bamba's values are those of IBM's training code,
in transformers' names. Those of Qwen3.5, Qwen3-Next, Nemotron, Falcon and LFM2 are second-hand, and have not been
compared with the models' own files.
"""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hf_longctx as lc
from hf_longctx.checkpoints.exporting.export import stock_config
from hf_longctx.checkpoints.families import FAMILIES
from hf_longctx.checkpoints.load import read_config
from tests.helpers import VOCAB, close, jitter, logits, tokens

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_text())
STOCK = [name for name, fields in PUBLISHED.items() if "model_type" in fields]
# An export states these sizes outright.
RESTATED = {"tiiuae/falcon-mamba-7b": {"expand"}, "LiquidAI/LFM2-350M": {"block_auto_adjust_ff_dim"}}


def written(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


def as_json(value):
    return json.loads(json.dumps(value))


def shapes(config):
    with torch.device("meta"):
        return {name: tuple(t.shape) for name, t in AutoModelForCausalLM.from_config(config).state_dict().items()}


def test_every_family_has_one():
    assert {PUBLISHED[name]["model_type"] for name in STOCK} == FAMILIES.keys()


@pytest.mark.parametrize("name", STOCK)
def test_the_weights_have_the_stock_shapes_in_and_out(name, tmp_path):
    source = AutoConfig.from_pretrained(written(tmp_path, PUBLISHED[name]))
    family, ours = read_config(str(tmp_path))
    stacked = {
        theirs: torch.cat([torch.empty(shape, device="meta") for shape in parts.values()]).shape
        for theirs, parts in family.weights(ours).items()
    }
    exported = stock_config(ours)[1]
    assert stacked == shapes(source) == shapes(exported)
    for field in PUBLISHED[name].keys() & source.__dataclass_fields__.keys() - {
        "architectures",
        "rope_parameters",
        *RESTATED.get(name, ()),
    }:
        assert as_json(getattr(exported, field)) == as_json(getattr(source, field)), field
    found, wanted = (getattr(config, "rope_parameters", None) or {} for config in (exported, source))
    assert found == {key: value for key, value in wanted.items() if not key.startswith("mrope_")}  # those serve images


@pytest.mark.parametrize("name", [name for name in STOCK if "num_attention_heads" in PUBLISHED[name]])
def test_one_attention_layer_gives_the_stock_logits_at_far_positions(name, tmp_path):
    """The head size, the scales and RoPE are the published ones. Only the layers, heads and vocabulary are fewer."""
    fields = PUBLISHED[name]
    width = 2 * fields.get("head_dim", fields["hidden_size"] // fields["num_attention_heads"])
    small = {"hidden_size": width, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    small |= {"vocab_size": VOCAB, "intermediate_size": 8, "initializer_range": 0.1, "torch_dtype": "float32"}
    small |= {"bos_token_id": 1, "eos_token_id": 2}
    only_attention = {"attn_layer_offset": 0, "attn_layer_indices": [0], "layer_types": ["attention"]}
    only_attention |= {"mamba_n_heads": 2 * width // fields.get("mamba_d_head", 1)}
    only_attention |= {"full_attention_interval": 1, "full_attn_idxs": [0], "hybrid_override_pattern": "*"}
    only_attention |= {"mamba_d_ssm": 2 * width, "block_ff_dim": 8}
    only_attention |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 4)
    small |= {field: value for field, value in only_attention.items() if field in fields}
    source = jitter(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(written(tmp_path, fields | small))))
    ids = tokens(1, 32).cpu()
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(32)[None] * 997}
    ours = lc.from_checkpoint(source)
    for model in (ours, lc.to_stock(ours)):
        close(logits(model, **batch, use_cache=False), logits(source, **batch, use_cache=False), 1e-4)


def test_mamba_ssms_config_exports_as_the_same_model_in_transformers(tmp_path):
    name = "state-spaces/mamba2-130m"
    exported = stock_config(read_config(written(tmp_path, PUBLISHED[name]))[1])[1]
    assert shapes(exported) == shapes(
        AutoConfig.from_pretrained(written(tmp_path, PUBLISHED[f"{name}, in transformers' names"]))
    )
