"""One layer: a mixer and an optional MLP, each normalised first and added to the residual stream."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.layers import tiles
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
        self.multiplier, self.mlp_width = config.residual_multiplier, config.intermediate_size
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
        if self.mlp is None:
            return residual + self._scale(branch), state
        tokens = tiles.tile_tokens(branch, 4 * self.mlp_width * branch.itemsize)
        lean = self.gradient_checkpointing or not torch.is_grad_enabled()
        if lean and not torch.compiler.is_compiling() and tokens < branch.shape[1]:
            parameters = [*self.mlp_norm.parameters(), *self.mlp.parameters()]
            residual, branch = residual + self._scale(branch), None
            return tiles.add_in_tiles(self._mlp_branch, residual, parameters, tokens), state
        hidden, residual = self.mlp_norm(self._scale(branch), residual)
        return residual + self._scale(self.mlp(hidden)), state

    def _mlp_branch(self, residual: Tensor) -> Tensor:
        assert self.mlp is not None
        return self._scale(self.mlp(self.mlp_norm(residual)[0]))

    def _scale(self, branch: Tensor) -> Tensor:
        return branch if self.multiplier == 1 else branch * self.multiplier
