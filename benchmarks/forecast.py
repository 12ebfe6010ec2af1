"""Runs the command that `hf-longctx plan --cpu` gives, on one thread under Linux, and compares it with the plan.

The time is the processor's, from the loaded model to the last step. The memory is the peak above the libraries.
A shared machine's speed drifts, so the planner's rate is measured again all through the run.
"""

import argparse
import contextlib
import io
import json
import shlex
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

import torch

import hf_longctx as lc
from benchmarks.memory import SMOL
from benchmarks.shared.measure import peak_bytes
from hf_longctx.cli import main as command
from hf_longctx.planning import devices
from hf_longctx.planning.devices import rate_of
from hf_longctx.training.recall import train
from hf_longctx.training.recipe.job import Job
from hf_longctx.training.recipe.settings import read_settings
from hf_longctx.training.stages.base import run

CPU = torch.device("cpu")


class Finished(Exception):
    """Ends a stage before it saves."""


def planned(arguments: list[str]) -> dict:
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        command(["plan", *arguments, "--cpu", "--json"])
    return json.loads(printed.getvalue())["answer"]["jobs"]


@contextlib.contextmanager
def rates_meanwhile(dtype: torch.dtype, rates: list[float], pauses: list[float]) -> Iterator[None]:
    """Measure the planner's rate after every ten seconds of work, and note how long that takes."""

    def measure(*_: object) -> None:
        began = time.process_time()
        with torch.autocast("cpu", enabled=False):
            rates.append(rate_of(CPU, dtype))
        pauses.append(time.process_time() - began)

    signal.signal(signal.SIGVTALRM, measure)
    signal.setitimer(signal.ITIMER_VIRTUAL, 3, 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def measured(flags: list[str], dtype: torch.dtype) -> tuple[float, float, float]:
    """The seconds and the bytes of a stage, and the planner's rate during it."""
    recipe = read_settings(None, flags)
    job, began, begin_work = (
        Job(recipe, recipe.stages[0].arguments.build(output_dir=recipe.run.output_dir)),
        [],
        run.begin_work,
    )
    tiny = lc.LongCtxForCausalLM(
        lc.LongCtxConfig(vocab_size=8, hidden_size=96, intermediate_size=8, num_hidden_layers=1)
    )
    tiny(ids := torch.zeros(1, 64, dtype=torch.long), labels=ids).loss.backward()  # loads the kernels

    timers, rates, pauses = contextlib.ExitStack(), [], []

    def loaded(*args: object) -> object:
        work = begin_work(*args)
        began.append(time.process_time())
        timers.enter_context(rates_meanwhile(dtype, rates, pauses))
        return work

    def stage() -> None:
        with contextlib.suppress(Finished), contextlib.redirect_stdout(sys.stderr), timers:
            run.run_stage(job.plans[0], job.tokenizer, job.data_of(0))

    with mock.patch.object(run, "begin_work", loaded), mock.patch.object(run, "save_trained", side_effect=Finished):
        peak = peak_bytes(stage, CPU)
    return time.process_time() - began[0] - sum(pauses), peak, statistics.harmonic_mean(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further arguments go to `plan`.")
    parser.add_argument("job", choices=["recall", "fine_tuning"])
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--steps", type=int, default=train.STEPS, help="Of recall training.")
    args, further = parser.parse_known_args()
    torch.set_num_threads(1)
    with mock.patch.object(train, "STEPS", args.steps), mock.patch.object(devices, "rate_of", wraps=rate_of) as asked:
        job = planned([args.model, *further])[args.job]
    dtype = asked.call_args_list[0 if args.job == "recall" else -1].args[1]
    with tempfile.TemporaryDirectory() as folder:
        flags = shlex.split(job["command"].replace("DATA", "builtin:reference"))[2:]
        flags[flags.index("--model") + 1], flags[flags.index("--output_dir") + 1] = args.model, folder
        flags += ["--max_steps", str(job["steps"]), "--eval_documents", "0", "--save_strategy", "no"]
        seconds, peak, rate = measured(flags, dtype)
    print("| | planned | measured | planned ÷ measured |\n|---|---:|---:|---:|")
    for name, plan, found in (("seconds", job["flops"] / rate, seconds), ("MB", job["device_bytes"] / 1e6, peak / 1e6)):
        print(f"| {name} | {plan:,.0f} | {found:,.0f} | {plan / found:.2f} |")


if __name__ == "__main__":
    main()
