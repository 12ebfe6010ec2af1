"""Decoders that have no form of ours, against the same checkpoints in plain transformers with eager attention."""

import copy
import json
import math
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file

import hf_longctx as lc
from benchmarks import families
from benchmarks.families import DOCUMENTS, LONG, PACKED, plain
from benchmarks.small_families import small_model
from hf_longctx.checkpoints.stock import load_stock
from hf_longctx.compat import CACHE
from hf_longctx.models.stock import attention, blocks
from tests.helpers import SMOL, close, gradients, largest_allocation, logits, python, same_gradients

DECODERS = "gemma2 gemma3_text phi3 smollm3 olmo2 olmo3 granite cohere2 glm4 mixtral qwen3_moe gpt_oss".split()  # noqa: SIM905
QUICK = ("gemma2", "phi3", "gpt_oss")


def pair(family, **fields):
    theirs = small_model(family, **fields)
    return lc.from_checkpoint(theirs), theirs


@pytest.mark.parametrize("family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in DECODERS])
def test_the_main_job(family):
    remark = ", with RoPE only in its windows, which stays as it is" if family == "cohere2" else ""
    assert families.outcome(family) == ("works", f"as its stock class{remark}")


def test_it_is_of_the_stock_class_and_changes_no_other_model():
    model, theirs = pair("granite", logits_scaling=3.0)
    assert isinstance(model, transformers.GraniteForCausalLM) and type(theirs) is transformers.GraniteForCausalLM
    assert type(lc.to_stock(model)) is type(theirs) and theirs.config._attn_implementation == "eager"
    lc.extend_context(model, 128)
    assert theirs.config.max_position_embeddings == 32
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), lc.from_checkpoint(model)):
        assert twin.config.extension == model.config.extension
        close(twin(**PACKED).loss, model(**PACKED).loss)
    close(lc.to_stock(model)(LONG, labels=LONG).loss, model(LONG, labels=LONG).loss)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "olmo2"])
