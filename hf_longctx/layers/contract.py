"""What every sequence mixer takes and returns.

`mixer(hidden, context, state)` returns `(output, new_state)`, all differentiable, and changes none of its
arguments. Packing, chunked prefill and decoding are therefore one code path. The exception is a step on the static
cache: there attention writes into the keys and values that it is given, and leaves them out of its new state.
"""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hf_longctx.layers.rope import Rotation
from hf_longctx.parallel.split import Split
from hf_longctx.segments import Segments

State = dict[str, Tensor]  # batch first; empty before the first token
# Takes an attention layer and its q, k and v, each (batch, length, heads · d), before their norms and RoPE.
Attend = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


@dataclass
class Context:
    """What is the same for every layer of a forward pass."""

    segments: Segments
    rotation: Rotation | None
    split: Split | None = None  # if this rank holds only a stretch of the rows
    far_rotations: tuple[Rotation, Rotation] | None = None  # of the queries and the keys, for sinks or Self-Extend
    in_place: bool = False  # a step on the static cache
    attend: Attend | None = None  # recall training attends to keys of its own choice

    def to(self, device: torch.device) -> "Context":
        segments = self.segments.to(device)
        return self if segments is self.segments else replace(self, segments=segments)

    def is_cpu_step(self, state: State, weight: Tensor) -> bool:
        """Whether this is plain decoding on a CPU, which has kernels of its own."""
        segments = self.segments
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or segments.length > 1 or not state:
            return False
        plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype != torch.float64
        return plain and segments.starts is None and segments.lengths is None


@functools.cache
def cpu_steps() -> ModuleType:
    """numba loads on first use."""
    return importlib.import_module("hf_longctx.ops.cpu.decode")


def output_projection(in_features: int, out_features: int, bias: bool) -> nn.Linear:
    """The last layer of a residual branch, marked so that it starts small. Quantisers want a plain `nn.Linear`."""
    linear = nn.Linear(in_features, out_features, bias=bias)
    linear.role = "output"  # type: ignore[assignment]
    return linear
