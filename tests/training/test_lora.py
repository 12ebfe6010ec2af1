import pytest
import torch
from safetensors.torch import load_file, save_file

import hf_longctx as lc
from benchmarks.small_families import small_model
from tests.helpers import close, gradients, logits, python, same_gradients, stock, tiny, tokens

peft = pytest.importorskip("peft")


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return model


@pytest.mark.parametrize("kind", ["decoder", "hybrid"])
def test_every_linear_layer_learns_and_merges(kind):
    base, ids = tiny(kind), tokens(2, 40)
    linear = sum(isinstance(module, torch.nn.Linear) for module in base.model.modules())
    model = trained(peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))).train()
    wanted = gradients(model, model(ids, labels=ids).loss)
    assert len(wanted) == 2 * linear and all(grad.abs().max() > 0 for grad in wanted.values())
    model.gradient_checkpointing_enable()
    same_gradients(gradients(model, model(ids, labels=ids).loss), wanted)
    before = logits(model.eval(), ids)
    close(logits(model.merge_and_unload(), ids), before)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "bamba"])
def test_an_adapter_keeps_the_extension_norms_and_embeddings(family, tied, tmp_path):
    stock(family, tie_word_embeddings=tied).save_pretrained(tmp_path / "base")
    base, ids = lc.extend_context(lc.from_checkpoint(tmp_path / "base"), 128), tokens(1, 90)
    model = trained(lc.add_lora(base.to(ids.device), 2, also_train=["norms", "embeddings"]))
    names = " ".join(name for name, grad in gradients(model, model(ids, labels=ids).loss).items() if grad.any())
    assert "embed_tokens" in names and "mixer_norm" in names and "model.norm" in names
    wanted = logits(model, ids)
    model.save_pretrained(tmp_path / "adapter")
    loaded = lc.from_checkpoint(tmp_path / "adapter")
    close(logits(loaded.to(ids.device), ids), wanted)
    for name, merged in {"direct": model.merge_and_unload(), "loaded": loaded}.items():
        merged.save_pretrained(tmp_path / name)
        close(logits(lc.from_checkpoint(tmp_path / name).to(ids.device), ids), wanted)
        close(logits(lc.to_stock(merged), ids), wanted, 1e-4)


def test_a_trainers_checkpoint_keeps_the_extension_of_a_plain_peft_model(tmp_path):
    stock("llama").save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(lc.extend_context(lc.from_checkpoint(tmp_path / "base"), 128), peft.LoraConfig(r=2))
    lc.LongCtxTrainer(model, lc.LongCtxTrainingArguments(tmp_path / "run")).save_model()
    assert lc.from_checkpoint(tmp_path / "run").config.rope_parameters == model.config.rope_parameters


def test_an_adapter_from_elsewhere_is_never_half_loaded(tmp_path):
    stock("llama").save_pretrained(tmp_path / "base")
    theirs = stock("llama").from_pretrained(tmp_path / "base")
    peft.get_peft_model(theirs, peft.LoraConfig(r=2)).save_pretrained(tmp_path / "stock")
    weights = tmp_path / "stock" / "adapter_model.safetensors"
    save_file({name.replace("self_attn", "attn"): t.clone() for name, t in load_file(weights).items()}, weights)
    with pytest.raises(lc.InputError, match=r"made for another model.*\.attn"):
        lc.from_checkpoint(tmp_path / "stock")


@pytest.mark.slow
def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, transformers.modeling_utils; known = set(sys.modules)\n"
    code += "import hf_longctx; print(*sys.modules.keys() - known)"
    assert not {"peft", "datasets", "trl", "numba", "matplotlib", "triton"} & set(python(code).stdout.split())


@pytest.mark.parametrize("targets", [["gate_proj", "up_proj", "down_proj"], ["gate_up_proj", "down_proj"]])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "mixtral"])
def test_the_usual_targets_reach_both_matrices_of_the_experts(family, targets):
    model = lc.from_checkpoint(small_model(family))
    before = {name: p.clone() for name, p in model.named_parameters() if ".experts." in name}
    merged = trained(lc.add_lora(model, 2, targets=targets)).merge_and_unload()
    assert before and not any(torch.equal(p, merged.get_parameter(name)) for name, p in before.items())


def test_a_second_adapter_is_refused():
    with pytest.raises(lc.InputError, match="Merge it first"):
        lc.add_lora(lc.add_lora(tiny(), 2), 2)
