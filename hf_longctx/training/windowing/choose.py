"""Keeps full attention in the layers whose window would cost most, and gives the others a window."""

import copy
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from transformers import PreTrainedTokenizerBase

from hf_longctx.data.encode import Encoder
from hf_longctx.messages import InputError, check_sizes, progress, say_once
from hf_longctx.models import features
from hf_longctx.models.causal_lm import CausalLM
from hf_longctx.models.config import BackboneConfig
from hf_longctx.models.decoder import Decoder, evaluating
from hf_longctx.models.extension import Fields
from hf_longctx.models.windows import set_windows, window_fields
from hf_longctx.planning.memory import cache_bytes
from hf_longctx.training.recall.text import Texts
from hf_longctx.training.windowing.rows import Row, write_row
from hf_longctx.training.windowing.trials import Trials

KEEP, SAMPLES = 0.25, 2
_WINDOWS_PER_ROW, _SHORTEST_ROW = 4, 512
_NOTICEABLE = 0.02  # a rise in the loss of an answer's token


class LayerCost(TypedDict):
    layer: int
    cost: float  # the rise in the loss of an answer's token, in the last round that tried the layer
    round: int


class WindowReport(TypedDict):
    full_layers: list[int]
    window: int
    sinks: int
    length: int  # of the rows that were measured on
    costs: list[LayerCost]
    loss_before: float  # of an answer's token
    loss_after: float
    cache_share: float  # of the cache as it was, at the model's context length


class WindowPlan(NamedTuple):
    kept: int  # layers with full attention
    fields: Fields  # of the config
    length: int  # of a row


def window_layers(
    model: CausalLM,
    tokenizer: PreTrainedTokenizerBase,
    documents: Any,
    keep: float = KEEP,
    *,
    window: int | None = None,
    sinks: int | None = None,
    original_rope: bool = True,
    length: int | None = None,
    samples: int = SAMPLES,
    seed: int = 0,
) -> WindowReport:
    """Keep full attention in the share `keep` of the attention layers, and give the others a window with sinks.

    The layers are chosen by the loss of answers that lie beyond the window, in `samples` rows of `length` tokens.
    `documents` have `input_ids`, as `load_documents` gives them. The model's config changes in place, and no weight
    does. With `original_rope`, the windows get the RoPE that the weights were last trained with, and else they follow
    the extension. docs/guides/windows.md gives the defaults.
    """
    Decoder(model).require_merged()
    Decoder(model).require("windows", "window_layers")
    config = model.config
    plan = plan_windows(config, keep, window, sinks, original_rope, length, samples)
    texts, rng = documents if isinstance(documents, Texts) else Texts([documents]), random.Random(seed)
    window, encoder = plan.fields["sliding_window"], Encoder(tokenizer)
    rows = [write_row(texts, encoder, plan.length, window, rng) for _ in range(samples)]

    # Layers can stand in for each other, so that each seems cheap alone. The second round shows which must stay.
    full, losses, costs = config.full_attention_layers, list[float](), dict[int, LayerCost]()
    targets = sorted({(len(full) + plan.kept) // 2, plan.kept}, reverse=True)
    with evaluating(model):
        for number, target in enumerate(targets, 1):
            loss, found = _measure(model, _keeping(config, full, plan), rows, full)
            losses.append(loss)
            costs |= {index: {"layer": index, "cost": found[index], "round": number} for index in full}
            full = sorted(sorted(full, key=found.__getitem__)[-target:])
        chosen = _keeping(config, full, plan)
        losses.append(_measure(model, chosen, rows, [])[0])
    if max(found.values()) < _NOTICEABLE:
        say_once("No layer's window costs much, so the choice says little. Does this model recall that far back?")

    before, after = (
        sum(cache_bytes(c, config.context_length, 0, model.dtype.itemsize).values()) for c in (config, chosen)
    )
    set_windows(config, chosen.window_layers or (), plan.fields)
    return {
        "full_layers": full,
        "window": window,
        "sinks": config.sink_tokens,
        "length": plan.length,
        "costs": list(costs.values()),
        "loss_before": losses[0],
        "loss_after": losses[-1],
        "cache_share": after / before,
    }


def plan_windows(
    config: BackboneConfig,
    keep: float = KEEP,
    window: int | None = None,
    sinks: int | None = None,
    original_rope: bool = True,
    length: int | None = None,
    samples: int = SAMPLES,
) -> WindowPlan:
    """Check the settings of `window_layers` against a config, and fill in their defaults."""
    features.require(config, "windows", "A window")
    counts = {"window": (window, 1), "sinks": (sinks, 0), "length": (length, 1), "samples": (samples, 1)}
    for name, (value, least) in counts.items():
        if (value is not None or name == "samples") and (type(value) is not int or value < least):
            raise InputError(f"{name} takes a whole number of at least {least}, not {value!r}.")
        check_sizes({name: value})
    if not isinstance(keep, float | int) or not 0 < keep < 1:
        raise InputError(f"keep is the share of layers that keep full attention, between 0 and 1, not {keep!r}.")
    if not isinstance(original_rope, bool):
        raise InputError(f"original_rope is true or false, not {original_rope!r}.")
    kept, full = max(math.ceil(round(keep * len(config.attention_layers), 6)), 1), len(config.full_attention_layers)
    if full <= kept:
        raise InputError(
            f"This model has full attention in {full} of its layers, so keep={keep} leaves none to window."
        )

    fields = window_fields(config, window, sinks, original_rope)
    seen, limit = fields["sliding_window"] + fields["sink_tokens"], config.length_limit or math.inf
    length = length or int(min(max(_WINDOWS_PER_ROW * fields["sliding_window"], _SHORTEST_ROW), limit))
    if length > limit:
        raise InputError(f"length is {length:,}, but the model reads only {limit:,} tokens. Extend it first.")
    if seen >= length:
        raise InputError(f"The window and its sinks take {seen:,} tokens, so nothing lies beyond them in {length:,}.")
    return WindowPlan(kept, fields, length)


def _keeping(config: BackboneConfig, full: Sequence[int], plan: WindowPlan) -> BackboneConfig:
    """A copy of the config in which only these layers have full attention."""
    return set_windows(copy.deepcopy(config), set(config.attention_layers) - set(full), plan.fields)


def _measure(
    model: CausalLM, config: BackboneConfig, rows: list[Row], candidates: list[int]
) -> tuple[float, dict[int, float]]:
    """The mean loss under `config`, and what a window in each of the `candidates` would add to it."""
    losses, costs = [], dict.fromkeys(candidates, 0.0)
    with progress(None, "Trying windows", total=len(rows) * (len(candidates) + 1), leave=False) as bar:
        for row in rows:
            trials = Trials(model, config, row, candidates)
            losses.append(trials.loss)
            bar.update()
            for index in candidates:
                costs[index] += trials.cost(index) / len(rows)
                bar.update()
            del trials  # one row's keys and values are held at a time
    if not all(map(math.isfinite, [*losses, *costs.values()])):
        raise InputError("The model's loss is not finite, so no layers can be chosen. Try float32.")
    return statistics.fmean(losses), costs
