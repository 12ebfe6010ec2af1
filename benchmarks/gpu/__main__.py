"""Checks the CUDA path at real shapes, then times it beside the peers that are installed. Needs no network.

The exit status is 1 if a check did not pass, or if our code failed or hung while it was timed.
"""

import argparse
import os
import sys
from pathlib import Path

import torch

from benchmarks.gpu.parts import CHECKS, TIMINGS, Options
from benchmarks.gpu.report import Report
from benchmarks.gpu.schedule import run

_BYTES_PER_JOB = 5 << 30  # of the card's memory


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    names = [*CHECKS, *TIMINGS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"those that begin so, of: {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"), help="the report; default: %(default)s")
    parser.add_argument("--deadline", type=float, default=450, help="seconds for it all; default: %(default)s")
    parser.add_argument("--jobs", type=int, help="checks at a time; default: what the cores and the card allow")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="contenders that begin so")
    parser.add_argument("--profile", action="store_true", help="add the time of each GPU kernel to the timings")
    parser.add_argument("--small", action="store_true", help="tiny shapes; without a GPU, in Triton's interpreter")
    args = parser.parse_args()
    for part in args.parts:
        if not any(name.startswith(part) for name in names):
            parser.error(f"no part begins with {part!r}. There are: {', '.join(names)}")
    if args.deadline <= 0 or (args.jobs is not None and args.jobs < 1):
        parser.error("--deadline and --jobs must be positive")
    on_gpu = torch.cuda.is_available()
    if not on_gpu and (args.profile or not args.small):
        parser.error("torch sees no CUDA device. Without one, only --small runs, and without --profile")

    jobs = len(os.sched_getaffinity(0))
    if on_gpu:
        jobs = max(1, min(jobs, torch.cuda.get_device_properties(0).total_memory // _BYTES_PER_JOB))
    chosen = [name for name in names if name.startswith(tuple(args.parts or [""]))]
    options = Options("cuda" if on_gpu else "cpu", args.small, tuple(args.without), args.profile)
    report = Report(args.out, chosen)
    run(chosen, options, report, args.deadline, args.jobs or jobs)
    report.finish()
    sys.exit(0 if report.ok else 1)


if __name__ == "__main__":
    main()
