"""One layer: a mixer and an optional MLP, each normalised first and added to the residual stream."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.layers.attention import Attention
from hf_longctx.layers.contract import Context, State, cpu_steps
from hf_longctx.layers.mamba1 import Mamba1
from hf_longctx.layers.mamba2 import Mamba2
from hf_longctx.layers.mlp import GatedMLP
from hf_longctx.layers.norm import Norm

if TYPE_CHECKING:
    from hf_longctx.models.config import BackboneConfig

MIXERS: dict[str, Any] = {"attention": Attention, "mamba1": Mamba1, "mamba2": Mamba2}


def stream_norm(config: "BackboneConfig") -> Norm:
    return Norm(config.hidden_size, config.norm_eps, center=config.norm_type == "layer")


class Block(GradientCheckpointingLayer):
    def __init__(self, config: "BackboneConfig", layer_idx: int) -> None:
        super().__init__()
        self.multiplier = config.residual_multiplier
        self.mixer_norm = stream_norm(config)
        self.mixer = MIXERS[config.mixers[layer_idx]](config, layer_idx)
        self.mlp = None
        if config.has_mlp(layer_idx):
            self.mlp_norm = stream_norm(config)
            self.mlp = GatedMLP(config)

    def forward(self, residual: Tensor, context: Context, state: State) -> tuple[Tensor, State]:
        norm, context = self.mixer_norm, context.to(residual.device)
        if not norm.center and context.is_cpu_step(state, weight := norm.weight):
            hidden = cpu_steps().norm_step(residual, weight, norm.eps)
        else:
            hidden = norm(residual)[0]
        branch, state = self.mixer(hidden, context, state)
        if self.mlp is not None:
            hidden, residual = self.mlp_norm(self._scale(branch), residual)
            branch = self.mlp(hidden)
        return residual + self._scale(branch), state

    def _scale(self, branch: Tensor) -> Tensor:
        return branch if self.multiplier == 1 else branch * self.multiplier
