"""The Mamba-1 mixer (Gu and Dao, 2023). Its state is the convolution's last inputs and the scan's state."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_longctx.layers.contract import Context, State, cpu_steps, output_projection
from hf_longctx.layers.conv import CausalConv
from hf_longctx.layers.norm import Norm
from hf_longctx.ops.selective_scan.op import selective_scan
from hf_longctx.ops.selective_scan.reference import ScanArgs
from hf_longctx.ops.tensors import widen

if TYPE_CHECKING:
    from hf_longctx.models.config import LongCtxHybridConfig


class Mamba1(nn.Module):
    def __init__(self, config: "LongCtxHybridConfig", layer_idx: int) -> None:
        super().__init__()
        channels, rank, size = config.mamba_channels, config.mamba1_dt_rank, config.mamba1_state_size
        self.sizes = [rank, size, size]  # of Δ before its projection, B and C
        self.in_proj = nn.Linear(config.hidden_size, 2 * channels, bias=config.mamba_bias)
        self.conv1d = CausalConv(channels, config.mamba_conv_kernel, bias=config.mamba_conv_bias)
        self.x_proj = nn.Linear(channels, sum(self.sizes), bias=False)
        self.norms = nn.ModuleList(Norm(n, config.norm_eps) for n in self.sizes) if config.mamba1_inner_norms else None
        self.dt_proj = nn.Linear(rank, channels)
        self.dt_proj.role = "step"  # type: ignore[assignment]
        self.A_log = nn.Parameter(torch.empty(channels, size))
        self.D = nn.Parameter(torch.empty(channels))
        self.out_proj = output_projection(channels, config.hidden_size, config.mamba_bias)

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        if context.is_cpu_step(state, self.conv1d.weight):
            return self._step(hidden, state)
        segments = context.segments
        x, z = self.in_proj(hidden).chunk(2, -1)
        x, conv_state = self.conv1d(x, context, state.get("conv"))
        delta, B, C = self._select(x).split_with_sizes(self.sizes, -1)
        delta = self.dt_proj(delta)
        if (padding := segments.padding()) is not None:
            delta = delta.masked_fill(padding[..., None], -1e4)  # a step of zero leaves the state as it is
        A = -widen(self.A_log).exp()
        B, C = B.unsqueeze(2), C.unsqueeze(2)
        args = ScanArgs(x, delta, A, B, C, self.D, z, state=state.get("scan"), starts=segments.starts, softplus=True)
        if context.split is not None:
            log_decay = F.softplus(widen(delta)).sum(1)[..., None] * A
            args = args._replace(state=context.split.entering(selective_scan(args)[1], log_decay, segments.starts))
        y, scan_state = selective_scan(args)
        return self.out_proj(y), {"conv": conv_state, "scan": scan_state}

    def _select(self, x: Tensor) -> Tensor:
        """Δ before its projection, B and C, side by side."""
        selection = self.x_proj(x)
        if self.norms is None:
            return selection
        return torch.cat([norm(t)[0] for norm, t in zip(self.norms, selection.split_with_sizes(self.sizes, -1))], -1)

    def _step(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:
        steps, conv, projected = cpu_steps(), self.conv1d, self.in_proj(hidden)
        x, conv_state = steps.conv_step(projected, conv.weight, conv.bias, state["conv"])
        selection = self._select(x)
        delta = self.dt_proj(selection.narrow(2, 0, self.sizes[0]))
        y, scan_state = steps.mamba1_step(x, projected, delta, selection, self.A_log, self.D, state["scan"])
        return self.out_proj(y), {"conv": conv_state, "scan": scan_state}
