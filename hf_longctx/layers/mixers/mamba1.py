"""The Mamba-1 mixer (Gu and Dao, 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from hf_longctx.layers.contract import Context, Part, Shapes, State, check_positive
from hf_longctx.layers.cost import Activations
from hf_longctx.layers.init import projection
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.layers.mixers.mamba import MambaSpec
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError
from hf_longctx.ops.linear import project
from hf_longctx.ops.mamba import Mamba1Args, mamba1_scan
from hf_longctx.ops.selective_scan.op import CHUNK, SPAN
from hf_longctx.ops.tensors import widen


@dataclass(frozen=True, kw_only=True)
class Mamba1Spec(MambaSpec):
    title = "Mamba-1"
    mamba1_state_size: int
    mamba1_dt_rank: int
    mamba1_inner_norms: bool
    mamba1_weightless_norm_eps: float | None

    def __post_init__(self) -> None:
        check_positive(self, "mamba_channels", "mamba_conv_kernel", "mamba1_state_size", "mamba1_dt_rank")
        check_positive(self, "mamba1_weightless_norm_eps")
        if self.mamba1_inner_norms and self.mamba1_weightless_norm_eps:
            raise InputError("Set mamba1_inner_norms or mamba1_weightless_norm_eps, not both.")

    def build(self) -> Part:
        return Mamba1(self)

    def state_shapes(self, tokens: int) -> Shapes:
        channels = self.mamba_channels
        return {"conv": (self.mamba_conv_kernel - 1, channels), "scan": (channels, self.mamba1_state_size)}

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        channels, state = self.mamba_channels, 4 * self.mamba_channels * self.mamba1_state_size
        kept, added = (self.hidden_size + 5 * channels) * itemsize, 4 * channels * itemsize
        if on_cpu:  # its kernels copy half precision to float32
            return Activations(kept + state // CHUNK, added + (20 * channels if itemsize < 4 else 0))
        # Five states a span, a float32 for each channel, and a part of B's and C's gradients for every 32.
        return Activations(kept + state // SPAN, added + 5 * (state // SPAN) + 4 * channels + 2 * state // 32)


class Mamba1(Part):
    def __init__(self, spec: Mamba1Spec) -> None:
        super().__init__()
        channels, rank, size = spec.mamba_channels, spec.mamba1_dt_rank, spec.mamba1_state_size
        self.sizes = [rank, size, size]  # of Δ before its projection, B and C
        self.in_proj = nn.Linear(spec.hidden_size, 2 * channels, bias=spec.mamba_bias)
        self.conv1d = CausalConv(channels, spec.mamba_conv_kernel, bias=spec.mamba_conv_bias)
        self.x_proj = nn.Linear(channels, sum(self.sizes), bias=False)
        self.norms = nn.ModuleList(Norm(n, spec.norm_eps) for n in self.sizes) if spec.mamba1_inner_norms else None
        self.weightless_eps = spec.mamba1_weightless_norm_eps
        self.dt_proj = projection(rank, channels, True, "step")
        self.A_log = nn.Parameter(torch.empty(channels, size))
        self.D = nn.Parameter(torch.empty(channels))
        self.out_proj = projection(channels, spec.hidden_size, spec.mamba_bias, "output")

    def reset_parameters(self) -> None:
        rates = torch.arange(1, self.A_log.shape[1] + 1, dtype=torch.float32, device=self.A_log.device)
        init.copy_(self.A_log, rates.log().expand(self.A_log.shape))
        init.ones_(self.D)

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        x, z = project(hidden, self.in_proj)[0].chunk(2, -1)
        x, conv_state = self.conv1d(x, context, state.get("conv"))
        delta, B, C = self._select(x)
        args = Mamba1Args(x, z, self.dt_proj(delta), B, C, self.A_log, self.D)
        y, scan_state = mamba1_scan(args, state.get("scan"), context.segments, context.split)
        return project(y, self.out_proj)[0], {"conv": conv_state, "scan": scan_state}

    def _select(self, x: Tensor) -> Sequence[Tensor]:
        """Δ before its projection, B and C."""
        parts = self.x_proj(x).split_with_sizes(self.sizes, -1)
        if self.weightless_eps:
            return [F.rms_norm(widen(t), t.shape[2:], eps=self.weightless_eps).to(x.dtype) for t in parts]
        return parts if self.norms is None else [norm(t)[0] for norm, t in zip(self.norms, parts)]
