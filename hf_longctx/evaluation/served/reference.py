"""Computes what our model makes of the probes, and what it would make of them with a part of its config dropped."""

import contextlib
from collections.abc import Iterator
from copy import deepcopy
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_longctx.compat import CACHE
from hf_longctx.evaluation.served.probes import STEPS, Probe
from hf_longctx.evaluation.served.server import Candidate
from hf_longctx.messages import progress
from hf_longctx.models.decoder import evaluating
from hf_longctx.models.extension import Fields, original_fields, set_fields
from hf_longctx.models.stock.config import FULL, full_attention_rope

Steps = list[list[Candidate]]  # the likeliest tokens at each step of a greedy answer, the chosen one first
_CANDIDATES = 64  # far more than a server gives, so that each of its own is among them
_CHUNK = 2048
_USUAL_BASE = 10_000.0
_YARN_PARAMETERS = ("attention_factor", "beta_fast", "beta_slow", "truncate")


class Reference:
    """Our model's greedy answers to the probes. Each set of answers is computed once, and serves any server."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, probes: list[Probe]) -> None:
        self.model, self.tokenizer, self.probes = model, tokenizer, probes
        self._answers: dict[str, list[Steps]] = {}

    def answers(self, changes: Fields | None = None) -> list[Steps]:
        """The answer to each probe, with these fields of the config changed meanwhile."""
        key = repr(changes)
        if key not in self._answers:
            with _changed(self.model.config, changes or {}), evaluating(self.model):
                self._answers[key] = list(self._answer_all())
        return self._answers[key]

    def misreadings(self) -> Iterator[tuple[str, Fields]]:
        """The ways in which servers are known to misread a model like this: each a cause, and the fields to change."""
        config = self.model.config
        if config.full_attention_layers != config.attention_layers:
            yield "window", {"sliding_window": 2 * len(self.probes[-1].ids), "window_rope": None}
        if config.self_extend:
            yield "extension", {"self_extend": None}
        for rope in _misread_ropes(config) if config.uses_rope else []:
            nested = FULL in config.rope_parameters
            yield "extension", {"rope_parameters": config.rope_parameters | {FULL: rope} if nested else rope}

    def _answer_all(self) -> Iterator[Steps]:
        """Read what the probes share once, and branch off for each. RoPE that changes with length allows no cache."""
        is_shared = self.model.config.rope.get("rope_type") not in ("dynamic", "longrope")
        cache, done = None, 0
        for index, probe in enumerate(progress(self.probes, "Our answers", unit="probe", leave=False)):
            if not is_shared:
                yield self._answer(list(probe.ids), None, keeps_cache=False)
                continue
            shared = len(commonprefix([probe.ids[:-1], *(later.ids for later in self.probes[index + 1 :])]))
            for start in range(done, shared, _CHUNK):
                _, cache = self._read(probe.ids[start : min(start + _CHUNK, shared)], cache)
            done = max(done, shared)
            yield self._answer(list(probe.ids[done:]), deepcopy(cache), keeps_cache=True)

    def _answer(self, unread: list[int], cache: Any, keeps_cache: bool) -> Steps:
        steps = []
        for _ in range(STEPS):
            logprobs, new_cache = self._read(unread, cache)
            best = logprobs.topk(min(_CANDIDATES, len(logprobs)))
            ids = best.indices.tolist()
            steps.append(list(map(Candidate, ids, map(self._text, ids), best.values.tolist())))
            unread, cache = (ids[:1], new_cache) if keeps_cache else (unread + ids[:1], None)
        return steps

    def _read(self, ids: list[int] | tuple[int, ...], cache: Any) -> tuple[Tensor, Any]:
        tokens = torch.tensor([ids], device=self.model.device)
        outputs = self.model(input_ids=tokens, use_cache=True, logits_to_keep=1, **{CACHE: cache})
        return outputs.logits[0, -1].float().log_softmax(0), outputs[CACHE]

    def _text(self, token: int) -> str:
        return self.tokenizer.decode([token], clean_up_tokenization_spaces=False)


def _misread_ropes(config: Any) -> list[Fields]:
    """The RoPE without its scaling, with an earlier base, and without YaRN's own parameters."""
    rope = config.rope
    unscaled = {name: value for name, value in rope.items() if name in ("rope_theta", "partial_rotary_factor")}
    unscaled |= {"rope_type": "proportional" if rope["rope_type"] == "proportional" else "default"}
    # An export does not record the base that it had, and a server that drops a base takes the usual one.
    earlier = full_attention_rope(original_fields(config)["rope_parameters"])["rope_theta"]
    bases = [earlier, _USUAL_BASE] if rope["rope_type"] == "default" else []
    found = [unscaled, *(unscaled | {"rope_theta": base} for base in bases)]
    found += [{name: value for name, value in rope.items() if name not in _YARN_PARAMETERS}]
    return [other for index, other in enumerate(found) if other != rope and other not in found[:index]]


@contextlib.contextmanager
def _changed(config: Any, changes: Fields) -> Iterator[None]:
    before = {name: getattr(config, name) for name in changes}
    set_fields(config, deepcopy(changes))
    try:
        yield
    finally:
        set_fields(config, before)
