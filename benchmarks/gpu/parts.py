"""The parts of the command, and what the process of one does. Importing this is cheap: a part loads the rest."""

import faulthandler
import importlib
import os
import signal
import sys
from multiprocessing.connection import Connection
from typing import NamedTuple

# The slowest come first, so that they start first.
CHECKS = (
    *("check-recall-decoder", "check-recall-stock-class", "check-step-deltanet", "check-delta"),
    *("check-static-hybrid", "check-static-mamba2", "check-static-mamba1", "check-static-decoder"),
    *("check-step-mamba2", "check-step-mamba1", "check-step-decoder", "check-ssd", "check-scan"),
    *("check-step-experts", "check-step-stock-class"),
    *("check-attention", "check-one-token", "check-offload", "check-conv", "check-norm", "check-loss"),
)
TIMINGS = (
    *("time-scan", "time-ssd", "time-conv", "time-step-mamba1", "time-step-mamba2", "time-step-decoder"),
    *("time-decode-decoder", "time-decode-mamba2", "time-decode-hybrid"),
    *("time-step-experts", "time-step-stock-class", "time-step-deltanet"),
)
# mamba_ssm compiles over a hundred Triton kernels to choose among. These processes share that work beforehand.
COMPILERS = tuple(f"compile-mamba_ssm-{share}" for share in range(6))
AUTOTUNED = ("time-ssd", "time-step-mamba1", "time-step-mamba2")
PEER_PACKAGES = ("mamba_ssm", "causal_conv1d")


class Options(NamedTuple):
    device: str
    small: bool
    without: tuple[str, ...] = ()  # the beginnings of contenders' names
    profile: bool = False


def run_part(name: str, chosen: list[str], options: Options, log: str, parent: Connection) -> None:
    """Runs in a process of its own, and sends `parent` pairs of a kind of news and its content."""
    os.setsid()  # so that the compilers it starts end with it
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where a hang was
    if name in CHECKS:  # stock transformers is a reference only on its own torch path
        sys.modules.update(dict.fromkeys(PEER_PACKAGES))
        sys.modules["fla"] = None  # while stock chooses its kernels. Ours may take it
        importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
        del sys.modules["fla"]
    elif name in TIMINGS:  # a choice that is timed while others use the card is not kept
        os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")

    from benchmarks.gpu import checks, setup, timings

    size = setup.prepare(options, interprets=not name.startswith("check-recall"))  # that has too many passes
    parent.send(("machine", setup.machine(size)))
    if name in CHECKS:
        for result in checks.results(name, size):
            parent.send(("result", result))
    elif name in TIMINGS:
        timings.warm(name, size, options)
        parent.send(("ready", None))
        parent.recv()  # until the card is ours alone
        for news in timings.results(name, size, options):
            parent.send(news)
    else:
        timings.compile_peer([part for part in chosen if part in AUTOTUNED], size, COMPILERS.index(name))
    parent.send(("done", None))
