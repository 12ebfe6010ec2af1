"""The MLP, with a gate or without one."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from transformers.activations import ACT2FN

from hf_longctx.layers.contract import FeedForwardSpec, Part, scaled
from hf_longctx.layers.cost import Activations
from hf_longctx.layers.init import projection
from hf_longctx.messages import InputError, unknown
from hf_longctx.ops.linear import project


@dataclass(frozen=True, kw_only=True)
class MLPSpec(FeedForwardSpec):
    term = "MLP"
    intermediate_size: int
    hidden_act: str
    mlp_bias: bool
    mlp_gated: bool
    mlp_multipliers: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.hidden_act not in ACT2FN:
            raise unknown("hidden_act", self.hidden_act, ACT2FN)
        if self.mlp_multipliers is not None and len(self.mlp_multipliers) != 2:
            raise InputError("mlp_multipliers must be two numbers: for the activation's input, and for the output.")

    def build(self) -> Part:
        return MLP(self)

    def activations(self, itemsize: int, on_cpu: bool) -> Activations:
        inner = self.intermediate_size * itemsize
        return Activations((4 if self.mlp_gated else 3) * inner, 2 * inner)

    def weights(self) -> int:
        return (3 if self.mlp_gated else 2) * self.hidden_size * self.intermediate_size


class MLP(Part):
    def __init__(self, spec: MLPSpec) -> None:
        super().__init__()
        width, size, bias = spec.hidden_size, spec.intermediate_size, spec.mlp_bias
        self.gate_proj = nn.Linear(width, size, bias=bias) if spec.mlp_gated else None
        self.up_proj = nn.Linear(width, size, bias=bias)
        self.down_proj = projection(size, width, bias, "output")
        self.activation = ACT2FN[spec.hidden_act]
        multipliers: Sequence[float] = spec.mlp_multipliers or (1, 1)
        self.inner_multiplier, self.multiplier = multipliers

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        if self.gate_proj is None:
            inner = self.activation(scaled(project(hidden, self.up_proj)[0], self.inner_multiplier))
        else:
            gate, inner = project(hidden, self.gate_proj, self.up_proj)
            gate = self.activation(scaled(gate, self.inner_multiplier))
            inner = gate * inner
        return scaled(project(inner, self.down_proj)[0], self.multiplier), None
