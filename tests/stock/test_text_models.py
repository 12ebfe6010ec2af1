"""The text model of a multimodal checkpoint, against the whole model in plain transformers."""

import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

import hf_longctx as lc
from benchmarks import families
from benchmarks.families import LONG, plain
from benchmarks.small_families import small_config, small_model
from hf_longctx.checkpoints.text_model import MULTIMODAL
from tests.helpers import close, logits, tokenizer


@pytest.mark.parametrize("family", MULTIMODAL)
def test_files_and_a_loaded_model_give_the_whole_model_s_logits(family, tmp_path, caplog):
    whole = small_model(family)
    whole.save_pretrained(tmp_path)
    for source in (tmp_path, whole):
        model = lc.from_checkpoint(source)
        assert model.config.model_type == whole.config.text_config.model_type
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
        families.check_passes(model, whole)
    assert "Only the language model is read" in caplog.text


def test_a_head_of_its_own_is_kept_though_the_config_ties_it(tmp_path):
    whole = small_model("mistral3", tie_word_embeddings=False)
    whole.config.tie_word_embeddings = True
    whole.save_pretrained(tmp_path / "whole")
    lc.from_checkpoint(tmp_path / "whole").save_pretrained(tmp_path / "text")
    assert not json.loads((tmp_path / "text/config.json").read_text())["tie_word_embeddings"]
    close(logits(plain(tmp_path / "text"), LONG), logits(whole, LONG))


def test_the_type_and_the_stop_tokens_are_the_whole_model_s(tmp_path):
    whole = small_model("gemma3").to(torch.bfloat16)
    whole.generation_config.eos_token_id = [1, 7]
    whole.save_pretrained(tmp_path)
    model = lc.from_checkpoint(tmp_path, dtype="auto", use_cache=False)
    assert (model.dtype, model.generation_config.eos_token_id, model.config.use_cache) == (
        torch.bfloat16,
        [1, 7],
        False,
    )


def test_missing_and_quantised_weights_are_refused(tmp_path):
    small_model("gemma3").save_pretrained(tmp_path)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: t for name, t in weights.items() if "layers.1.mlp.up" not in name}, path, {"format": "pt"})
    with pytest.raises(lc.InputError, match=r"lacks 1 weights, such as model\.layers\.1\.mlp\.up_proj"):
        lc.from_checkpoint(tmp_path)
    small_config("gemma3", quantization_config={"quant_method": "fp8"}).save_pretrained(tmp_path)
    with pytest.raises(lc.InputError, match="quantised weights"):
        lc.from_checkpoint(tmp_path)


def test_the_text_model_loads_in_4_bits(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    small_model("gemma3").save_pretrained(tmp_path)
    model = lc.from_checkpoint(tmp_path, load_in_4bit=True)
    assert isinstance(model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    assert logits(model, LONG).isfinite().all()


def test_an_adapter_for_the_whole_model_is_merged(tmp_path):
    small_model("gemma3").save_pretrained(tmp_path / "whole")
    whole = AutoModelForImageTextToText.from_pretrained(tmp_path / "whole")
    adapted = peft.get_peft_model(whole, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    close(logits(lc.from_checkpoint(tmp_path / "adapter"), LONG), logits(adapted, LONG))


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_train_and_export(family, cli):
    small_model(family).save_pretrained("whole")
    tokenizer().save_pretrained("whole")
    steps = "--lora_rank 2 --learning_rate 1e-2 --max_steps 2 --save_steps 2 --eval_documents 0"
    cli(f"train --model whole --data texts --max_length 2x {steps} --output_dir out")
    cli("export out exported")
    trained = logits(plain("exported"), LONG)
    assert json.loads(Path("exported/config.json").read_text())["max_position_embeddings"] == 64
    assert not torch.allclose(trained, logits(lc.extend_context(lc.from_checkpoint("whole"), 64), LONG), atol=1e-3)
    close(logits(lc.from_checkpoint("out/checkpoint-2"), LONG), trained)


def test_a_second_stage_goes_on_from_a_text_model_that_has_a_form_of_ours(cli):
    """The first stage saves a plain Mistral, which the second reads onto our backbone."""
    small_model("mistral3").save_pretrained("whole")
    tokenizer().save_pretrained("whole")
    shared = "model: whole\ndata: texts\nmax_steps: 1\neval_documents: 0\nlearning_rate: 1e-9\nmethod: yarn"
    Path("r.yaml").write_text(f"{shared}\nstages: [{{max_length: 64}}, {{max_length: 128}}]")
    cli("train r.yaml --output_dir out")
    model = lc.from_checkpoint("out")
    close(logits(model, LONG), logits(lc.extend_context(lc.from_checkpoint("whole"), 128), LONG))
    assert model.config.context_length == 128 and len(model.config.history["runs"]) == 2
