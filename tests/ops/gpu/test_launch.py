"""A launch that was seen before goes straight to the compiled kernel. The interpreter never takes that path."""

import pytest
import torch

pytest.importorskip("triton")

from hf_longctx.ops.gpu import launch as launching


class Kernel:
    """Stands in for Triton's kernel, and for what it compiles."""

    arg_names = ("x", "FIRST", "SECOND")

    def __init__(self):
        self.calls = []

    def __getitem__(self, grid):
        def run(x, *constants, **named):
            self.calls.append((grid, x.pointer, constants, bool(named)))
            return self

        return run


def test_only_the_same_launch_skips_the_lookup(monkeypatch):
    monkeypatch.setattr(launching, "_compiled", {})
    kernel, memory = Kernel(), torch.zeros(200)
    first, second = memory[:32].view(4, 8), memory[32:64].view(4, 8)
    for x in (first, second):
        launching.launch(kernel, (5,), x, SECOND=2, FIRST=1, num_warps=4)
    grid, pointer, constants, looked_up = kernel.calls[1]
    assert (grid, constants, looked_up) == ((5, 1, 1), (1, 2), False) and pointer is second

    for other in (memory[1:33].view(4, 8), first.half(), first[:, :4], memory[:64].view(4, 16)[:, :8]):
        launching.launch(kernel, (5,), other, SECOND=2, FIRST=1, num_warps=4)
    launching.launch(kernel, (5,), first, SECOND=3, FIRST=1, num_warps=4)
    assert [call[3] for call in kernel.calls[2:]] == [True] * 5
