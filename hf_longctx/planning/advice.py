"""Finds the simplest settings under which a job fits on some devices, and predicts its memory and its time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypedDict

from transformers import PreTrainedConfig, PreTrainedModel

from hf_longctx.models.features import supports
from hf_longctx.planning.cost import Cost, Passes, device_bytes, flops_of
from hf_longctx.planning.devices import USABLE, Device
from hf_longctx.planning.memory import Setup, host_bytes, loading_bytes

LORA_RANK, CHUNK_SIZE = 16, 8192  # that are advised


class Advice(TypedDict):
    fits: bool  # if not, the rest describes the settings that come nearest
    settings: dict[str, object]  # as recipe keys
    steps: int | None
    device_bytes: int  # on each device
    host_bytes: int  # for all devices together
    flops: float  # on each device
    flops_per_second: float  # that each is expected to reach
    hours: float


def simplest(model: PreTrainedModel, cost: Cost, ways: Iterable[Setup], device: Device, devices: int) -> Advice:
    """Take the first of the ways that fits."""
    tried = []
    for way in ways:
        tried.append((device_bytes(model, cost, way), way))
        if tried[-1][0] <= USABLE * device.memory:
            break
    needed, way = min(tried, key=lambda found: found[0])
    longest = max(passes.tokens for passes in cost.in_steps)
    on_host = max(loading_bytes(model, way), host_bytes(model.config, longest, way) + cost.host_bytes)
    flops, rate = flops_of(model, [*cost.in_steps, *cost.besides], way), device.rate(cost.under(way).dtype)
    return {
        "fits": needed <= USABLE * device.memory,
        "settings": settings_of(way, model.config),
        "steps": cost.steps,
        "device_bytes": needed,
        "host_bytes": devices * (needed if way.on_cpu else on_host),
        "flops": flops,
        "flops_per_second": rate,
        "hours": flops / rate / 3600,
    }


def tuning_cost(length: int, tokens: int, devices: int) -> Cost:
    """Fine-tuning on that many tokens, in rows that are each one document."""
    steps = math.ceil(tokens / (length * devices))
    return Cost(steps, [Passes(steps, length, backward=True)])


def ways_to_tune(config: PreTrainedConfig, given: Setup, devices: int) -> Iterator[Setup]:
    """All weights before a LoRA, and that before 4 bits. Each is tried with every way of saving memory."""
    lora = replace(given, lora_rank=given.lora_rank or LORA_RANK, weight_itemsize=given.itemsize)
    if not (given.lora_rank or given.bits):
        yield from ways_to_save_memory(config, given, devices)
    yield from ways_to_save_memory(config, lora, devices)
    if not given.bits:
        yield from ways_to_save_memory(config, replace(lora, bits=4), devices)


def ways_when_frozen(given: Setup, devices: int) -> Iterator[Setup]:
    """For short rows on frozen weights, which take most of the memory."""
    plain = replace(given, weight_itemsize=given.itemsize, lora_rank=0, frozen=True, checkpointing=False, shards=1)
    yield plain
    if devices > 1 and not plain.bits:
        yield replace(plain, shards=devices)
    yield replace(plain, bits=4)


def ways_to_save_memory(config: PreTrainedConfig, plain: Setup, devices: int) -> Iterator[Setup]:
    """Each way adds to the one before, but for chunks, which go with none of the others."""
    yield (way := replace(plain, shards=1))
    if devices > 1 and not plain.bits:
        yield (way := replace(way, shards=devices))
    for ranks in sequence_parallel_sizes(config, devices):
        yield (way := replace(way, sequence_parallel_size=ranks))
    if plain.checkpointing and not plain.on_cpu:
        yield replace(way, offload=True)
    if supports(config, "chunk_size"):
        yield replace(plain, shards=1, chunk_size=CHUNK_SIZE)


def sequence_parallel_sizes(config: PreTrainedConfig, devices: int) -> list[int]:
    """The numbers of ranks that can usefully share a row. Each needs a head of its own."""
    if not supports(config, "sequence_parallel_size"):
        return []
    if supports(config, "layers") and any(spec.mixer.halo() is None for spec in config.layer_specs()):
        return []
    most = min(config.num_attention_heads, devices) if config.attention_layers else devices
    return [size for size in range(2, most + 1) if devices % size == 0]


def settings_of(way: Setup, config: PreTrainedConfig) -> dict[str, object]:
    """The recipe keys under which a stage runs in this way. Those that have their default are left out."""
    is_half, is_stored_so = way.weight_itemsize == 2, getattr(config.dtype, "itemsize", 4) == 2
    keys = {
        "use_cpu": way.on_cpu,
        "bf16": way.on_cpu and way.itemsize == 2,
        "dtype": is_half and (way.trains_weights or way.on_cpu or not is_stored_so) and "bfloat16",
        "lora_rank": way.lora_rank,
        "load_in_4bit": bool(way.bits) and not getattr(config, "quantization_config", None),
        "fsdp": way.shards > 1,
        "sequence_parallel_size": way.sequence_parallel_size > 1 and way.sequence_parallel_size,
        "offload_checkpoints": way.offload,
        "chunk_size": way.chunk_size,
    }
    chosen: dict[str, object] = {key: value for key, value in keys.items() if value}
    return chosen if way.checkpointing or way.frozen else chosen | {"gradient_checkpointing": False}
