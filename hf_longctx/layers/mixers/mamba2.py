"""The Mamba-2 mixer (Dao and Gu, 2024)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from hf_longctx.layers import cpu_step
from hf_longctx.layers.contract import Context, Part, Shapes, State, check_positive
from hf_longctx.layers.cost import Activations
from hf_longctx.layers.init import projection, step_bias, uniform
from hf_longctx.layers.linears import project
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.layers.mixers.mamba import MambaSpec, is_cpu_step
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError, unknown
from hf_longctx.ops.ssd.op import SPAN, ssd
from hf_longctx.ops.ssd.reference import SSDArgs
from hf_longctx.ops.tensors import widen

_NORMS = ("after_gate", "before_gate", "none")


@dataclass(frozen=True, kw_only=True)
class Mamba2Spec(MambaSpec):
    title = "Mamba-2"
    mamba2_state_size: int
    mamba2_head_dim: int
    mamba2_groups: int
    mamba2_dt_min: float
    mamba2_dt_max: float | None
    mamba2_norm: str
    mamba2_multipliers: Sequence[float] | None

    def __post_init__(self) -> None:
        check_positive(self, "mamba_channels", "mamba_conv_kernel")
        check_positive(self, "mamba2_state_size", "mamba2_head_dim", "mamba2_groups")
        if self.mamba_channels % (self.mamba2_head_dim * self.mamba2_groups):
            raise InputError(f"mamba2_head_dim × mamba2_groups must divide the {self.mamba_channels} Mamba channels.")
        if self.mamba2_norm not in _NORMS:
            raise unknown("mamba2_norm", self.mamba2_norm, _NORMS)
        if self.mamba2_multipliers is not None and len(self.mamba2_multipliers) != 5:
            raise InputError("mamba2_multipliers must be five numbers: for z, x, B, C and Δ.")

    def build(self) -> Part:
        return Mamba2(self)

    def state_shapes(self, tokens: int) -> Shapes:
        channels, width, size = self.mamba_channels, self.mamba2_head_dim, self.mamba2_state_size
        convolved = channels + 2 * self.mamba2_groups * size
        return {"conv": (self.mamba_conv_kernel - 1, convolved), "scan": (channels // width, width, size)}

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        """Backward records the state at each chunk, and on a GPU its gradient too."""
        channels, selection = self.mamba_channels, 2 * self.mamba2_groups * self.mamba2_state_size
        kept, added = (self.hidden_size + 5 * channels + 2 * selection) * itemsize, (channels + selection) * itemsize
        state = channels * self.mamba2_state_size
        if on_cpu:  # its kernels copy half precision to float32
            return Activations(kept, added + state * 4 // 64 + (12 * channels if itemsize < 4 else 0))
        return Activations(kept + state * 4 // SPAN, added + 2 * state * itemsize // (128 // itemsize))


class Mamba2(Part):
    def __init__(self, spec: Mamba2Spec) -> None:
        super().__init__()
        channels, self.groups = spec.mamba_channels, spec.mamba2_groups
        self.heads = channels // spec.mamba2_head_dim
        self.dt_limits = spec.mamba2_dt_min, spec.mamba2_dt_max
        self.conv_sizes = [channels, *[self.groups * spec.mamba2_state_size] * 2]  # x, B and C
        self.sizes = [channels, sum(self.conv_sizes), self.heads]  # z, those three, and Δ
        self.in_proj = nn.Linear(spec.hidden_size, sum(self.sizes), bias=spec.mamba_bias)
        self.conv1d = CausalConv(sum(self.conv_sizes), spec.mamba_conv_kernel, bias=spec.mamba_conv_bias)
        self.dt_bias, self.A_log, self.D = (nn.Parameter(torch.empty(self.heads)) for _ in range(3))
        self.multipliers, self.gates_first = spec.mamba2_multipliers, spec.mamba2_norm == "after_gate"
        self.norm = None if spec.mamba2_norm == "none" else Norm(channels, spec.norm_eps, groups=self.groups)
        self.out_proj = projection(channels, spec.hidden_size, spec.mamba_bias, "output")

    def reset_parameters(self) -> None:
        init.copy_(self.A_log, uniform(self.A_log, 1, 16).log())
        init.copy_(self.dt_bias, step_bias(self.dt_bias))
        init.ones_(self.D)

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        if self.gates_first and is_cpu_step(hidden, context, state, self.conv1d.weight):
            return self._cpu_step(hidden, state)
        segments, (batch, length, _) = context.segments, hidden.shape
        z, mixed, dt = self._project(hidden).split_with_sizes(self.sizes, -1)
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
            from_zero = ssd(args._replace(state=None))[1]
            args = args._replace(state=context.split.initial_state(from_zero, log_decay, segments.starts, args.state))
        y, scan_state = ssd(args)
        return project(self._gate(y.flatten(2), z), self.out_proj)[0], {"conv": conv_state, "scan": scan_state}

    def _project(self, hidden: Tensor) -> Tensor:
        """z, x, B, C and Δ, side by side."""
        (projected,) = project(hidden, self.in_proj)
        if self.multipliers is None:
            return projected
        parts = projected.split_with_sizes([self.sizes[0], *self.conv_sizes, self.heads], -1)
        return torch.cat([part * multiplier for part, multiplier in zip(parts, self.multipliers)], -1)

    def _gate(self, y: Tensor, z: Tensor) -> Tensor:
        if self.norm is None:
            return y * F.silu(z)
        return self.norm(y, gate=z)[0] if self.gates_first else self.norm(y)[0].to(z.dtype) * F.silu(z)

    def _cpu_step(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:
        conv, norm, (least, most) = self.conv1d, self.norm, self.dt_limits
        assert norm is not None
        y, conv_state, scan_state = cpu_step.kernels().mamba2_step(
            self._project(hidden),
            (conv.weight, conv.bias, state["conv"]),
            (self.dt_bias, self.A_log, self.D, state["scan"]),
            norm.weight,
            (self.groups, float(least), float(math.inf if most is None else most), norm.eps),
        )
        return project(y, self.out_proj)[0], {"conv": conv_state, "scan": scan_state}
