"""Reading and writing a layer at a time gives what reading and writing the whole model gives."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import hf_longctx as lc
from hf_longctx.checkpoints import by_layer
from tests.helpers import STOCK, close, logits, stock, tiny, tokens


@pytest.mark.parametrize("family", [*STOCK, "ours"])
def test_a_model_that_is_read_by_layer(family, tmp_path):
    (tiny("hybrid") if family == "ours" else stock(family)).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    model, whole = by_layer.open_unread(str(tmp_path), "float32"), lc.from_checkpoint(tmp_path, dtype="float32")
    for layer in model.model.layers:
        assert all(p.untyped_storage().nbytes() == 4 for p in layer.parameters() if p.ndim > 1)
        by_layer.read_layer(layer)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert model.config.to_dict() == whole.config.to_dict() and model.num_parameters() == whole.num_parameters()


def test_a_missing_weight_is_named_before_any_layer_is_read(tmp_path):
    tiny().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: t.clone() for name, t in weights.items() if "1.mlp.up_proj" not in name}, tmp_path / "model.safetensors"
    )
    with pytest.raises(lc.InputError, match=r"lacks 1 weights, such as model\.layers\.1\.mlp\.up_proj"):
        by_layer.open_unread(str(tmp_path), "auto")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("options", [{"also_train": ["norms", "embeddings"]}, {"targets": ["lm_head", "q_proj"]}])
def test_an_adapter_is_merged_and_saved_by_layer(options, tmp_path, monkeypatch):
    monkeypatch.setattr(by_layer, "SMALLEST_FILE", 1)
    stock("qwen3").save_pretrained(tmp_path / "base")
    models = []
    for base in (lc.from_checkpoint(tmp_path / "base"), by_layer.open_unread(str(tmp_path / "base"), "auto")):
        torch.manual_seed(0)
        models.append(lc.add_lora(base, 2, **options))
        for parameter in (p for p in models[-1].parameters() if p.requires_grad):
            parameter.data = parameter + 0.05 * torch.randn_like(parameter)
    model, layers = by_layer.merged_by_layer(models[1])
    by_layer.save_by_layer(model, layers, tmp_path, lambda part: model.save_pretrained(tmp_path, state_dict=part))
    assert len(list(tmp_path.glob("model-*-of-00004.safetensors"))) == 4 and not list(tmp_path.glob("*.part"))
    close(logits(lc.from_checkpoint(tmp_path), tokens(1, 20)), logits(models[0], tokens(1, 20)))
