"""Runs each peer that is installed beside us, on the GPU if there is one. Prints a table, and draws a plot."""

import argparse
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from benchmarks.shared import models, scans
from benchmarks.shared.measure import Work, peak_bytes, times
from hf_longctx.evaluation.reports.plots import figure


class Case(NamedTuple):
    build: Callable[[str, int, torch.Tensor], Work]
    peers: dict[str, tuple[float, float]]  # and the longest row that each is given, on a CPU and on a GPU
    lengths: list[int]
    gpu_lengths: tuple[int, ...] = (2048, 8192, 32768, 131072)


Results = dict[int, dict[str, tuple[float, float]]]  # seconds and peak bytes, by length and contender
ANY = (float("inf"), float("inf"))
ON_GPU = (0, float("inf"))
LOOPS = (512, 2048)  # without mamba_ssm, stock Mamba is a Python loop or keeps gigabytes per chunk
DECODING = {"stock": ANY, "linear layers": ANY, "linear layers, on our kernel": (float("inf"), 0)}
CASES = {
    "scan": Case(
        scans.scan, {"mambapy": (2048, 8192), "mamba_ssm": ON_GPU, "bandwidth floor": ANY}, [512, 2048, 20480]
    ),
    "ssd": Case(scans.chunked_scan, {"mamba_ssm": ON_GPU, "bandwidth floor": ANY}, [512, 2048, 20480]),
    "mamba1": Case(partial(models.step, "mamba"), {"stock": LOOPS, "linear layers": ANY}, [512, 4096, 40960]),
    "mamba2": Case(partial(models.step, "mamba2"), {"stock": LOOPS, "linear layers": ANY}, [512, 4096, 40960]),
    "deltanet": Case(partial(models.step, "qwen3_5_text"), {"stock": (2048, 8192), "linear layers": ANY}, [2048]),
    "packed": Case(partial(models.step, "llama", documents=16), {"stock": ANY}, [2048, 8192], (8192, 32768)),
    "document": Case(partial(models.step, "llama"), {"stock": ANY}, [16384], (32768,)),
    "read": Case(models.read, {"stock": ANY, "FLOP floor": ANY}, [16384], (32768,)),
    "decode1": Case(partial(models.decode, "mamba"), DECODING, [16], (16,)),
    "decode2": Case(partial(models.decode, "mamba2"), DECODING, [16], (16,)),
}
PACKAGES = ("mambapy", "mamba_ssm")


def run(case: Case, lengths: Sequence[int], like: torch.Tensor, peers: list[str]) -> Results:
    """All lengths are timed together, so that their times compare as the contenders' do."""
    works, peaks = {}, {}
    for length, name in itertools.product(lengths, ["ours", *peers]):
        on_cpu, on_gpu = case.peers.get(name, ANY)
        if length > (on_gpu if like.is_cuda else on_cpu):
            continue
        try:
            work = case.build(name, length, like)
            work()
            peaks[length, name], works[length, name] = peak_bytes(work, like.device), work
        except torch.OutOfMemoryError:
            print(f"| | {length:,} | {name} | out of memory | | |")
    results: Results = {}
    for (length, name), seconds in times(works).items():
        results.setdefault(length, {})[name] = seconds, peaks[length, name]
    return results


def draw(results: dict[str, Results], path: Path) -> None:
    with figure(path, 2, len(results), (3 * len(results) + 0.5, 5.5)) as axes:
        for column, (case, by_length) in enumerate(results.items()):
            for row, label in enumerate(("seconds", "peak MiB")):
                panel = axes[row * len(results) + column]
                for name in dict.fromkeys(name for found in by_length.values() for name in found):
                    points = [
                        (n, found[name][row] / 2 ** (20 * row)) for n, found in by_length.items() if name in found
                    ]
                    if not (row and name == "bandwidth floor"):
                        panel.loglog(*zip(*points), marker="o", label=name)
                panel.set(ylabel=label, xticks=list(by_length), **{"xlabel": "tokens"} if row else {"title": case})
            axes[column].legend(fontsize="small")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER")
    parser.add_argument("--plot", type=Path, default=Path("runs/benchmark.png"))
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"unknown case {unknown.pop()}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    like = torch.empty(0, device=args.device)
    like = like.bfloat16() if like.is_cuda else like
    missing = [name for name in PACKAGES if not find_spec(name)]
    hardware = torch.cuda.get_device_name() if like.is_cuda else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}; {like.dtype}; torch {torch.__version__}; transformers {transformers.__version__}")
    print(f"Peers that are not installed: {', '.join(missing) or 'none'}. mamba_ssm runs on CUDA only.\n")
    print("| case | tokens | who | ms | time ÷ ours | peak MiB |\n|---|---:|---|---:|---:|---:|")

    results = {}
    for name in args.cases or CASES:
        case = CASES[name]
        lengths = args.lengths or (case.gpu_lengths if like.is_cuda else case.lengths)
        results[name] = run(case, lengths, like, [peer for peer in case.peers if peer not in missing + args.without])
        for length, found in results[name].items():
            for who, (seconds, peak) in found.items():
                ratio = seconds / found.get("ours", [float("nan")])[0]
                print(
                    f"| {name} | {length:,} | {who} | {seconds * 1e3:,.1f} | {ratio:.2f} | {peak / 2**20:,.0f} |",
                    flush=True,
                )
    if curves := {name: found for name, found in results.items() if len(found) > 1}:
        draw(curves, args.plot)
        print(f"\nDrew {args.plot}")


if __name__ == "__main__":
    main()
