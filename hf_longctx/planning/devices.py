"""The memory and the speed of a GPU by its name, or of a device that is at hand."""

import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from hf_longctx.messages import unknown
from hf_longctx.ops.linear import product

# The share that training is assumed to reach: of a GPU's published rate, and of the measured rate of a plain product.
OF_PUBLISHED, OF_MEASURED = 0.4, 0.6
USABLE = 0.9  # of a device's memory. The rest is for its runtime, and for gaps between allocations.
_SECONDS = 0.3  # for which products are timed


class Device(NamedTuple):
    name: str
    memory: int  # bytes
    rate: Callable[[torch.dtype], float]  # FLOPs a second that training is expected to reach, with products of a type


# GB, and dense bfloat16 TFLOPs a second, as their maker states them. A100 and H100 are the SXM cards.
GPUS = {
    "a100": (80, 312),
    "a100-40gb": (40, 312),
    "b200": (180, 2250),
    "h100": (80, 989),
    "h200": (141, 989),
    "l4": (24, 121),
    "l40s": (48, 362),
    "rtx4090": (24, 165),
}


def gpu_named(name: str) -> Device:
    if name.lower() not in GPUS:
        raise unknown("gpu", name, GPUS)
    gigabytes, teraflops = GPUS[name.lower()]
    return Device(name.upper(), gigabytes * 10**9, lambda _: OF_PUBLISHED * teraflops * 1e12)


def this_cpu(ranks: int) -> Device:
    """This machine's share for each of that many ranks."""
    return Device(
        "CPU", psutil.virtual_memory().total // ranks, lambda dtype: rate_of(torch.device("cpu"), dtype) / ranks
    )


def memory_of(device: torch.device) -> int | None:
    if device.type == "cpu":
        return psutil.virtual_memory().total
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def rate_of(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOPs a second that training is expected to reach.

    On a CPU, the work beside the products follows the cores' best rate in float32. Neither bfloat16 nor a slow library
    of products changes that.
    """
    products = _product_rate(device, dtype, torch.matmul)
    usual = _product_rate(device, torch.float32, product) if device.type == "cpu" else products
    return 1 / (1 / products + (1 / OF_MEASURED - 1) / usual)


def _product_rate(device: torch.device, dtype: torch.dtype, of: Callable[[Tensor, Tensor], Tensor]) -> float:
    on_cpu = device.type == "cpu"
    size = 768 if on_cpu else 4096
    left, right = torch.full((2, size, size), 0.5, dtype=dtype, device=device)

    def now() -> float:  # a CPU's own time, so that other programs do not count
        return time.process_time() / torch.get_num_threads() if on_cpu else time.perf_counter()

    def multiply() -> None:
        of(left, right)[0, 0].item()  # waits for the device

    multiply()
    count, began = 0, now()
    while (seconds := now() - began) < _SECONDS:
        multiply()
        count += 1
    return 2 * size**3 * count / seconds