def test_every_way_of_marking_documents_and_padding(family, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK_BYTES", 8000)  # a few queries in each block
    model, theirs = pair(family)
    ids, positions = PACKED["input_ids"], PACKED["position_ids"]
    alone = torch.cat([logits(theirs, document) for document in DOCUMENTS], 1)
    close(logits(model, ids, position_ids=positions, attention_mask=torch.ones_like(ids)), alone)
    close(logits(model, ids, seq_idx=(positions == 0).cumsum(1)), alone)
    close(logits(model, ids, cu_seq_lens_q=torch.tensor([0, 11, 12, 53, 62])), alone)
    families.check_gradients(model, theirs)

    skipping = torch.arange(41)[None] + 50 * (torch.arange(41) > 20)  # as PoSE does, which is no boundary
    close(logits(model, LONG, position_ids=skipping), logits(theirs, LONG, torch.ones_like(LONG), skipping))
    real = torch.stack([torch.arange(41) >= 9, torch.arange(41) < 30, torch.arange(41) % 5 > 0])
    for found, kept in zip(logits(model, LONG.expand(3, -1), real.long()), real):
        close(found[kept], logits(theirs, LONG[:, kept])[0])
    with pytest.raises(lc.InputError, match="takes no cache"):
        model(ids, position_ids=positions, **{CACHE: transformers.DynamicCache()})


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 5}])
@pytest.mark.parametrize("family", ["gemma2", "olmo3"])
def test_generation(family, options):
    model, theirs = pair(family)
    options = options | {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (m.generate(LONG[:, :12], eos_token_id=None, **options).logits for m in (model, theirs))
    close(torch.stack(found), torch.stack(wanted))


@pytest.mark.parametrize("method", ["abf", "linear", "ntk", "dynamic", "yarn", "llama3", "longrope"])
def test_only_full_attention_is_extended_and_each_document_by_its_own_length(method, tmp_path):
    if method == "longrope" and transformers.__version__.startswith("5.17"):
        pytest.skip("With LongRoPE for one kind of layer, the stock model itself fails in its second long pass")
    model, theirs = pair("gemma3_text")
    lc.extend_context(model, 128, method).save_pretrained(tmp_path)
    before, after = theirs.config.rope_parameters, json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    assert after["sliding_attention"] == before["sliding_attention"]
    assert after["full_attention"] != before["full_attention"]
    alone = torch.cat([logits(plain(tmp_path), document) for document in DOCUMENTS], 1)  # dynamic RoPE has a memory
    logits(model, PACKED["input_ids"])
    close(logits(model, PACKED["input_ids"], position_ids=PACKED["position_ids"]), alone)
    assert lc.from_checkpoint(tmp_path).config.context_length == 128


def test_phi3_gets_yarn_in_the_one_form_that_it_reads():
    model = lc.extend_context(pair("phi3")[0], 128)
    derived = math.sqrt(1 + math.log(4) / math.log(32))  # as servers do, from the two lengths
    olmo = lc.extend_context(pair("olmo2")[0], 128, attention_factor=derived)
    assert model.config.rope["rope_type"] == "longrope"
    for length in (8, 100):
        given = torch.zeros(1), torch.arange(length)[None]
        for extended in (model, olmo):
            extended(LONG)
        close(torch.cat(model.model.rotary_emb(*given)), torch.cat(olmo.model.rotary_emb(*given)))
    with pytest.raises(lc.InputError, match="phi3 takes no linear scaling"):
        lc.extend_context(model, 128, "linear")


def test_the_routers_loss_is_kept_and_shared_among_accumulated_batches():
    model, theirs = pair("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    wanted = theirs(LONG, labels=LONG).loss
    same_gradients(gradients(model, model(LONG, labels=LONG).loss), gradients(theirs, wanted))
    close(model(LONG, labels=LONG, num_items_in_batch=120).loss, wanted * 40 / 120)


@pytest.mark.parametrize("family", ["gemma2", "olmo2"])
def test_training_builds_neither_full_logits_nor_a_full_mask(family, monkeypatch):
    monkeypatch.setattr("hf_longctx.ops.logprobs.CPU_CHUNK_BYTES", 1 << 19)
    monkeypatch.setattr(blocks, "CPU_BLOCK_BYTES", 1 << 20)
    model, ids = pair(family, vocab_size=1024, num_hidden_layers=2, layer_types=None)[0].train(), LONG.repeat(1, 50)
    positions = torch.arange(ids.shape[1])[None] % 1500
    assert largest_allocation(lambda: model(ids, position_ids=positions, labels=ids).loss.backward()) < 2050**2


def test_an_adapter_on_experts_opens_again_with_its_extension(tmp_path):
    small_model("qwen3_moe").save_pretrained(tmp_path / "base")
    model = lc.extend_context(lc.from_checkpoint(tmp_path / "base"), 128)
    adapted = lc.add_lora(model, 2, also_train=["norms", "embeddings"])
    for parameter in (p for p in adapted.parameters() if p.requires_grad):
        parameter.data += 0.05 * torch.randn_like(parameter)
    learning = [name for name, grad in gradients(adapted, adapted(**PACKED).loss).items() if grad.any()]
    assert all(any(part in name for name in learning) for part in ("experts", "q_proj", "k_norm", "embed_tokens"))
    adapted.save_pretrained(tmp_path / "adapter")
    close(logits(lc.from_checkpoint(tmp_path / "adapter"), LONG), logits(adapted, LONG))
    lc.to_stock(adapted.merge_and_unload()).save_pretrained(tmp_path / "plain")
    assert (
        load_file(tmp_path / "plain/model.safetensors").keys() == load_file(tmp_path / "base/model.safetensors").keys()
    )


def test_what_needs_our_backbone_says_so(tmp_path):
    model, _ = pair("olmo2")
    for attempt in (
        lambda: lc.extend_context(model, 128, "self_extend"),
        lambda: model(**PACKED, chunk_size=8),
        lambda: lc.LongCtxTrainer(model, lc.LongCtxTrainingArguments(tmp_path, carry_state=True, use_cpu=True)),
    ):
        with pytest.raises(lc.InputError, match="own backbone, and olmo2 runs as its stock class"):
            attempt()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_probe_refuses_a_family_that_leaks_or_finishes_its_logits_otherwise(dtype, monkeypatch):
    theirs, mlp = small_model("olmo2"), transformers.models.olmo2.modeling_olmo2.Olmo2MLP
    lc.from_checkpoint(theirs, dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setattr(mlp, "forward", lambda self, x, plain=mlp.forward: plain(self, x + 1e-6 * x.cumsum(1)))
        with pytest.raises(lc.InputError, match="'olmo2' is not supported: packed documents see each other"):
            lc.from_checkpoint(theirs, dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setitem(transformers.AttentionInterface._global_mapping, attention.NAME, lambda _, q, *a, **k: (q, None))
        with pytest.raises(lc.InputError, match="our attention does not give its logits"):
            lc.from_checkpoint(theirs, dtype=dtype)

    forward = type(theirs).forward

    def shifted(self, *args, **kwargs):
        outputs = forward(self, *args, **kwargs)
        outputs.logits = outputs.logits + 1
        return outputs

    monkeypatch.setattr(type(theirs), "forward", shifted)
    with pytest.raises(lc.InputError, match="more to its logits"):
        lc.from_checkpoint(theirs, dtype=dtype)


@pytest.mark.slow
def test_an_export_is_extended_in_transformers_4_too(tmp_path):
    from hf_longctx.checkpoints.exporting.rewrite import rewrite
    from tests.helpers import ROOT

    if not (older := ROOT / ".venv" / "v4").is_dir():
        pytest.skip("`make test` installs transformers 4")
    names = ["gemma3_text", "granite", "olmo3"]
    for family in names:
        small_model(family).save_pretrained(tmp_path / "source" / family)
        rewrite(str(tmp_path / "source" / family), tmp_path / family, extension={"max_length": 128}, stock=True)
    code = """
import sys, torch, transformers
for name in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    torch.save(model(torch.arange(90)[None]).logits, f"{name}.pt")
"""
    python(code, *names, env={"PYTHONPATH": str(older)}, cwd=tmp_path)
    for family in names:
        close(
            torch.load(tmp_path / f"{family}.pt"), logits(lc.from_checkpoint(tmp_path / family), torch.arange(90)[None])
        )


@pytest.mark.slow
def test_smollm2_takes_the_same_step_either_way(tmp_path):
    from tests.helpers import ROOT

    ids = transformers.AutoTokenizer.from_pretrained(SMOL)((ROOT / "LICENSE").read_text()).input_ids
    rows, steps = lc.pack_dataset([{"input_ids": ids[:90]}, {"input_ids": ids[90:128]}], 128), []
    for load in (lambda: lc.from_checkpoint(SMOL, dtype="float32"), lambda: load_stock(SMOL, {}, dtype="float32")):
        model = lc.extend_context(load(), 16384)
        before = {name: p.clone() for name, p in lc.to_stock(model, copy=False).state_dict().items()}
        options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "save_strategy": "no", "use_cpu": True}
        trainer = lc.LongCtxTrainer(model, lc.LongCtxTrainingArguments(tmp_path, **options), train_dataset=rows)
        loss = trainer.train().training_loss
        after = lc.to_stock(model, copy=False).state_dict()
        steps.append((loss, {name: start.detach().sub_(after[name]) for name, start in before.items()}))
    assert steps[1][0] == pytest.approx(steps[0][0], rel=1e-5)
    close(*(torch.cat([update.flatten() for update in updates.values()]) for _, updates in steps), 1e-4)
