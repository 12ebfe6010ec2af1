"""The short causal convolution that precedes a scan."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from hf_longctx.layers.contract import Context
from hf_longctx.ops.causal_conv.op import causal_conv
from hf_longctx.ops.causal_conv.reference import ConvArgs


class CausalConv(nn.Module):
    def __init__(self, channels: int, taps: int, *, bias: bool, silu: bool = True) -> None:
        super().__init__()
        self.silu = silu
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))  # shaped as in a depthwise nn.Conv1d
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, context: Context, state: Tensor | None) -> tuple[Tensor, Tensor]:
        segments, weight, taps = context.segments, self.weight.squeeze(1), self.weight.shape[2]
        if context.split is not None and taps > 1:
            starts = None if segments.starts is None else segments.starts[:, -taps:]
            state = context.split.from_previous(causal_conv(ConvArgs(x[:, -taps:], weight, starts=starts))[1], state)
        return causal_conv(ConvArgs(x, weight, self.bias, state, segments.starts, segments.lengths, self.silu))

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, taps={self.weight.shape[2]}, silu={self.silu}"
