"""The Mamba-2 mixer (Dao and Gu, 2024). Its state is the convolution's last inputs and the scan's state."""

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_longctx.layers.contract import Context, State, cpu_steps, output_projection
from hf_longctx.layers.conv import CausalConv
from hf_longctx.layers.norm import Norm
from hf_longctx.ops.ssd.op import ssd
from hf_longctx.ops.ssd.reference import SSDArgs
from hf_longctx.ops.tensors import widen

if TYPE_CHECKING:
    from hf_longctx.models.config import LongCtxHybridConfig


class Mamba2(nn.Module):
    def __init__(self, config: "LongCtxHybridConfig", layer_idx: int) -> None:
        super().__init__()
        channels, self.groups = config.mamba_channels, config.mamba2_groups
        self.heads = channels // config.mamba2_head_dim
        self.dt_limits = config.mamba2_dt_min, config.mamba2_dt_max
        self.conv_sizes = [channels, *[self.groups * config.mamba2_state_size] * 2]  # x, B and C
        self.sizes = [channels, sum(self.conv_sizes), self.heads]  # z, those three, and Δ
        self.in_proj = nn.Linear(config.hidden_size, sum(self.sizes), bias=config.mamba_bias)
        self.conv1d = CausalConv(sum(self.conv_sizes), config.mamba_conv_kernel, bias=config.mamba_conv_bias)
        self.dt_bias = nn.Parameter(torch.empty(self.heads))
        self.A_log = nn.Parameter(torch.empty(self.heads))
        self.D = nn.Parameter(torch.empty(self.heads))
        self.norm = Norm(channels, config.norm_eps, groups=self.groups)
        self.out_proj = output_projection(channels, config.hidden_size, config.mamba_bias)

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        if context.is_cpu_step(state, self.conv1d.weight):
            return self._step(hidden, state)
        segments, (batch, length, _) = context.segments, hidden.shape
        z, mixed, dt = self.in_proj(hidden).split_with_sizes(self.sizes, -1)
        mixed, conv_state = self.conv1d(mixed, context, state.get("conv"))
        x, B, C = mixed.split_with_sizes(self.conv_sizes, -1)
        dt = F.softplus(widen(dt) + self.dt_bias)
        if self.dt_limits != (0, None):
            dt = dt.clamp(*self.dt_limits)
        if (padding := segments.padding()) is not None:
            dt = dt.masked_fill(padding[..., None], 0)  # a step of zero leaves the state as it is
        x = x.view(batch, length, self.heads, -1)
        B, C = B.view(batch, length, self.groups, -1), C.view(batch, length, self.groups, -1)
        args = SSDArgs(x, dt, -widen(self.A_log).exp(), B, C, self.D, state.get("scan"), segments.starts)
        if context.split is not None:
            log_decay = (dt.sum(1) * args.A)[..., None, None]
            args = args._replace(state=context.split.entering(ssd(args)[1], log_decay, segments.starts))
        y, scan_state = ssd(args)
        y, _ = self.norm(y.flatten(2), gate=z)
        return self.out_proj(y), {"conv": conv_state, "scan": scan_state}

    def _step(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:
        conv, norm, (least, most) = self.conv1d, self.norm, self.dt_limits
        y, conv_state, scan_state = cpu_steps().mamba2_step(
            self.in_proj(hidden),
            (conv.weight, conv.bias, state["conv"]),
            (self.dt_bias, self.A_log, self.D, state["scan"]),
            norm.weight,
            (self.groups, float(least), float(math.inf if most is None else most), norm.eps),
        )
        return self.out_proj(y), {"conv": conv_state, "scan": scan_state}
