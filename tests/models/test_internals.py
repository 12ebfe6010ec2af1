"""The calls into private parts of other libraries. test_offload.py and test_adapters.py cover two more."""

import pytest
import torch
from transformers import GenerationMixin
from transformers.integrations import flash_attention

import hf_longctx as lc
from hf_longctx.models import internals
from hf_longctx.models.decoding.generation import LongCtxGenerationMixin
from tests.helpers import DEVICE, close, logits, python, tiny, tiny_config, tokens


def test_generate_still_has_each_private_method_that_is_overridden():
    overridden = [name for name in vars(LongCtxGenerationMixin) if name[0] == "_" and name[1] != "_"]
    missing = [name for name in overridden if not hasattr(GenerationMixin, name)]
    assert overridden and missing == ["_reorder_cache"]  # beam search calls it if it exists: see test_growing_cache.py


def test_a_flash_attention_gets_the_documents_and_the_window(monkeypatch):
    """transformers' own wrapper runs, around a formula in place of the kernel."""

    def formula(q, k, v, mask, *, is_causal, softmax_scale, sliding_window, cu_seq_lens_q, **_):
        assert is_causal and mask is None
        token = torch.arange(q.shape[1], device=DEVICE)
        document, behind = torch.bucketize(token, cu_seq_lens_q, right=True), token[:, None] - token
        seen = (document[:, None] == document) & (behind >= 0) & (behind < sliding_window)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=softmax_scale, enable_gqa=True)
        calls.append(1)
        return out.transpose(1, 2)

    model, ids, calls = tiny("sliding_window", attention_scale=0.2), tokens(2, 30), []
    positions = torch.arange(30, device=DEVICE) % 17
    wanted = logits(model, ids, position_ids=positions)
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", formula)
    model.config._attn_implementation = "flash_attention_2"
    close(logits(model, ids, position_ids=positions), wanted)
    assert len(calls) == 2


def test_eager_attention_agrees_and_others_are_refused():
    model, ids = tiny(), tokens(1, 9)
    wanted = logits(model, ids)
    model.config._attn_implementation = "eager"
    close(logits(model, ids), wanted)
    model.config._attn_implementation = "flex_attention"
    with pytest.raises(lc.InputError, match="'flex_attention' is not supported"):
        model(ids)


def test_a_compiled_model_is_recognised():
    whole, forward = tiny(), tiny()
    assert not internals.is_compiled(whole)
    whole.compile(backend="eager")
    forward.forward = torch.compile(forward.forward, backend="eager")
    assert internals.is_compiled(whole) and internals.is_compiled(forward)


def test_a_tensor_is_marked_static():
    internals.mark_static(tensor := torch.zeros(1))
    assert tensor._dynamo_static_input_type == "unguarded"


def test_a_missing_file_is_no_error(tmp_path):
    (tmp_path / "here").touch()
    found = [internals.optional_file(str(tmp_path), name, {}) for name in ("here", "absent")]
    assert found == [str(tmp_path / "here"), None]


def test_reading_a_config_leaves_peft_alone(monkeypatch):
    table = pytest.importorskip("peft.utils.constants").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    monkeypatch.delitem(table, "longctx")
    tiny_config().to_dict()
    assert "longctx" not in table


@pytest.mark.slow
@pytest.mark.parametrize("order", ["peft, hf_longctx", "hf_longctx, peft"])
def test_peft_knows_the_default_targets_whichever_is_imported_first(order):
    check = "assert 'x_proj' in peft.LoraModel.target_module_mapping['longctx_hybrid']"
    assert python(f"import {order}; {check}", check=False).returncode == 0
