"""Mamba-2 in the form that it is trained in, where the channels of a head share most of their weights.

Each head is a moving average of one attention head's values, and passes it through that layer's output projection.
What is left to learn is how the averages are weighted. Those are so few numbers that they settle on little text, and
hold on other text. `untied` writes them out as the stock mixer, which computes the same.
"""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_longctx.layers.contract import Context, State
from hf_longctx.layers.mixers.attention import Attention
from hf_longctx.layers.mixers.mamba2 import Mamba2, Mamba2Spec
from hf_longctx.ops.add_norm.op import add_norm
from hf_longctx.ops.add_norm.reference import NormArgs
from hf_longctx.ops.causal_conv.op import causal_conv
from hf_longctx.ops.causal_conv.reference import ConvArgs
from hf_longctx.ops.mamba import Mamba2Args, mamba2_scan

FEATURES = 32  # of B and of C that are used. More learn no better.
# Attention is linear in its values, and so is this mixer while they are small: SiLU halves them, and the norm divides
# them by little more than the root of its epsilon.
_CONVOLVED = 0.04  # the size of a value where it meets SiLU
_NORMED = 0.1  # the size of an average after the norm's division
# The learning rate's factors. Adam moves each number about equally, and those of a long row add up.
SPEEDS = {"gates": 0.07, "salience": 0.07, "matching": 0.02, "log_rates": 2.0, "offsets": 0.3, "steady": 0.3}


class TiedMamba(nn.Module):
    """It reads whole rows, and keeps no state between calls."""

    sources: Tensor
    may_mix: Tensor
    output_size: Tensor

    def __init__(self, spec: Mamba2Spec, attention: Attention) -> None:
        super().__init__()
        self.spec = spec
        width, size, taps = spec.hidden_size, spec.mamba2_head_dim, spec.mamba_conv_kernel
        heads = spec.mamba_channels // size
        self.step_size = 2 * _NORMED / _CONVOLVED * spec.norm_eps**0.5  # Δ where a state decays by 1/e

        # Attention's output has slices as wide as a head here. With grouped queries, several hold the same values.
        slices = torch.arange(attention.v_proj.out_features // size).view(-1, attention.head_dim // size)
        slices = slices.repeat_interleave(attention.query_heads // len(slices), 0).flatten()
        self.stands_for = torch.arange(heads) % len(slices)
        self.register_buffer("sources", slices[self.stands_for], persistent=False)
        self.register_buffer("may_mix", slices[:, None] == self.sources, persistent=False)
        self.register_buffer("output_size", torch.ones(()), persistent=False)

        self.values = nn.Linear(width, attention.v_proj.out_features, bias=False)
        self.gates = nn.Parameter(torch.zeros(heads, width))  # give z
        self.salience = nn.Parameter(torch.zeros(heads, width))  # gives Δ
        self.matching = nn.Parameter(torch.zeros(2 * FEATURES, width))  # gives B and C
        self.taps = nn.Parameter(torch.zeros(heads, taps))
        self.offsets = nn.Parameter(torch.zeros(heads, size))
        self.matching_taps = nn.Parameter(torch.zeros(2 * FEATURES))  # on the present token alone
        self.matching_offsets = nn.Parameter(torch.zeros(2 * FEATURES))
        self.log_rates = nn.Parameter(torch.zeros(heads))  # of decay, at a token of usual salience
        self.skips = nn.Parameter(torch.zeros(heads))  # give D
        self.mix = nn.Parameter(torch.zeros(len(slices), heads))
        self.output = nn.Linear(attention.o_proj.in_features, width, bias=False)
        # Servers take no bias on the output. The last head is nearly constant, so its mean times this is one.
        self.steady = nn.Parameter(torch.zeros(width))

    def forward(self, hidden: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        heads, size = self.offsets.shape
        rows = torch.cat([self.gates, self.salience, self.matching])
        z, dt, matching = F.linear(hidden, rows).split_with_sizes([heads, heads, 2 * FEATURES], -1)
        x = self.values(hidden).unflatten(-1, (-1, size)).index_select(-2, self.sources).flatten(-2)

        segments = context.segments
        mixed, _ = causal_conv(ConvArgs(torch.cat([x, matching], -1), *self._convolution(), starts=segments.starts))
        y, _ = mamba2_scan(Mamba2Args(mixed, dt, *self._scan(), heads * size, 1, (0, None)), None, segments, None)
        gate = z[..., None].expand(*z.shape, size).flatten(-2)
        y, _ = add_norm(NormArgs(y, self._norm_weight(), gate=gate, eps=self.spec.norm_eps))

        y = y.unflatten(-1, (heads, size))
        attended = self.output(((self.mix * self.may_mix) @ y).flatten(-2))
        return attended + y[..., -1, :].mean(-1, keepdim=True) * (self.output_size * self.steady), {}

    @torch.no_grad()
    def untied(self) -> Mamba2:
        """The stock mixer that computes what this one does."""
        mixer = cast(Mamba2, self.spec.build()).to(self.gates.device)
        heads, size = self.offsets.shape

        def widened(rows: Tensor) -> Tensor:
            """The rows of x, B and C, with zeros for the features that are not used."""
            x, B, C = rows.split_with_sizes([heads * size, FEATURES, FEATURES])
            unused = rows.new_zeros(self.spec.mamba2_state_size - FEATURES, *rows.shape[1:])
            return torch.cat([x, B, unused, C, unused])

        values = self.values.weight.unflatten(0, (-1, size))[self.sources].flatten(0, 1)
        inputs = [self.gates.repeat_interleave(size, 0), widened(torch.cat([values, self.matching])), self.salience]
        output = torch.einsum("wsp,sh->whp", self.output.weight.unflatten(1, (-1, size)), self.mix * self.may_mix)
        output[:, -1] += self.output_size * self.steady[:, None] / size
        taps, offsets = self._convolution()
        weights = {
            "in_proj.weight": torch.cat(inputs),
            "conv1d.weight": widened(taps)[:, None],
            "conv1d.bias": widened(offsets),
            "norm.weight": self._norm_weight(),
            "out_proj.weight": output.flatten(1),
        }
        mixer.load_state_dict(weights | dict(zip(("dt_bias", "A_log", "D"), self._scan())))
        return mixer

    def _convolution(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, for x, B and C."""
        taps = _CONVOLVED * self.taps.repeat_interleave(self.offsets.shape[1], 0)
        matching_taps = F.pad(self.matching_taps[:, None], (taps.shape[1] - 1, 0))
        return torch.cat([taps, matching_taps]), torch.cat([_CONVOLVED * self.offsets.flatten(), self.matching_offsets])

    def _scan(self) -> tuple[Tensor, Tensor, Tensor]:
        """dt_bias, A_log and D. Δ is small, so softplus is the exponential, as in attention's softmax."""
        log_step = math.log(self.step_size)
        return self.log_rates + log_step, torch.full_like(self.log_rates, -log_step), self.step_size * self.skips

    def _norm_weight(self) -> Tensor:
        return self.offsets.new_full((self.offsets.numel(),), 1 / _NORMED)
