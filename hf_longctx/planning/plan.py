"""What a model costs at a length, and how long a row fits."""

import bisect
import re
from collections import Counter
from dataclasses import asdict, replace
from typing import Any, NotRequired, TypedDict

from transformers import PreTrainedConfig, PreTrainedModel

from hf_longctx.messages import InputError
from hf_longctx.models.features import supports
from hf_longctx.planning.advice import CHUNK_SIZE, sequence_parallel_sizes
from hf_longctx.planning.devices import USABLE
from hf_longctx.planning.memory import Setup, cache_bytes, host_bytes, training_bytes
from hf_longctx.planning.steps import SCORES, forward_steps, skeleton

LONGEST = 1 << 28  # tokens; searches end here


class Fit(TypedDict):
    length: int  # of the longest row
    settings: dict[str, int]  # as recipe keys
    host_bytes: int


class Report(TypedDict):
    length: int
    source_length: int | None
    parameters: int
    forward_flops: int
    causal_saving_flops: int
    steps: list[dict[str, Any]]  # each a `Step`
    terms: dict[str, int]
    dominant_term: str
    attention_dominates_from: int | None
    decoding_flops: dict[str, int]
    cache_bytes: dict[str, int]
    training_bytes: dict[str, int]
    setup: dict[str, object]
    fits: NotRequired[list[Fit]]


def parse_bytes(text: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt])(i?)b?\s*", text.lower())):
        raise InputError(f"Give memory with a unit, such as 80GB or 24GiB, not {text!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "kmgt".index(match[2])))


def plan(
    config: PreTrainedConfig, length: int, source_length: int | None, setup: Setup, memory: int | None = None
) -> Report:
    """Report a model's shapes, FLOPs and memory at a length. With `memory`, also find the longest row that fits."""
    if not (1 <= length <= LONGEST and 0 <= (source_length or 0) <= LONGEST):
        raise InputError(f"The planner takes lengths from 1 to {LONGEST:,} tokens.")
    if source_length and not config.is_encoder_decoder:
        raise InputError("Only an encoder-decoder has a source length.")
    model, source = skeleton(config), (source_length or length) if config.is_encoder_decoder else 0
    steps, terms = forward_steps(model, length, source), _terms(model, length, source)
    training = training_bytes(model, length, source, setup)
    report: Report = {
        "length": length,
        "source_length": source or None,
        "parameters": sum(step.parameters for step in steps),
        "forward_flops": sum(step.flops for step in steps),
        "causal_saving_flops": sum(step.flops - step.needed_flops for step in steps),
        "steps": [asdict(step) for step in steps],
        "terms": dict(terms.most_common()),
        "dominant_term": terms.most_common(1)[0][0],
        "attention_dominates_from": _crossover(model, source_length),
        "decoding_flops": _decoding(model, length, source),
        "cache_bytes": cache_bytes(config, length, source, setup.itemsize),
        "training_bytes": training | {"peak": sum(training.values())},
        "setup": asdict(setup),
    }
    if memory:
        report["fits"] = longest_rows(model, source_length, setup, memory)
    return report


def longest_rows(model: PreTrainedModel, source_length: int | None, setup: Setup, memory: int) -> list[Fit]:
    """For each way of saving memory, the longest row that fits, and its settings in a recipe."""
    shared: dict[str, int] = {"fsdp": True} if setup.shards > 1 else {}
    ways: list[tuple[Setup, dict[str, int]]] = [(setup, {})]
    if not model.config.is_encoder_decoder:
        if ranks := max(sequence_parallel_sizes(model.config, setup.shards), default=0):
            ways.append((replace(setup, sequence_parallel_size=ranks), {"sequence_parallel_size": ranks}))
        if setup.checkpointing and not setup.on_cpu:
            ways.append((replace(ways[-1][0], offload=True), ways[-1][1] | {"offload_checkpoints": True}))
        if supports(model.config, "chunk_size") and setup.shards == 1:
            ways.append((replace(setup, chunk_size=CHUNK_SIZE), {"chunk_size": CHUNK_SIZE}))

    def longest(way: Setup) -> int:
        def peak(length: int) -> int:
            return sum(training_bytes(model, length, source_length or length, way).values())

        return bisect.bisect_right(range(1024, LONGEST + 1, 1024), USABLE * memory, key=peak) * 1024

    found = [(longest(way), way, shared | settings) for way, settings in ways]
    return [{"length": n, "settings": keys, "host_bytes": host_bytes(model.config, n, way)} for n, way, keys in found]


def _terms(model: PreTrainedModel, length: int, source: int) -> Counter[str]:
    terms: Counter[str] = Counter()
    for step in forward_steps(model, length, source):
        terms[step.term] += step.flops
    return Counter({term: flops for term, flops in terms.items() if flops})


def _crossover(model: PreTrainedModel, source_length: int | None) -> int | None:
    """The length from which self-attention's scores are the largest term, counted in full."""

    def dominates(length: int) -> bool:
        return _terms(model, length, source_length or length).most_common(1)[0][0] == SCORES

    return 1 + bisect.bisect_left(range(1, LONGEST), True, key=dominates) if dominates(LONGEST) else None


def _decoding(model: PreTrainedModel, length: int, source: int) -> dict[str, int]:
    """The FLOPs of producing `length` tokens. With a cache, each is computed once.

    Without one, every prefix is a new pass. That costs a + b·n + c·n², where a is the encoder's work, done only once.
    """
    zero, one, two = (_terms(model, n, source).total() for n in (0, 1, 2))
    c = (two - 2 * one + zero) // 2
    without = zero + (one - zero - c) * length * (length + 1) // 2 + c * length * (length + 1) * (2 * length + 1) // 6
    with_cache = sum(step.needed_flops for step in forward_steps(model, length, source))
    return {"with_cache": with_cache, "without_cache": without}
