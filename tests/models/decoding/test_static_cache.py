"""The static cache against the ordinary one. On a GPU, `generate` here replays a CUDA graph."""

import copy

import pytest
import torch
from transformers import CompileConfig, DynamicCache

from hf_longctx.compat import CACHE
from hf_longctx.models.decoding import graphed, static_cache
from hf_longctx.models.decoding.static_cache import StaticStateCache
from tests.flash import Calls, flash_kernel
from tests.helpers import DEVICE, KINDS, close, logits, tiny, tokens
from tests.models.decoding.test_generation import generate, same

STATIC = {"cache_implementation": "static"}
SUPPORTED = [*KINDS, "sliding_window", "lm_infinite"]
needs_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="CUDA graphs need a GPU")


@pytest.fixture(autouse=True)
def _no_spare_room(monkeypatch):
    monkeypatch.setattr(static_cache, "ROOM_STEP", 1)


def left_padding(length, *pads):
    return (torch.arange(length) >= torch.tensor(pads)[:, None]).long().to(DEVICE)


def filled(model, ids, more, **kwargs):
    cache = StaticStateCache(model.config, 0)
    logits(model, ids, cache=cache, **kwargs)
    cache.fix(more)
    return cache


@pytest.mark.parametrize("kind", SUPPORTED)
@pytest.mark.parametrize(
    "mode", [{}, {"prefill_chunk_size": 6}, {"do_sample": True}, {"num_beams": 3, "num_return_sequences": 2}], ids=str
)
def test_it_generates_what_the_ordinary_cache_does(kind, mode):
    """The rows begin beyond the window, inside it and among the sinks."""
    model, ids, results = tiny(kind), tokens(3, 25), []
    for options in ({}, STATIC):
        torch.manual_seed(0)
        results.append(generate(model, ids, 20, attention_mask=left_padding(25, 0, 18, 24), **mode, **options))
    same(*results)


@pytest.mark.parametrize(
    "fields",
    [{"sliding_window": 1}, {"sliding_window": 99, "sink_tokens": 2}, {"sliding_window": 4, "window_layers": [1]}],
    ids=str,
)
def test_extreme_and_mixed_windows(fields):
    model, ids = tiny(**fields), tokens(2, 1)
    same(generate(model, ids, **STATIC), generate(model, ids))


def test_embeddings_in_and_hidden_states_out():
    model = tiny("hybrid")
    options = {"max_new_tokens": 6, "output_hidden_states": True, "return_dict_in_generate": True}
    embeds = model.get_input_embeddings()(tokens(2, 9))
    found, wanted = (model.generate(inputs_embeds=embeds, **options, **cache) for cache in (STATIC, {}))
    assert torch.equal(found.sequences, wanted.sequences)
    close(*(torch.cat([torch.stack(step) for step in out.hidden_states], 2) for out in (found, wanted)), 5e-5)


@pytest.mark.parametrize("kind", SUPPORTED)
@pytest.mark.parametrize("added", [0, 5])
def test_the_returned_cache_continues_a_conversation(kind, added):
    model, ids = tiny(kind), tokens(2, 12)
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "pad_token_id": 0}
    out = model.generate(ids, attention_mask=left_padding(12, 0, 11), **options, **STATIC)
    ids = torch.cat([out.sequences, tokens(2, added, seed=1)], 1)
    mask = left_padding(ids.shape[1], 0, 11)
    assert out[CACHE].get_seq_length() == 19
    found = generate(model, ids, attention_mask=mask, cache=copy.deepcopy(out[CACHE]))
    same(found, generate(model, ids, attention_mask=mask))


@pytest.mark.parametrize("kind", SUPPORTED)
def test_steps_by_hand_may_pad_begin_a_document_and_outgrow_the_buffers(kind):
    model, ids = tiny(kind), tokens(2, 30)
    static, ordinary = filled(model, ids[:, :14], 2), DynamicCache()
    logits(model, ids[:, :14], cache=ordinary)
    mask = torch.ones_like(ids)
    mask[0, 16] = 0
    positions = mask.cumsum(1) - 1
    positions[1, 19:] -= 19
    for t in range(14, 30):
        step = {"attention_mask": mask[:, : t + 1], "position_ids": positions[:, t : t + 1]}
        found, wanted = (logits(model, ids[:, t : t + 1], cache=cache, **step) for cache in (static, ordinary))
        close(found[mask[:, t] == 1], wanted[mask[:, t] == 1])
    assert static.buffers.room == static.get_seq_length() == 30


def test_it_can_be_cropped_rebatched_and_reset():
    model, ids = tiny(), tokens(2, 12)
    wanted = logits(model, ids)
    cache = filled(model, ids, 3)
    cache.crop(-3)
    cache.fix(3)
    cache.batch_select_indices([1])
    cache.fix(3)
    cache.batch_repeat_interleave(2)
    cache.fix(3)
    close(logits(model, ids[[1, 1], 9:10], cache=cache), wanted[[1, 1], 9:10])
    cache.reset()
    close(logits(model, ids, cache=cache), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SUPPORTED)
