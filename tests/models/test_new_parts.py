"""A mixer and a feed-forward part that the package has never seen, each registered with one line."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, DynamicCache
from transformers import initialization as init

import hf_longctx as lc
from hf_longctx.layers.block import FEED_FORWARDS, MIXERS
from hf_longctx.layers.contract import FeedForwardSpec, MixerSpec, Part, check_positive
from hf_longctx.layers.cost import Activations, Step
from hf_longctx.layers.init import projection
from hf_longctx.planning.memory import Setup
from hf_longctx.planning.plan import plan
from tests.helpers import DEVICE, close, gradients, logits, same_gradients, tiny, tiny_config, tokens
from tests.models.decoding.test_generation import generate, same


@dataclass(frozen=True, kw_only=True)
class LeakySumSpec(MixerSpec):
    title, term = "Leaky sum", "leaky projections"
    leaky_width: int = 8

    def __post_init__(self):
        check_positive(self, "leaky_width")

    def build(self):
        return LeakySum(self)

    def state_shapes(self, tokens):
        return {"sum": (self.leaky_width,)}

    def activations(self, itemsize, on_cpu):
        return Activations((self.hidden_size + 2 * self.leaky_width) * itemsize, self.leaky_width * itemsize)

    def work(self, length):
        return Step.per_token("sum", "leaky sums", length, self.leaky_width, self.leaky_width)


class LeakySum(Part):
    def __init__(self, spec):
        super().__init__()
        self.in_proj = nn.Linear(spec.hidden_size, spec.leaky_width, bias=False)
        self.decay = nn.Parameter(torch.full((spec.leaky_width,), torch.nan))
        self.out_proj = projection(spec.leaky_width, spec.hidden_size, False, "output")

    def reset_parameters(self):
        init.constant_(self.decay, 2.0)

    def forward(self, hidden, context, state):
        x, starts, padding = self.in_proj(hidden), context.segments.starts, context.segments.padding()
        total, sums = state.get("sum", torch.zeros_like(x[:, 0])), []
        for t in range(x.shape[1]):
            earlier = total if starts is None else total.masked_fill(starts[:, t, None], 0)
            sums.append(self.decay.sigmoid() * earlier + x[:, t])
            total = sums[-1] if padding is None else torch.where(padding[:, t, None], total, sums[-1])
        return self.out_proj(torch.stack(sums, 1)), {"sum": total}


@dataclass(frozen=True, kw_only=True)
class RoutedSpec(FeedForwardSpec):
    term, routes = "experts", True
    toy_experts: int

    def build(self):
        return Routed(self)

    def activations(self, itemsize, on_cpu):
        return Activations(self.toy_experts * itemsize, 0)

    def weights(self):
        return 2 * self.toy_experts * self.hidden_size


class Routed(Part):
    def __init__(self, spec):
        super().__init__()
        self.router = nn.Linear(spec.hidden_size, spec.toy_experts)
        self.experts = projection(spec.toy_experts, spec.hidden_size, False, "output")

    def forward(self, hidden):
        scores = self.router(hidden)
        return self.experts(scores.softmax(2)), scores.logsumexp(2).square()


TOY = {"mixers": ["leaky", "attention", "leaky"], "leaky_width": 5}


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(MIXERS, "leaky", LeakySumSpec)
    monkeypatch.setitem(FEED_FORWARDS, "toy_experts", RoutedSpec)


def test_it_initialises_checks_its_fields_and_is_stored(tmp_path):
    assert AutoModelForCausalLM.from_config(tiny_config(**TOY)).model.layers[2].mixer.decay.tolist() == [2.0] * 5
    assert tiny_config(mixers=["leaky"]).layer(0).mixer.leaky_width == 8
    with pytest.raises(lc.InputError, match="leaky_width must be positive"):
        tiny_config(**TOY | {"leaky_width": 0})
    model, ids = tiny(**TOY), tokens(1, 9)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE), ids), logits(model, ids))


def test_what_a_mixer_leaves_out_is_an_error(monkeypatch):
    ids = tokens(1, 9)
    with pytest.raises(lc.InputError, match="Leaky sum layers cannot share a row"):
        tiny(**TOY)(ids, labels=ids, sequence_group=SimpleNamespace(size=lambda: 2))
    with pytest.raises(lc.InputError, match="a recurrent state"):
        generate(tiny(**TOY), ids, prompt_lookup_num_tokens=2)
    monkeypatch.delattr(LeakySum, "reset_parameters")
    with pytest.raises(NotImplementedError, match="needs reset_parameters"):
        tiny(**TOY)


def test_it_packs_exactly():
    model, ids, sizes = tiny(**TOY), tokens(1, 20), [1, 12, 7]
    positions = torch.cat([torch.arange(size, device=DEVICE) for size in sizes])[None]
    alone = torch.cat([logits(model, document) for document in ids.split(sizes, 1)], 1)
    close(logits(model, ids, position_ids=positions), alone)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_it_decodes(cache):
    model, ids = tiny(**TOY), tokens(2, 9)
    options = {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [4]])).long().to(DEVICE), "num_beams": 2}
    same(
        generate(model, ids, 5, cache_implementation=cache, **options),
        generate(model, ids, 5, use_cache=False, **options),
    )


@pytest.mark.parametrize("fields", [{}, {"toy_experts": 3}], ids=str)
def test_it_trains_in_chunks(fields):
    model, ids = tiny(**TOY, **fields).train(), tokens(2, 20)
    batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(20, device=DEVICE) % 13}
    wanted = model(**batch).loss
    model.gradient_checkpointing_enable()
    found = model(**batch, chunk_size=6).loss
    close(found, wanted)
    same_gradients(gradients(model, found), gradients(model, wanted))


def test_it_is_planned():
    model, cache = tiny(**TOY, toy_experts=3), DynamicCache()
    logits(model, tokens(1, 50), cache=cache)
    report = plan(model.config, 50, None, Setup(4, 4, shards=2), 10**9)
    assert report["parameters"] == model.num_parameters()
    assert sum(report["cache_bytes"].values()) == sum(t.nbytes for layer in cache.layers for t in layer.state.values())
    multiply_adds = {"leaky sums": 2 * 5, "leaky projections": 2 * 2 * 36 * 5, "experts": 3 * 2 * 36 * 3}
    assert {term: report["terms"][term] / (2 * 50) for term in multiply_adds} == multiply_adds
    assert not any("sequence_parallel_size" in way["settings"] for way in report["fits"])


def test_a_routers_loss_is_added_at_each_token_that_predicts():
    model, ids, losses = tiny(toy_experts=3), tokens(1, 12), []
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, __, out: losses.append(out[1]))
    plain = nn.functional.cross_entropy(logits(model, ids[:, 4:])[0, :-1], ids[0, 5:])
    wanted = plain + sum(losses)[0, :-1].mean()
    close(model(ids, torch.arange(12, device=DEVICE)[None] >= 4, labels=ids).loss, wanted)
