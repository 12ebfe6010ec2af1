"""Times and peak memory on either device."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]


def _seconds(work: Work) -> float:
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def times(works: dict[str, Work], budget: float = 10, rounds: int = 50) -> dict[str, float]:
    """Medians after a warm-up. The contenders take turns, so that a change in the machine's speed meets them all.

    Each has `budget` seconds, and at least two runs.
    """
    found: dict[str, list[float]] = {name: [] for name in works}
    for work in works.values():
        work()
    for _ in range(rounds):
        for name, work in works.items():
            if len(found[name]) < 2 or sum(found[name]) < budget:
                found[name].append(_seconds(work))
    return {name: statistics.median(seconds) for name, seconds in found.items()}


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
