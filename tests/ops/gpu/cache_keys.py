"""Prints how many kernels Triton would have compiled after each training step on packed rows of the given shapes."""

import json
import sys

import torch
import triton

from hf_longctx.ops import backend
from tests.helpers import tiny
from tests.ops.gpu.compile_for_gpu import pretend


def main():
    keys = set()

    def instead_of_compiling(key, fn, **_):
        keys.add((fn.module, fn.name, key))
        return True

    pretend(90)
    triton.knobs.runtime.jit_cache_hook = instead_of_compiling
    backend.choose = lambda *_: backend.Choice("triton", "a test asks for it")
    model, counts = tiny("mamba1", mixers=["mamba1", "mamba2"]).train(), []
    for batch, length in json.loads(sys.argv[1]):
        ids, positions = torch.zeros(batch, length, dtype=torch.long), torch.arange(length) % (length // 2 + 1)
        model(ids, position_ids=positions.expand(batch, -1), labels=ids).loss.backward()
        counts.append(len(keys))
    print(json.dumps(counts))
