"""Gives each part a process: side by side for checking and compiling, then one at a time for timing."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import AUTOTUNED, CHECKS, COMPILERS, TIMINGS, Options, run_part
from benchmarks.gpu.report import Report

_CHECKING = 0.6  # the share of the time that the checks may take, if timings follow
_ONE_TIMING = 0.25  # and that one timing may take, if others follow
_LEAST_TURN = 5  # seconds; with less left, a timing is skipped
_PRELOADED = ["benchmarks.gpu.checks", "benchmarks.gpu.timings", "triton.language"]


@dataclass
class Job:
    name: str
    process: Any
    pipe: Connection
    log: Path
    began: float
    is_ready: bool = False  # a timing that is warm, and waits for the card


class Jobs:
    """The processes that are alive. What they send goes into the report."""

    def __init__(self, chosen: list[str], options: Options, report: Report, logs: Path) -> None:
        self.chosen, self.options, self.report, self.logs = chosen, options, report, logs
        self.alive: dict[str, Job] = {}
        # Forks share the imports, but CUDA does not survive one.
        self.context: Any = multiprocessing.get_context("forkserver" if options.device == "cpu" else "spawn")
        if options.device == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
            self.context.set_forkserver_preload(_PRELOADED)

    def busy(self) -> list[Job]:
        return [job for job in self.alive.values() if not job.is_ready]

    def start(self, name: str) -> None:
        (ours, theirs), log = self.context.Pipe(), self.logs / name
        log.touch()
        process = self.context.Process(target=run_part, args=(name, self.chosen, self.options, str(log), theirs))
        process.start()
        theirs.close()
        self.alive[name] = Job(name, process, ours, log, time.monotonic())
        self._note(name, status="running")

    def give_turn(self, job: Job) -> None:
        job.is_ready, job.began = False, time.monotonic()
        with contextlib.suppress(OSError):  # if it died while waiting, listening finds that out
            job.pipe.send("go")

    def listen(self, until: float) -> None:
        """Take the next news from the busy jobs, waiting at most until that second of the run."""
        busy = self.busy()
        ends = [end for job in busy for end in (job.pipe, job.process.sentinel)]
        stirring = wait(ends, max(0, until - self.report.seconds))
        for job in busy:
            if job.pipe in stirring or job.process.sentinel in stirring:
                self._receive(job)

    def end(self, job: Job, status: str) -> None:
        if status == "timed out":
            job.process.terminate()  # it prints its stack
        if status in ("timed out", "crashed"):
            job.process.join(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.kill()  # in case it had no group of its own yet
        job.process.join(10)
        del self.alive[job.name]
        fields: dict[str, Any] = {"seconds": round(time.monotonic() - job.began, 1)}
        if status in ("timed out", "crashed"):
            fields |= {"exit_code": job.process.exitcode, "output": job.log.read_text(errors="replace")[-6000:]}
        if job.name not in COMPILERS:
            self.report.end(job.name, status, **fields)
        elif status != "done":
            print(f"{job.name}: {status}. {fields.get('output', '')[-300:]}", flush=True)

    def _receive(self, job: Job) -> None:
        try:
            kind, content = job.pipe.recv() if job.pipe.poll() else ("crashed", None)
        except (EOFError, OSError):
            kind, content = "crashed", None
        if kind in ("done", "crashed"):
            self.end(job, kind)
        elif kind == "ready":
            job.is_ready = True
            self._note(job.name, warm_up_seconds=round(time.monotonic() - job.began, 1))
        elif kind == "machine":
            self.report.machine = content
        elif kind == "result":
            self.report.add(job.name, content)
        else:
            self._note(job.name, **{kind: content})

    def _note(self, name: str, **fields: Any) -> None:
        if name not in COMPILERS:
            self.report.update(name, **fields)


def run(chosen: list[str], options: Options, report: Report, deadline: float, at_once: int) -> None:
    """`deadline` is in seconds since the report began."""
    timings = [name for name in chosen if name in TIMINGS]
    uses_peer = options.device == "cuda" and find_spec("mamba_ssm") and not "mamba_ssm".startswith(options.without)
    compilers = COMPILERS if uses_peer and at_once > len(COMPILERS) and set(chosen) & set(AUTOTUNED) else ()
    with tempfile.TemporaryDirectory() as logs:
        jobs = Jobs(chosen, options, report, Path(logs))
        try:
            waiting = [*compilers, *(name for name in chosen if name in CHECKS), *reversed(timings)]
            _side_by_side(jobs, waiting, deadline * (_CHECKING if timings else 1), at_once)
            _in_turns(jobs, [jobs.alive[name] for name in timings if name in jobs.alive], deadline)
        finally:
            for job in list(jobs.alive.values()):
                jobs.end(job, "skipped")


def _side_by_side(jobs: Jobs, waiting: list[str], until: float, at_once: int) -> None:
    """Runs the checks to their end, and the timings until they are warm."""
    while (waiting or jobs.busy()) and jobs.report.seconds < until:
        while waiting and len(jobs.busy()) < at_once:
            jobs.start(waiting.pop(0))
        jobs.listen(until)
    for job in jobs.busy():
        jobs.end(job, "timed out")
    for name in waiting:
        if name not in COMPILERS:
            jobs.report.end(name, "skipped")


def _in_turns(jobs: Jobs, ready: list[Job], deadline: float) -> None:
    for job in ready:
        now = jobs.report.seconds
        if deadline - now < _LEAST_TURN:
            jobs.end(job, "skipped")
            continue
        until = deadline if job is ready[-1] else min(deadline, now + _ONE_TIMING * deadline)
        jobs.give_turn(job)
        while job.name in jobs.alive and jobs.report.seconds < until:
            jobs.listen(until)
        if job.name in jobs.alive:
            # Only one that used up a whole turn counts as a hang.
            jobs.end(job, "timed out" if until - now >= _ONE_TIMING * deadline * 0.99 else "skipped")
