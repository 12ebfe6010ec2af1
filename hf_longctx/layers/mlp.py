"""The gated MLP."""

from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers.activations import ACT2FN

from hf_longctx.layers.contract import output_projection

if TYPE_CHECKING:
    from hf_longctx.models.config import BackboneConfig


class GatedMLP(nn.Module):
    def __init__(self, config: "BackboneConfig") -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = output_projection(config.intermediate_size, config.hidden_size, config.mlp_bias)
        self.activation = ACT2FN[config.hidden_act]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(hidden)) * self.up_proj(hidden))
