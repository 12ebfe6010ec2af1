"""An adapter opens as the model that it was: with its extension, its earlier adapters and all of its update."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import hf_longctx as lc
from hf_longctx.checkpoints import by_layer
from tests.checkpoints.test_adapters import as_if_trained, peft, with_peft
from tests.helpers import STOCK, close, logits, stock, tokenizer, tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
IDS = tokens(1, 24)
SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
WIDE = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_base(family="llama", **fields):
    config = AutoConfig.for_model(family, **STOCK.get(family, SIZES) | fields)
    AutoModelForCausalLM.from_config(config).save_pretrained("base")


def stock_base():
    return AutoModelForCausalLM.from_pretrained("base")


def with_lora(model, **options):
    return as_if_trained(lc.add_lora(model, 2, **options))


def with_plain_lora(model):
    return as_if_trained(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])))


def assert_opens(adapted, folder="adapter", ids=IDS, **options):
    wanted = logits(adapted, ids)
    adapted.save_pretrained(folder)
    close(logits(lc.from_checkpoint(folder, **options), ids), wanted, 1e-4)
    return wanted


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_a_lora_for_each_expert(family):
    """As peft saved it before transformers stacked the experts."""
    save_base(family, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
    weights, adapter = load_file("base/model.safetensors"), {}
    for name in [name for name in weights if ".experts." in name]:
        down, up = 0.2 * torch.randn(2, weights[name].shape[1]), 0.2 * torch.randn(len(weights[name]), 2)
        key = f"base_model.model.{name.removesuffix('.weight')}"
        adapter |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
        weights[name] = weights[name] + up @ down
    save_file(weights, Path(shutil.copytree("base", "merged"), "model.safetensors"), {"format": "pt"})
    targets = ["gate_proj", "up_proj", "down_proj"]
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, base_model_name_or_path="base").save_pretrained(
        "adapter"
    )
    save_file(adapter, "adapter/adapter_model.safetensors")
    close(logits(lc.from_checkpoint("adapter"), IDS), logits(AutoModelForCausalLM.from_pretrained("merged"), IDS), 1e-4)


def test_an_adapter_for_a_whole_model_that_also_reads_images():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 36, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5", text_config=STOCK["qwen3_5_text"], vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained("base")
    assert_opens(with_plain_lora(AutoModelForImageTextToText.from_pretrained("base")))


@pytest.mark.parametrize("load", [stock_base, lambda: lc.from_checkpoint("base")], ids=["stock", "ours"])
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
        lambda: peft.LoKrConfig(r=2, target_modules=["q_proj"]),
        lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
        lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]),
        lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights="pissa"),
    ],
    ids=["ia3", "lokr", "tied table", "tied head", "pissa"],
)
def test_other_adapters_that_peft_merges(config, load):
    save_base("qwen3")
    wanted = assert_opens(as_if_trained(peft.get_peft_model(load(), config())))
    lc.from_checkpoint("adapter").save_pretrained("merged")
    close(logits(lc.from_checkpoint("merged"), IDS), wanted, 1e-4)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_peft_alone_saves_the_extension_and_the_stock_names(family):
    save_base(family, max_position_embeddings=32)
    assert_opens(with_plain_lora(lc.extend_context(lc.from_checkpoint("base"), 128)), ids=tokens(1, 90))
    assert lc.from_checkpoint("adapter").config.context_length == 128
    wanted = assert_opens(with_plain_lora(lc.from_checkpoint("base")), "short")
    close(logits(with_peft(stock_base(), "short"), IDS), wanted, 1e-4)


@pytest.mark.parametrize("adapt", [with_lora, with_plain_lora])
@pytest.mark.parametrize("folder", ["second", "first"])
def test_an_adapter_on_an_opened_one_keeps_both(adapt, folder):
    save_base()
    with_lora(lc.from_checkpoint("base")).save_pretrained("first")
    assert_opens(adapt(lc.from_checkpoint("first")), folder)
    base = json.loads(Path(folder, "adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == ("first" if folder == "second" else "base")


@pytest.mark.parametrize("family", ["llama", "qwen3", "olmo2", "granitemoehybrid"])
def test_an_adapter_keeps_one_that_was_merged_in_memory(family):
    save_base(family)
    merged = with_lora(lc.from_checkpoint("base"), targets=["q_proj", "up_proj", "lm_head"]).merge_and_unload()
    wanted = assert_opens(with_lora(lc.from_checkpoint(merged), targets=["q_proj", "v_proj"]))
    if family in ("llama", "olmo2"):  # the others have a tied head, or fuse up_proj with another layer
        close(logits(with_peft(stock_base(), "adapter"), IDS), wanted, 1e-4)


def test_only_weights_that_changed_are_stored():
    save_base()
    model = lc.from_checkpoint("base").bfloat16()
    model.get_input_embeddings().weight.data[50] = 0
    with_lora(model).save_pretrained("adapter")
    whole = [name for name in load_file("adapter/adapter_model.safetensors") if ".lora_" not in name]
    assert whole == ["base_model.model.model.embed_tokens.weight"]


@pytest.mark.parametrize("also_train", [[], ["embeddings"]])
def test_every_resized_table_is_saved(also_train):
    per_layer = {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
    save_base("gemma4_text", layer_types=["sliding_attention", "full_attention"], global_head_dim=16, **per_layer)
    base = lc.from_checkpoint("base")
    base.resize_token_embeddings(101, mean_resizing=False)
    assert_opens(with_lora(base, also_train=also_train), ids=torch.tensor([[5, 99, 9, 11]]))


def test_files_open_in_float32_and_no_update_is_merged_into_half_precision(tmp_path):
    stock("llama").bfloat16().save_pretrained("base")
    assert lc.from_checkpoint("base").dtype == torch.float32
    assert lc.from_checkpoint("base", dtype="auto").dtype == lc.from_checkpoint(stock_base()).dtype == torch.bfloat16

    def small_update():
        torch.manual_seed(0)
        adapted = lc.add_lora(lc.from_checkpoint("base", dtype="auto"), 2, targets=["q_proj"])
        for name, parameter in adapted.named_parameters():
            parameter.data += 1e-4 * ("lora_B" in name)
        return adapted

    layer = small_update().get_base_model().model.layers[0].mixer.q_proj
    before, update = layer.weight.double(), layer.get_delta_weight("default").double()
    small_update().save_pretrained("adapter")
    model, layers = by_layer.merged_by_layer(small_update())
    by_layer.save_by_layer(model, layers, tmp_path, lambda part: model.save_pretrained(tmp_path, state_dict=part))
    opened = [lc.from_checkpoint(folder, dtype="auto") for folder in ("adapter", tmp_path)]
    for merged in (*opened, small_update().merge_and_unload()):
        close(merged.model.layers[0].mixer.q_proj.weight.double() - before, update, 1e-2)


def test_an_adapter_for_quantised_weights_is_not_put_on_plain_ones(monkeypatch):
    pytest.importorskip("bitsandbytes")
    save_base(**WIDE)
    with_lora(lc.from_checkpoint("base", load_in_4bit=True)).save_pretrained("adapter")
    monkeypatch.setattr("hf_longctx.checkpoints.load.find_spec", lambda _: None)
    with pytest.raises(lc.InputError, match=r"need bitsandbytes.*load_in_4bit=False"):
        lc.from_checkpoint("adapter")
    assert lc.from_checkpoint("adapter", load_in_4bit=False).dtype == torch.float32


def test_qlora_on_an_earlier_adapter():
    pytest.importorskip("bitsandbytes")
    save_base(**WIDE)
    with_lora(lc.from_checkpoint("base")).save_pretrained("first")
    model = by_layer.open_in_4_bits("first", "auto", IDS.device)
    close(logits(model, IDS), logits(lc.from_checkpoint(lc.from_checkpoint("first"), load_in_4bit=True), IDS))
    adapted = with_lora(model)
    assert_opens(adapted)
    assert_opens(adapted, load_in_4bit=True)


def test_a_run_from_an_adapter_keeps_it_in_its_checkpoints(cli):
    with_lora(lc.from_checkpoint("llama")).save_pretrained("first")
    tokenizer().save_pretrained("first")
    flags = "--max_steps 1 --save_steps 1 --learning_rate 1e-9 --lora_rank 2 --eval_documents 0"
    cli(f"train --model first --data texts {flags} --output_dir out")
    for folder in ("out", "out/checkpoint-1"):
        close(logits(lc.from_checkpoint(folder), IDS), logits(lc.from_checkpoint("first"), IDS), 1e-4)


def test_faulty_adapters_are_refused_by_name():
    save_base()
    with_plain_lora(stock_base()).save_pretrained("adapter")
    save_base(intermediate_size=7)
    with pytest.raises(lc.InputError, match=r"does not fit its base.*down_proj"):
        lc.from_checkpoint("adapter")
    weights, config = Path("adapter/adapter_model.safetensors"), Path("adapter/adapter_config.json")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(lc.InputError, match="damaged or incomplete"):
        lc.from_checkpoint("adapter")
    config.write_text(config.read_text().replace('"base"', '"adapter"'))
    with pytest.raises(lc.InputError, match="its own base"):
        lc.from_checkpoint("adapter")
