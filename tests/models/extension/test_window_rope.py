"""Layers with a window beside layers without: each kind has its own RoPE, and only the windows have sinks."""

import pytest
import torch

import hf_longctx as lc
from tests.flash import flash_kernel
from tests.helpers import DEVICE, close, logits, tiny, tiny_config, tokens
from tests.models.decoding.test_generation import generate, same
from tests.models.decoding.test_static_cache import STATIC, left_padding

PLAIN = {"rope_type": "default", "rope_theta": 10_000.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 8}
GROUPS = {"neighbor_window": 8, "group_size": 8, "trained_length": 32}
WINDOW = {"sliding_window": 9, "sink_tokens": 3}
# The fields of the full layer, and the RoPE of the layer with the window.
CASES = {
    "yarn": ({"rope_parameters": YARN}, PLAIN),
    "a scaled window": ({"rope_parameters": PLAIN}, YARN),
    "dynamic": ({"rope_parameters": PLAIN | {"rope_type": "dynamic", "factor": 4.0}}, PLAIN),
    "self_extend": ({"self_extend": GROUPS}, YARN),
}


def mixed(case):
    full, window_rope = CASES[case]
    return tiny(**full | WINDOW, window_layers=[0], window_rope=window_rope)


@pytest.mark.parametrize("case", CASES)
def test_each_layer_computes_what_it_would_in_a_model_of_its_own_kind(case):
    (full, window_rope), ids = CASES[case], tokens(2, 70)
    with torch.no_grad():
        first = tiny(**WINDOW, rope_parameters=window_rope)(ids, output_hidden_states=True).hidden_states[1]
    second = tiny(**full)
    second.model.layers[1].register_forward_pre_hook(lambda _, args: (first, *args[1:]))
    close(logits(mixed(case), ids), logits(second, ids))


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"prefill_chunk_size": 7}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_the_cache_changes_nothing(case, mode):
    model, ids, mask = mixed(case), tokens(2, 25), left_padding(25, 0, 18)
    wanted = generate(model, ids, attention_mask=mask, use_cache=False, num_beams=mode.get("num_beams", 1))
    same(generate(model, ids, attention_mask=mask, **mode), wanted)


@pytest.mark.parametrize("case", ["yarn", "a scaled window"])
def test_the_static_cache(case):
    model, ids = mixed(case), tokens(2, 25)
    same(generate(model, ids, **STATIC), generate(model, ids, use_cache=False))


@pytest.mark.skipif(DEVICE == "cuda", reason="the real kernel needs half precision")
def test_the_flash_kernel_takes_sinks_beside_self_extend():
    model, ids, mask = mixed("self_extend"), tokens(2, 25), left_padding(25, 0, 18)
    with flash_kernel():
        found = generate(model, ids, attention_mask=mask)
    same(found, generate(model, ids, attention_mask=mask, use_cache=False))


def test_it_traces_as_one_graph():
    model, ids = mixed("a scaled window"), tokens(1, 20)
    whole = torch.__version__ >= (2, 13)  # torch 2.11 cannot trace the copy of a config
    close(logits(torch.compile(model, backend="eager", fullgraph=whole), ids, use_cache=False), logits(model, ids))


@pytest.mark.parametrize(
    "fields",
    [
        {"window_rope": PLAIN},
        WINDOW | {"window_rope": {"rope_theta": 100.0}},
        WINDOW | {"window_rope": {"rope_type": "default"}},
        WINDOW | {"window_rope": PLAIN | {"partial_rotary_factor": 0.5}},
    ],
)
def test_a_faulty_window_rope_is_refused(fields):
    with pytest.raises(lc.InputError, match="window_rope needs"):
        tiny_config(**fields)
