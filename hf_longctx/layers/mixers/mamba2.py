"""The Mamba-2 mixer (Dao and Gu, 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from hf_longctx.layers.contract import Context, Part, Shapes, State, check_positive
from hf_longctx.layers.cost import Activations
from hf_longctx.layers.init import projection, step_bias, uniform
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.layers.mixers.mamba import MambaSpec
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError, unknown
from hf_longctx.ops.linear import project
from hf_longctx.ops.mamba import Mamba2Args, mamba2_scan
from hf_longctx.ops.ssd.op import SPAN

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
        z, mixed, dt = self._project(hidden).split_with_sizes(self.sizes, -1)
        mixed, conv_state = self.conv1d(mixed, context, state.get("conv"))
        args = Mamba2Args(mixed, dt, self.dt_bias, self.A_log, self.D, self.sizes[0], self.groups, self.dt_limits)
        y, scan_state = mamba2_scan(args, state.get("scan"), context.segments, context.split)
        return project(self._gate(y, z), self.out_proj)[0], {"conv": conv_state, "scan": scan_state}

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
