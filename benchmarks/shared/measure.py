"""Times and peak memory on either device."""

import ctypes
import functools
import gc
import itertools
import math
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

Work = Callable[[], object]
Key = TypeVar("Key")


def counts_cpu_time() -> bool:
    """On one thread, time is the process's own, so that other work on the machine does not count."""
    return torch.get_num_threads() == 1 and not torch.cuda.is_initialized()


def now() -> float:
    return time.process_time() if counts_cpu_time() else time.perf_counter()


def _seconds(work: Work) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    synchronize()
    start = now()
    work()
    synchronize()
    return now() - start


def times(works: dict[Key, Work], budget: float = 3, rounds: int = 3) -> dict[Key, float]:
    """Medians of works that are warm. They take turns, so that a change in the machine's speed meets them all.

    In a round, each runs until it has had `budget` seconds or 15 turns.
    """
    found: dict[Key, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        spent = dict.fromkeys(works, 0.0)
        for _, (name, work) in itertools.product(range(15), works.items()):
            if spent[name] < budget:
                found[name].append(_seconds(work))
                spent[name] += found[name][-1]
    return {name: statistics.median(seconds) for name, seconds in found.items()}


def queued_seconds(work: Work, budget: float) -> float:
    """The median time of a warm call in a queue of them, where the host runs ahead of the GPU as it does in a model."""
    alone = _seconds(work)
    if alone >= budget:
        return alone
    calls = min(20, math.ceil(budget / 10 / alone))

    def queue() -> None:
        for _ in range(calls):
            work()

    return times({"queue": queue}, budget, rounds=1)["queue"] / calls


def copy_rate(device: torch.device, size: int) -> float:
    """The bytes read and written per second by a copy of `size` bytes."""
    source = torch.zeros(size // 4, device=device)
    copy = functools.partial(torch.zeros_like(source).copy_, source)
    copy()
    return 2 * size / queued_seconds(copy, 0.1)


def kernel_ms(work: Work, most: int = 25) -> dict[str, float]:
    """The GPU's time in one call, in all and in each of the longest kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds(work)
    found: Counter[str] = Counter()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            found[event.name[:120]] += event.time_range.elapsed_us() / 1e3
    return {name: round(ms, 4) for name, ms in [("all", found.total()), *found.most_common(most)]}


def status_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(work: Work, device: torch.device) -> float:
    """Above what is in use before. On a CPU this is resident memory, which only Linux lets us reset."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    if not Path("/proc/self/clear_refs").exists():
        return float("nan")
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before
