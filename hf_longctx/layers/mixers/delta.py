"""The Gated DeltaNet mixer (Yang, Kautz and Hatamizadeh, 2024), as Qwen3-Next and Qwen3.5 have it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from hf_longctx.layers.contract import Context, MixerSpec, Part, Shapes, State, check_positive
from hf_longctx.layers.cost import Activations, Step
from hf_longctx.layers.init import projection, step_bias, uniform
from hf_longctx.layers.mixers.conv import CausalConv
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError
from hf_longctx.ops.delta_rule.op import delta_rule
from hf_longctx.ops.delta_rule.reference import DeltaArgs
from hf_longctx.ops.linear import project
from hf_longctx.ops.tensors import widen
from hf_longctx.parallel.split import Split


@dataclass(frozen=True, kw_only=True)
class DeltaSpec(MixerSpec):
    title, term = "Gated DeltaNet", "DeltaNet projections"
    undecayed = ("A_log",)
    float32_states = ("scan",)
    norm_eps: float
    delta_key_heads: int
    delta_value_heads: int
    delta_key_dim: int
    delta_value_dim: int
    delta_conv_kernel: int
    delta_fused_projections: bool

    def __post_init__(self) -> None:
        check_positive(self, "delta_key_heads", "delta_value_heads", "delta_key_dim", "delta_value_dim")
        check_positive(self, "delta_conv_kernel")
        if self.delta_value_heads % self.delta_key_heads:
            raise InputError("delta_key_heads must divide delta_value_heads.")

    @property
    def sizes(self) -> list[int]:
        """The widths of q, k and v."""
        keys = self.delta_key_heads * self.delta_key_dim
        return [keys, keys, self.delta_value_heads * self.delta_value_dim]

    def build(self) -> Part:
        return GatedDeltaNet(self)

    def state_shapes(self, tokens: int) -> Shapes:
        scan = self.delta_value_heads, self.delta_key_dim, self.delta_value_dim
        return {"conv": (self.delta_conv_kernel - 1, sum(self.sizes)), "scan": scan}

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        """q, k and v are kept before and after the convolution, and five tensors like v around the gated norm."""
        convolved, values = sum(self.sizes), self.sizes[2]
        kept = self.hidden_size + (3 if self.delta_fused_projections else 2) * convolved + 5 * values
        return Activations(kept * itemsize, convolved * (itemsize + (8 if on_cpu and itemsize < 4 else 0)))

    def work(self, length: int) -> Step:
        """The rule reads each element of its state twice, and updates it."""
        return Step.per_token("scan", "scan", length, self.sizes[2], 3 * self.delta_key_dim * self.sizes[2])

    def halo(self) -> int:
        return self.delta_conv_kernel


class GatedDeltaNet(Part):
    def __init__(self, spec: DeltaSpec) -> None:
        super().__init__()
        self.sizes, self.groups, self.heads = spec.sizes, spec.delta_key_heads, spec.delta_value_heads
        self.is_fused, width, convolved = spec.delta_fused_projections, spec.hidden_size, sum(spec.sizes)
        if self.is_fused:
            self.in_proj_qkvz = nn.Linear(width, convolved + self.sizes[2], bias=False)
            self.in_proj_ba = nn.Linear(width, 2 * self.heads, bias=False)
        else:
            self.in_proj_qkv = nn.Linear(width, convolved, bias=False)
            self.in_proj_z = nn.Linear(width, self.sizes[2], bias=False)
            self.in_proj_b, self.in_proj_a = (nn.Linear(width, self.heads, bias=False) for _ in range(2))
        self.conv1d = CausalConv(convolved, spec.delta_conv_kernel, bias=False)
        self.dt_bias, self.A_log = (nn.Parameter(torch.empty(self.heads)) for _ in range(2))
        self.norm = Norm(spec.delta_value_dim, spec.norm_eps)
        self.out_proj = projection(self.sizes[2], width, False, "output")

    def reset_parameters(self) -> None:
        init.copy_(self.A_log, uniform(self.A_log, 1, 16).log())
        init.copy_(self.dt_bias, step_bias(self.dt_bias))

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        segments, (mixed, z, b, a) = context.segments, self._project(hidden)
        mixed, conv_state = self.conv1d(mixed, context, state.get("conv"))
        q, k, v = mixed.split_with_sizes(self.sizes, -1)
        g, beta = -widen(self.A_log).exp() * F.softplus(widen(a) + self.dt_bias), b.sigmoid()
        if (padding := segments.padding()) is not None:  # with no decay and no update, the state stays as it is
            g, beta = g.masked_fill(padding[..., None], 0), beta.masked_fill(padding[..., None], 0)
        q, k, v = q.unflatten(2, (self.groups, -1)), k.unflatten(2, (self.groups, -1)), v.unflatten(2, (self.heads, -1))
        args = DeltaArgs(v, q, k, g, beta, state.get("scan"), segments.starts)
        y, scan_state = delta_rule(args) if context.split is None else _by_heads(args, context.split)
        y = self.norm(y.flatten(1, 2))[0].view(z.shape).to(z.dtype) * F.silu(z)
        return project(y, self.out_proj)[0], {"conv": conv_state, "scan": scan_state}

    def _project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """q, k and v side by side, the gate z, and what β and the decay come from."""
        if not self.is_fused:
            mixed, z = project(hidden, self.in_proj_qkv, self.in_proj_z)
            return mixed, z, self.in_proj_b(hidden), self.in_proj_a(hidden)
        # A fused projection gives all that belongs to the first key head, then all of the second, and so on.
        shares = [size // self.groups for size in (*self.sizes, self.sizes[2])]
        qkvz, ba = (t.unflatten(2, (self.groups, -1)) for t in project(hidden, self.in_proj_qkvz, self.in_proj_ba))
        q, k, v, z, b, a = (t.flatten(2) for t in (*qkvz.split(shares, -1), *ba.chunk(2, -1)))
        return torch.cat([q, k, v], -1), z, b, a


def _by_heads(a: DeltaArgs, split: Split) -> tuple[Tensor, Tensor]:
    """Run whole rows for a share of the heads. A stretch's effect on the state is a matrix, too dear to pass on."""
    per_head, q, k = split.by_heads(torch.cat([widen(a.v), a.g[..., None], widen(a.beta)[..., None]], -1), a.q, a.k)
    v, g, beta = per_head[..., :-2].to(a.v.dtype), per_head[..., -2], per_head[..., -1]
    y, state = delta_rule(DeltaArgs(v, q, k, g, beta, a.state, split.whole.starts))
    return split.by_tokens(y, a.v.shape[2]), state
