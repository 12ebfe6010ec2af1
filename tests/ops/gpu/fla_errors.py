"""Prints the delta rule's errors on flash-linear-attention's kernels. Without a GPU they run in the interpreter."""

import json

import torch
from fla.ops.common import chunk_delta_h
from triton.runtime import Autotuner

from benchmarks.shared import interpreter
from hf_longctx.ops.check import TOLERANCE, Sampler, errors


def first_setting(tuner, *args, **options):
    """Triton would time each setting, which needs a GPU."""
    return tuner.fn.run(*args, **options, **tuner.configs[0].all_kwargs())


class Count(int):
    """A loop's counter. Compiled, it is a tensor, but the interpreter leaves it a number."""

    def to(self, dtype):
        return self


if torch.cuda.is_available():
    device, dtypes = "cuda", [torch.bfloat16]
else:
    device, dtypes, Autotuner.run = "cpu", [torch.float32, torch.float16], first_setting  # it has no bfloat16
    chunk_delta_h.range = lambda *limits: map(Count, range(*limits))
    interpreter.speed_up()

found = []
for dtype in dtypes:
    args = Sampler(length=70, groups=1, width=20, size=16, device=device, dtype=dtype).delta_rule()
    starts = torch.zeros_like(args.starts)
    starts[0, 3], starts[1, 0], starts[1, 69] = True, True, True
    for case in (args._replace(starts=starts), args._replace(starts=None), args._replace(starts=starts, state=None)):
        found.append((TOLERANCE[dtype], errors("delta_rule", case, "fla")))
print(json.dumps(found))
