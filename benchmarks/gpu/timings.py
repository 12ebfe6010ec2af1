"""Times and peak memory, ours beside each peer's. Ours are sent first, so that a peer's crash cannot lose them."""

import contextlib
import itertools
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.parts import COMPILERS, Options
from benchmarks.gpu.setup import Size, is_installed, loaded_peers
from benchmarks.shared import measure, models, scans
from benchmarks.shared.measure import Work

Figures = dict[str, Any]


class Timing(NamedTuple):
    contenders: tuple[str, ...]  # ours come first
    cases: dict[str, Callable[[str], Work]]  # each makes a contender's work
    warm_ups: list[Callable[[str], Work]]  # they need the same kernels, and little memory
    figures: Callable[[Work], Figures]
    least_bytes: dict[str, Callable[[], int]]  # by case


def _op(make: Callable[..., scans.Call], peers: tuple[str, ...], size: Size) -> Timing:
    def call(who: str, shape: tuple[int, int]) -> scans.Call:
        return make(who, *shape, size.like, size.pick(scans.CHANNELS, 4))

    def work(shape: tuple[int, int], backward: bool, who: str) -> Work:
        return call(who, shape).work(backward)

    def least_bytes(shape: tuple[int, int], backward: bool) -> int:
        return call("ours", shape).least_bytes(backward)

    shapes = size.pick([(8, 2048), (1, 8192), (1, 65536)], [(1, 2)])
    cases = {
        f"{shape[0]}×{shape[1]}, {'forward and backward' if backward else 'forward'}": (shape, backward)
        for backward, shape in itertools.product((False, True), shapes)
    }
    return Timing(
        ("ours", *peers),
        {name: partial(work, *case) for name, case in cases.items()},
        [partial(work, shape, backward) for shape in shapes[:2] for backward in size.pick((False, True), (False,))],
        partial(_call_figures, size, 0.15),
        {name: partial(least_bytes, *case) for name, case in cases.items()},
    )


def _step(kind: str, peer: str, size: Size) -> Timing:
    def work(shape: tuple[int, int], who: str) -> Work:
        return models.whole_step(size.model(kind), who, *shape, size.like)

    shapes = size.pick([(8, 2048), (1, 16384)], [(1, 2)])
    cases = {f"{batch}×{length}": partial(work, (batch, length)) for batch, length in shapes}
    return Timing(
        ("ours", peer), cases, [partial(work, size.pick((2, 512), (1, 2)))], partial(_call_figures, size, 0.6), {}
    )


def _decode(kind: str, size: Size) -> Timing:
    length, tokens = size.pick((256, 48), (2, 3))

    def work(who: str) -> Work:
        return models.generation(size.model(kind), who, length, tokens, size.like)

    cases = {f"a token of {tokens}, after {length}": work}
    return Timing(("ours", "ours, static cache", "stock"), cases, [work], partial(_token_figures, size), {})


def _call_figures(size: Size, budget: float, work: Work) -> Figures:
    peak = measure.peak_bytes(work, size.like.device)
    return {"ms": 1e3 * measure.queued_seconds(work, size.pick(budget, 0.001)), "peak_mib": peak / 2**20}


def _token_figures(size: Size, work: Any) -> Figures:
    """The median time between tokens, and that of the whole call, with the prompt and any capture of a graph."""
    moments: list[float] = []
    peak = measure.peak_bytes(lambda: moments.extend([measure.now(), *work()]), size.like.device)
    between = statistics.median(later - earlier for earlier, later in itertools.pairwise(moments[1:]))
    return {"ms": 1e3 * between, "whole_call_ms": 1e3 * (moments[-1] - moments[0]), "peak_mib": peak / 2**20}


_TIMINGS: dict[str, Callable[[Size], Timing]] = {
    "time-scan": partial(_op, scans.scan_call, ("mamba_ssm",)),
    "time-ssd": partial(_op, scans.ssd_call, ("mamba_ssm",)),
    "time-conv": partial(_op, scans.conv_call, ("causal_conv1d", "causal_conv1d, channels last")),
    "time-step-mamba1": partial(_step, "mamba1", "mamba_ssm"),
    "time-step-mamba2": partial(_step, "mamba2", "mamba_ssm"),
    **{
        f"time-step-{kind}": partial(_step, kind, "stock") for kind in ("decoder", "experts", "stock-class", "deltanet")
    },
    **{f"time-decode-{kind}": partial(_decode, kind) for kind in ("decoder", "mamba2", "hybrid")},
}


def warm(name: str, size: Size, options: Options) -> None:
    """Build our model and compile our kernels, while the checks run."""
    timing = _TIMINGS[name](size)
    for who, make in itertools.product(timing.contenders, timing.warm_ups):
        if who.startswith("ours") and not who.startswith(options.without):
            with contextlib.suppress(Exception):  # it comes again, and is reported, when the work is timed
                make(who)()
    torch.cuda.empty_cache()


def compile_peer(names: list[str], size: Size, share: int) -> None:
    """Fill Triton's cache with one share of the kernels among which mamba_ssm chooses."""
    import mamba_ssm  # noqa: F401
    from triton.runtime import Autotuner

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("mamba_ssm.")]
    for kernel in {value for module in modules for value in vars(module).values() if isinstance(value, Autotuner)}:
        kernel.configs = kernel.configs[share :: len(COMPILERS)] or kernel.configs[:1]
        kernel.cache_results = False
    for name in names:
        for make in _TIMINGS[name](size).warm_ups:
            make("mamba_ssm")()


def results(name: str, size: Size, options: Options) -> Iterator[tuple[str, Any]]:
    """Says whose turn it is, then gives that contender's results."""
    timing = _TIMINGS[name](size)
    contenders = [who for who in timing.contenders if not who.startswith(options.without)]
    present = [
        who for who in contenders if who.startswith(("ours", "stock")) or (size.like.is_cuda and is_installed(who))
    ]
    yield "absent", [who for who in contenders if who not in present]
    if timing.least_bytes:
        rate = measure.copy_rate(size.like.device, size.pick(1 << 30, 1 << 20))
        for case, count in timing.least_bytes.items():
            figures = {"ms": 1e3 * count() / rate, "copy_gb_per_second": rate / 1e9}
            yield "result", {"case": case, "who": "bandwidth limit"} | figures

    def each(figures: Callable[[Work], Figures]) -> Iterator[tuple[str, Any]]:
        for who in present:
            yield "contender", who
            for case, make in timing.cases.items():
                yield "result", {"case": case, "who": who} | _attempt(make, who, figures) | _uses(name, who)

    yield from each(timing.figures)
    if options.profile:  # last, since the profiler slows every later launch
        yield from each(lambda work: {"kernel_ms": measure.kernel_ms(work)})


def _attempt(make: Callable[[str], Work], who: str, figures: Callable[[Work], Figures]) -> Figures:
    torch.cuda.empty_cache()
    try:
        work = make(who)
        work()
        return figures(work)
    except torch.OutOfMemoryError:
        return {"skipped": "out of memory"}
    except Exception:  # whatever a compiler or a driver raises is the finding
        return {"fault": traceback.format_exc()[-4000:]}


def _uses(name: str, who: str) -> Figures:
    """Stock's Mamba layers take their kernels from the peer packages if they can import them."""
    if who.startswith("ours") or not name.endswith(("scan", "ssd", "conv", "mamba1", "mamba2", "hybrid")):
        return {}
    return {"kernels_from": loaded_peers() or "torch"}
