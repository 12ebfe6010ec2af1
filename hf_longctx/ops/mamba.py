"""Each Mamba's scan, from its layer's own parameters. On a CPU, one decoded token takes a single fused kernel."""

import math
from typing import NamedTuple, Protocol

import torch.nn.functional as F
from torch import Tensor

from hf_longctx.ops.backend import is_cpu_step, step_kernels
from hf_longctx.ops.selective_scan.op import selective_scan
from hf_longctx.ops.selective_scan.reference import ScanArgs
from hf_longctx.ops.ssd.op import ssd
from hf_longctx.ops.ssd.reference import SSDArgs
from hf_longctx.ops.tensors import widen
from hf_longctx.segments import Segments


class Ranks(Protocol):
    """Ranks that each hold a stretch of the rows."""

    def initial_state(self, left: Tensor, log_decay: Tensor, starts: Tensor | None, earlier: Tensor | None) -> Tensor:
        """The state that enters this rank's stretch, from what every stretch adds to a state and how it decays one."""


class Mamba1Args(NamedTuple):
    x: Tensor  # (batch, length, channels), as are z and delta
    z: Tensor
    delta: Tensor  # before its softplus
    B: Tensor  # (batch, length, N), as is C
    C: Tensor
    A_log: Tensor  # (channels, N)
    D: Tensor  # (channels,)


class Mamba2Args(NamedTuple):
    mixed: Tensor  # (batch, length, channels + 2 · groups · N): x, B and C side by side
    dt: Tensor  # (batch, length, heads), before its bias and softplus
    dt_bias: Tensor  # (heads,), as are A_log and D
    A_log: Tensor
    D: Tensor
    channels: int
    groups: int
    dt_limits: tuple[float, float | None]


def mamba1_scan(a: Mamba1Args, state: Tensor | None, segments: Segments, ranks: Ranks | None) -> tuple[Tensor, Tensor]:
    """Return the gated output, like `a.x`, and the last state."""
    if state is not None and _is_plain_step(a.x, a.A_log, segments, ranks):
        return step_kernels().mamba1_step(*a, state)
    delta, A = a.delta, -widen(a.A_log).exp()
    if (padding := segments.padding()) is not None:
        delta = delta.masked_fill(padding[..., None], -1e4)  # a step of zero leaves the state as it is
    args = ScanArgs(a.x, delta, A, a.B.unsqueeze(2), a.C.unsqueeze(2), a.D, a.z, starts=segments.starts, softplus=True)
    if ranks is not None:
        log_decay = F.softplus(widen(delta)).sum(1)[..., None] * A
        state = ranks.initial_state(selective_scan(args)[1], log_decay, segments.starts, state)
    return selective_scan(args._replace(state=state))


def mamba2_scan(a: Mamba2Args, state: Tensor | None, segments: Segments, ranks: Ranks | None) -> tuple[Tensor, Tensor]:
    """Return the output, (batch, length, channels), and the last state."""
    least, most = a.dt_limits
    if state is not None and _is_plain_step(a.mixed, a.A_log, segments, ranks):
        settings = a.groups, float(least), float(math.inf if most is None else most)
        return step_kernels().mamba2_step(a.mixed, a.dt, a.dt_bias, a.A_log, a.D, settings, state)
    dt, A = F.softplus(widen(a.dt) + a.dt_bias), -widen(a.A_log).exp()
    if a.dt_limits != (0, None):
        dt = dt.clamp(least, most)
    if (padding := segments.padding()) is not None:
        dt = dt.masked_fill(padding[..., None], 0)  # a step of zero leaves the state as it is
    selection = (a.mixed.shape[2] - a.channels) // 2
    x, B, C = a.mixed.split_with_sizes([a.channels, selection, selection], -1)
    B, C = B.unflatten(2, (a.groups, -1)), C.unflatten(2, (a.groups, -1))
    args = SSDArgs(x.unflatten(2, (len(A), -1)), dt, A, B, C, a.D, None, segments.starts)
    if ranks is not None:
        log_decay = (dt.sum(1) * A)[..., None, None]
        state = ranks.initial_state(ssd(args)[1], log_decay, segments.starts, state)
    y, state = ssd(args._replace(state=state))
    return y.flatten(2), state


def _is_plain_step(x: Tensor, weight: Tensor, segments: Segments, ranks: Ranks | None) -> bool:
    """The fused kernels know neither padding nor document starts."""
    return is_cpu_step(x, weight) and segments.starts is None and segments.lengths is None and ranks is None
