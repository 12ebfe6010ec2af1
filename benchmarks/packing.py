"""`pack_dataset` beside TRL's, on short documents of log-normal lengths. Both run best fit, in memory.

python -m benchmarks.packing
"""

from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import trl

import hf_longctx as lc
from benchmarks.shared.measure import times
from hf_longctx.data.pack import document_lengths

LENGTH = 16384


def documents(count: int) -> datasets.Dataset:
    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.lognormal(4.3, 0.8, count).astype(int).clip(1, LENGTH).cumsum())
    ids = pa.ListArray.from_arrays(offsets.astype(np.int32), rng.integers(50_000, size=offsets[-1], dtype=np.int32))
    return datasets.Dataset(pa.table({"input_ids": ids}), fingerprint=f"documents-{count}")


def main() -> None:
    datasets.disable_progress_bars()
    print("| documents | who | seconds | time ÷ ours | rows full |\n|---:|---|---:|---:|---:|")
    for count in (100_000, 1_000_000):
        data = documents(count)
        works = {name: partial(library.pack_dataset, data, LENGTH) for name, library in (("ours", lc), ("TRL", trl))}
        seconds = times(works)
        for name, work in works.items():
            fill = document_lengths(work()).mean() / LENGTH
            print(f"| {count:,} | {name} | {seconds[name]:.2f} | {seconds[name] / seconds['ours']:.2f} | {fill:.2%} |")


if __name__ == "__main__":
    main()