def test_a_step_is_one_graph_of_fixed_shapes(kind):
    """`fullgraph` refuses a branch on a tensor's value, and the graph is searched for any other read of one."""
    torch.compiler.reset()
    # MLPs take the place of experts, whose shapes depend on the router's choice.
    dense = {"num_experts": 0, "expert_layers": None, "mlp_layers": [0, 1, 2]} if kind == "medley" else {}
    model, ids, graphs = tiny(kind, **dense), tokens(2, 12), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    config = CompileConfig(fullgraph=True, dynamic=None, backend=backend, mode=None)
    config._compile_all_devices = True
    mask = left_padding(12, 0, 7)
    wanted = generate(model, ids, attention_mask=mask)
    for _ in range(2):
        same(generate(model, ids, attention_mask=mask, compile_config=config, **STATIC), wanted)
    assert len(graphs) == 1
    values = [node.meta.get("example_value") for node in graphs[0].graph.nodes]
    assert not any(isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) for value in values)
    assert all(type(size) is int for value in values if isinstance(value, torch.Tensor) for size in value.shape)
    assert {value.device.type for value in values if isinstance(value, torch.Tensor)} == {DEVICE}


@pytest.mark.parametrize("kind", SUPPORTED)
def test_a_captured_step_reads_nothing_back_and_moves_no_buffer(kind, monkeypatch):
    monkeypatch.setattr(static_cache, "_is_recording", lambda x: True)
    model, ids = tiny(kind), tokens(2, 12)
    cache = filled(model, ids, 1)
    addresses = [t.data_ptr() for t in cache.buffers.per_row()]
    with Calls() as calls:
        logits(model, ids[:, :1], cache=cache)
    assert not {"_local_scalar_dense", "item", "is_nonzero", "nonzero"} & set(calls.names)
    assert [t.data_ptr() for t in cache.buffers.per_row()] == addresses
    if kind == "decoder" and DEVICE == "cpu":  # on a GPU the assertion would end the process's use of it
        with pytest.raises(RuntimeError, match="static cache is full"):
            logits(model, ids[:, :1], cache=cache)


def at_real_size(kind):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "initializer_range": 0.05}
    if kind in ("mamba1", "mamba2", "hybrid", "medley"):
        sizes |= {"mamba1_state_size": 16, "mamba2_state_size": 128, "mamba2_head_dim": 64, "mamba2_groups": 1}
    if kind == "medley" and DEVICE == "cuda":  # experts get no graph, and bfloat16 can change a token's experts
        sizes |= {"num_experts": 0, "expert_layers": None, "mlp_layers": [1, 2]}
    return tiny(kind, **sizes)


@pytest.mark.parametrize("kind", SUPPORTED)
def test_heads_of_64_on_the_flash_kernel(kind):
    """Rounding may change a token, so the logits are held against one float32 pass over the tokens that came."""
    exact, ids, mask = at_real_size(kind), tokens(2, 40), left_padding(60, 0, 35)
    dtype, tolerance = (torch.bfloat16, 3e-2) if DEVICE == "cuda" else (torch.float32, 5e-5)
    model = copy.deepcopy(exact).to(dtype)
    exact.load_state_dict(model.state_dict())
    for options in ({}, STATIC):
        with flash_kernel():
            new, found = generate(model, ids, 20, attention_mask=mask[:, :40], prefill_chunk_size=16, **options)
        close(found, logits(exact, torch.cat([ids, new], 1), attention_mask=mask)[:, 39:-1], tolerance)


@needs_a_gpu
@pytest.mark.parametrize("kind", SUPPORTED)
def test_a_replayed_step_runs_no_python_and_never_waits(kind):
    model, ids, passes = at_real_size(kind).bfloat16(), tokens(2, 40), []
    cache, eager = (filled(model, ids[:, :20], 20) for _ in range(2))
    wanted = [logits(model, token, cache=eager) for token in ids[:, 20:].split(1, 1)]
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    steps, found = model.get_compiled_call(None), []
    assert isinstance(steps, graphed.GraphedSteps)
    try:
        for token in ids[:, 20:].split(1, 1):
            torch.cuda.set_sync_debug_mode("error" if len(found) >= 2 else "default")
            with torch.no_grad():
                found.append(steps(input_ids=token, **{CACHE: cache}).logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(passes) == 2 and cache.get_seq_length() == 40
    assert torch.equal(torch.cat(found), torch.cat(wanted))


@needs_a_gpu
def test_generate_captures_a_graph_unless_told_not_to():
    model, ids, passes = tiny("hybrid"), tokens(1, 10), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    graph = generate(model, ids, **STATIC)
    assert len(passes) == 3  # the prompt, the first step and the capture
    same(graph, generate(model, ids, disable_compile=True, **STATIC))
    assert len(passes) == 3 + 14


@pytest.mark.slow
def test_inductor_compiles_the_step():
    torch.compiler.reset()
    model, ids, config = tiny("hybrid"), tokens(2, 12), CompileConfig(fullgraph=True)
    config._compile_all_devices = True
    same(generate(model, ids, compile_config=config, **STATIC), generate(model, ids))
