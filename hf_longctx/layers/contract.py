"""What every sequence mixer takes and returns.

`mixer(hidden, context, state)` returns `(output, new_state)`, all differentiable, and changes none of its
arguments. Packing, chunked prefill and decoding are therefore one code path.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_longctx.layers.rope import Rotation
from hf_longctx.segments import Segments

State = dict[str, Tensor]  # batch first; empty before the first token


@dataclass
class Context:
    """What is the same for every layer of a forward pass."""

    segments: Segments
    rotation: Rotation | None

    def to(self, device: torch.device) -> "Context":
        return Context(self.segments.to(device), self.rotation)


def output_projection(in_features: int, out_features: int, bias: bool) -> nn.Linear:
    """The last layer of a residual branch, marked so that it starts small. Quantisers want a plain `nn.Linear`."""
    linear = nn.Linear(in_features, out_features, bias=bias)
    linear.role = "output"  # type: ignore[assignment]
    return linear
