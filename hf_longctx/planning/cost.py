"""How a job states its cost, as passes through the model, and the FLOPs and the memory that follow from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedModel

from hf_longctx.models.features import supports
from hf_longctx.planning.memory import Setup, training_bytes
from hf_longctx.planning.steps import HEAD, SCORES, forward_steps
from hf_longctx.planning.stock import tiled_widths

# What backward costs, in forward passes. The head computes its logits again, and attention its scores.
_TO_INPUTS = {SCORES: 2.5, HEAD: 2.0}


class Passes(NamedTuple):
    """Equal passes through the model, on one device."""

    times: float
    tokens: int  # in a row
    backward: bool = False
    rows: float = 1  # in a batch. Those of a packed one are its documents.
    keys: int = 0  # earlier tokens, whose stored keys a row's tokens see too
    layers: float = 1.0  # the share of the layers that run
    scored: float = 1.0  # the share of the tokens that get logits
    held: int = 0  # bytes beside the activations, such as a cache


class Cost(NamedTuple):
    """What a job does on each device. The weights, and the optimiser of any that train, are counted for it."""

    steps: int | None = None
    in_steps: Sequence[Passes] = ()  # of all steps together
    besides: Sequence[Passes] = ()  # outside the steps, such as those that rank layers
    held_bytes: int = 0  # on the device throughout, such as an edit and its optimiser
    host_bytes: int = 0
    in_bfloat16: bool = False  # it multiplies in that type, whatever the settings say

    def under(self, setup: Setup) -> Setup:
        return replace(setup, itemsize=2) if self.in_bfloat16 else setup


def flops_of(model: PreTrainedModel, work: Sequence[Passes], setup: Setup) -> float:
    """Count what the passes compute, with what checkpointing computes again and without masked scores."""
    total = 0.0
    for passes in work:
        forward = _needed(model, passes.tokens)
        forward[SCORES] = _needed(model, passes.keys + passes.tokens)[SCORES] - _needed(model, passes.keys)[SCORES]
        flops = {term: n * _in_training(term, setup) if passes.backward else n for term, n in forward.items()}
        if passes.backward and _tiles_again(model, passes, setup):
            flops["MLP"] += forward["MLP"]
        head = flops.pop(HEAD, 0)
        total += passes.times * passes.rows * (passes.scored * head + passes.layers * sum(flops.values()))
    return total


def device_bytes(model: PreTrainedModel, cost: Cost, setup: Setup) -> int:
    """Predict the job's peak on each device."""
    setup, peaks = cost.under(setup), []
    for passes in (Passes(1, 1), *cost.in_steps, *cost.besides):
        # A pass without backward holds one layer's input at a time, as one with offloaded checkpoints does.
        way = setup if passes.backward else replace(setup, checkpointing=True, offload=True)
        peaks.append(sum(training_bytes(model, round(passes.tokens * passes.rows), 0, way).values()) + passes.held)
    return max(peaks) + cost.held_bytes + (cost.host_bytes if setup.on_cpu else 0)


def _needed(model: PreTrainedModel, tokens: int) -> Counter[str]:
    terms = Counter[str]()
    for step in forward_steps(model, tokens) if tokens else ():
        terms[step.term] += step.needed_flops
    return terms


def _tiles_again(model: PreTrainedModel, passes: Passes, setup: Setup) -> bool:
    """Whether the MLPs of a stock class run in tiles, which backward computes once more."""
    if supports(model.config, "layers") or not setup.checkpointing:
        return False
    tokens = round(passes.tokens * passes.rows / setup.sequence_parallel_size)
    return tiled_widths(model, tokens, setup.itemsize, setup.on_cpu) > 0


def _in_training(term: str, setup: Setup) -> float:
    """How many times a term's forward FLOPs are spent in a pass with backward."""
    again = (setup.checkpointing and term != HEAD) + bool(setup.chunk_size)
    to_weights = setup.trains_weights and term != SCORES
    return 1 + again + _TO_INPUTS.get(term, 1.0) + to_weights
