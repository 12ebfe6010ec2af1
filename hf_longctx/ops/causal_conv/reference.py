"""The depthwise causal convolution, one tap at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_longctx.ops.tensors import widen


class ConvArgs(NamedTuple):
    x: Tensor  # (batch, length, channels)
    weight: Tensor  # (channels, taps); the last tap meets the current token
    bias: Tensor | None = None  # (channels,)
    state: Tensor | None = None  # (batch, taps - 1, channels): the inputs before x
    starts: Tensor | None = None  # (batch, length) bool: no tap reaches back past this token
    lengths: Tensor | None = None  # (batch,) real tokens: the new state ends there
    silu: bool = True


def reference(a: ConvArgs) -> tuple[Tensor, Tensor]:
    (batch, length, channels), reach = a.x.shape, a.weight.shape[1] - 1
    inputs = torch.cat([a.x.new_zeros(batch, reach, channels) if a.state is None else a.state, a.x], 1)
    starts = a.x.new_zeros(batch, length, dtype=torch.bool) if a.starts is None else a.starts
    document = F.pad(starts.cumsum(1), (reach, 0))[..., None]

    y = torch.zeros_like(widen(a.x)) + (0 if a.bias is None else a.bias)
    for tap in range(reach + 1):
        seen = document[:, tap : tap + length] == document[:, reach:]
        y = y + torch.where(seen, widen(inputs[:, tap : tap + length]), 0) * a.weight[:, tap]

    ends = torch.full((batch,), length, device=y.device) if a.lengths is None else a.lengths
    rows, tail = torch.arange(batch, device=y.device)[:, None], ends[:, None] + torch.arange(reach, device=y.device)
    state = torch.where(document[rows, tail] == document[:, -1:], inputs[rows, tail], 0)
    return (F.silu(y) if a.silu else y).to(a.x.dtype), state.to(a.x.dtype)
