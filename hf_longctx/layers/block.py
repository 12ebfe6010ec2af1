"""One layer: a mixer, a feed-forward part or both, each normalised first and added to the residual stream."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.layers import fused, tiles
from hf_longctx.layers.contract import Context, FeedForwardSpec, MixerSpec, State, scaled
from hf_longctx.layers.experts import ExpertsSpec
from hf_longctx.layers.mixers.attention import AttentionSpec
from hf_longctx.layers.mixers.delta import DeltaSpec
from hf_longctx.layers.mixers.mamba1 import Mamba1Spec
from hf_longctx.layers.mixers.mamba2 import Mamba2Spec
from hf_longctx.layers.mixers.no_mixer import NoMixerSpec
from hf_longctx.layers.mixers.parallel import ParallelSpec
from hf_longctx.layers.mixers.short_conv import ShortConvSpec
from hf_longctx.layers.mlp import MLPSpec
from hf_longctx.layers.norm import Norm
from hf_longctx.messages import InputError
from hf_longctx.ops.linear import is_step

# By their names in a config's `mixers`.
MIXERS: dict[str, type[MixerSpec]] = {
    "attention": AttentionSpec,
    "mamba1": Mamba1Spec,
    "mamba2": Mamba2Spec,
    "deltanet": DeltaSpec,
    "short_conv": ShortConvSpec,
    "parallel": ParallelSpec,
    "none": NoMixerSpec,
}
# By the config field that turns each on. If a config sets several of these fields, the last one decides.
FEED_FORWARDS: dict[str, type[FeedForwardSpec]] = {"intermediate_size": MLPSpec, "num_experts": ExpertsSpec}


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer: MixerSpec
    feed_forward: FeedForwardSpec | None
    hidden_size: int
    norm_type: str
    norm_eps: float
    residual_multiplier: float

    def __post_init__(self) -> None:
        if isinstance(self.mixer, NoMixerSpec) and self.feed_forward is None:
            raise InputError("A layer whose mixer is 'none' needs an MLP or experts.")

    def build_norm(self) -> Norm:
        kind = self.norm_type
        return Norm(self.hidden_size, self.norm_eps, center=kind == "layer", offset=kind == "offset_rms")


class Block(GradientCheckpointingLayer):
    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.multiplier, self.feed_forward = spec.residual_multiplier, spec.feed_forward
        mixer = spec.mixer.build()
        self.mixes = mixer is not None
        if mixer is not None:
            self.mixer_norm, self.mixer = spec.build_norm(), mixer
        if spec.feed_forward is not None:
            self.mlp_norm, self.mlp = spec.build_norm(), spec.feed_forward.build()

    def forward(self, residual: Tensor, context: Context, state: State) -> tuple[Tensor, State, Tensor | None]:
        """Returns the residual stream, the mixer's new state and the feed-forward part's routing."""
        branch = None  # the mixer's, while it has not been added yet
        fuses = self.multiplier == 1 and is_step(residual)
        if (
            fuses
            and self.mixes
            and (done := fused.attention_half(residual, self.mixer_norm, self.mixer, context, state))
        ):
            residual, state = done
        elif self.mixes:
            branch, state = self.mixer(self.mixer_norm(residual)[0], context.to(residual.device), state)
            branch = scaled(branch, self.multiplier)
        if self.feed_forward is None:
            return residual if branch is None else residual + branch, state, None
        if fuses and (total := fused.mlp_half(residual, branch, self.mlp_norm, self.mlp)) is not None:
            return total, state, None
        if tokens := self._tile_tokens(self.feed_forward, residual if branch is None else branch):
            parameters = [*self.mlp_norm.parameters(), *self.mlp.parameters()]
            residual, branch = residual if branch is None else residual + branch, None
            return tiles.add_in_tiles(self._mlp_branch, residual, parameters, tokens), state, None
        hidden, residual = self.mlp_norm(residual) if branch is None else self.mlp_norm(branch, residual)
        branch, routing = self.mlp(hidden)
        return residual + scaled(branch, self.multiplier), state, routing

    def _tile_tokens(self, part: FeedForwardSpec, x: Tensor) -> int | None:
        """How many tokens the feed-forward part takes at a time, or None if it takes them all."""
        saves_memory = self.gradient_checkpointing or not torch.is_grad_enabled()
        if not saves_memory or part.routes or torch.compiler.is_compiling() or x.shape[1] == 1:
            return None
        tokens = tiles.tile_tokens(x, part.activations(x.itemsize, x.is_cpu).kept)
        return tokens if tokens < x.shape[1] else None

    def _mlp_branch(self, residual: Tensor) -> Tensor:
        return scaled(self.mlp(self.mlp_norm(residual)[0])[0], self.multiplier)
