"""Runs LongRoPE's evolutionary search for a factor per rotated pair, judged by perplexity at the new length."""

import contextlib
import hashlib
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from transformers import PreTrainedModel

from hf_longctx.inference.losses import Document, position_losses
from hf_longctx.messages import InputError, logger, progress
from hf_longctx.models.decoder import Decoder
from hf_longctx.models.extension import Plan, extension_fields, make_plan, ramp_factors, set_extension
from hf_longctx.outputs.whole import write_json

_MUTATION_RATE = 0.3


class Trial(TypedDict):
    long_factor: list[float]
    perplexity: float


def search_longrope(
    model: PreTrainedModel,
    documents: Sequence[Document],
    max_length: int,
    *,
    budget: int = 64,
    seed: int = 0,
    log: str | Path | None = None,
    **params: Any,
) -> list[Trial]:
    """Try `budget` sets of factors on the first `max_length` tokens of each document. Returns them, the best first.

    Pass the best one's `long_factor` to `extend_context`, with the same `params`; `model` is left as it was.
    Every trial is written to `log` at once. A search that finds its own log there goes on from it, to the result of
    an unbroken one, and may have a larger budget.
    """
    plan = make_plan(model.config, max_length, params.get("original_max_position_embeddings"))
    texts = [{"input_ids": list(document["input_ids"][:max_length])} for document in documents]
    texts = [text for text in texts if len(text["input_ids"]) == max_length]
    if not texts or max_length == plan.length:
        raise InputError(f"The search needs a document of {max_length:,} tokens, and that above the trained length.")
    if budget < 1 or "long_factor" in params:
        raise InputError("The search needs a budget of 1 or more, and finds long_factor itself.")
    if unused := len(documents) - len(texts):
        logger.warning(f"{unused} documents are shorter than {max_length:,} tokens and are not used.")
    last_layer = Decoder(model).layers()[-1]
    weights = next(
        (p.tolist() for name, p in last_layer.named_parameters() if "norm" in name), []
    )  # tells models apart
    identity = hashlib.sha256(json.dumps([vars(plan), params, seed, texts, weights]).encode()).hexdigest()
    trials = _resume(Path(log), identity) if log else []

    before = extension_fields(model.config)
    bar = progress(range(len(trials), budget), "LongRoPE search", total=budget, initial=len(trials), unit="trial")
    try:
        for _ in bar:
            factors = _propose(plan, trials, random.Random(f"{seed} {len(trials)}"))
            set_extension(model, max_length, "longrope", long_factor=factors, **params)
            perplexity = position_losses(model, texts).perplexity()
            trials.append({"long_factor": factors, "perplexity": perplexity if math.isfinite(perplexity) else 1e30})
            bar.set_postfix(best=min(trial["perplexity"] for trial in trials))
            if log:
                write_json(Path(log), {"search": identity, "trials": trials})
    finally:
        bar.close()
        model.config.update(before)
    return _ranked(trials)


def _resume(log: Path, identity: str) -> list[Trial]:
    if not log.exists():
        log.parent.mkdir(parents=True, exist_ok=True)
        return []
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if (stored := json.loads(log.read_bytes()))["search"] == identity:
            return stored["trials"]
    raise InputError(f"{log} is not the log of a search with this model, text, length and seed. Remove or rename it.")


def _ranked(trials: list[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: trial["perplexity"])


def _propose(plan: Plan, trials: list[Trial], rng: random.Random) -> list[float]:
    """Return the next factors to try: YaRN's, NTK's and the linear ones first, then children of the best quarter.

    Each trial joins the population at once, so that any budget is a whole search.
    """
    pairs, tried = plan.dim // 2, [trial["long_factor"] for trial in trials]
    starts = [ramp_factors(plan), [plan.factor ** (i / max(pairs - 1, 1)) for i in range(pairs)], [plan.factor] * pairs]
    if len(trials) < len(starts):
        return starts[len(trials)]
    parents = [trial["long_factor"] for trial in _ranked(trials)[: min(max(len(trials) // 4, 2), 32)]]
    for _ in range(100):
        first, second = (min(rng.choices(range(len(parents)), k=2)) for _ in range(2))
        child = [rng.choice(pair) for pair in zip(parents[first], parents[second])]
        child = [f * plan.factor ** rng.gauss(0, 0.2) if rng.random() < _MUTATION_RATE else f for f in child]
        child = sorted(round(min(max(f, 1.0), 1.25 * plan.factor), 4) for f in child)  # factors never decrease
        if child not in tried:
            break
    return child
