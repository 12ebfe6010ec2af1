"""Runs the MLPs of a stock class on a tile of a long row at a time, so that their wide activations stay small."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from hf_longctx.layers import tiles
from hf_longctx.models.memory.heap import release_freed_memory
from hf_longctx.models.stock.subclass import subclass

# Tiles cost one more pass of the MLP, so a row stays whole until it fills this many. More would round the sum of
# their gradients too often.
TILES = 8


class TiledMLP(nn.Module):
    """Stands before a stock MLP's class."""

    gradient_checkpointing = False  # transformers sets this wherever it finds it

    def forward(self, *args: Tensor, **kwargs: Any) -> Any:
        whole = super().forward
        saves_memory = self.gradient_checkpointing or not torch.is_grad_enabled()
        if not saves_memory or kwargs or args[0].shape[-2] < TILES or torch.compiler.is_compiling():
            return whole(*args, **kwargs)
        (x,) = args
        if not is_worth_tiling(inner_width(self), x.shape[:-1].numel(), x.itemsize, x.is_cpu):
            return whole(x)

        def run(tile: Tensor) -> Tensor:
            if tile.is_cpu:
                release_freed_memory()
            return whole(tile)

        each = partial(checkpoint, run, use_reentrant=False) if torch.is_grad_enabled() else run
        return torch.cat([each(tile) for tile in x.chunk(TILES, -2)], -2)


def is_worth_tiling(width: int, tokens: int, itemsize: int, on_cpu: bool) -> bool:
    """Whether an MLP's activations would fill all tiles. Each inner number is kept twice: as it is, and activated."""
    return 2 * width * tokens * itemsize > TILES * (tiles.CPU_TILE_BYTES if on_cpu else tiles.TILE_BYTES)


def dense_mlps(layer: nn.Module) -> Iterator[nn.Module]:
    """A layer's MLPs that take only the tokens' states and have no experts. transformers ends their names in MLP."""
    for module in layer.modules():
        kind = getattr(module, "stock_class", type(module))
        is_named_so = kind.__name__.endswith("MLP") and len(inspect.signature(kind.forward).parameters) == 2
        if is_named_so and inner_width(module) and not any("expert" in name for name, _ in module.named_modules()):
            yield module


def inner_width(mlp: nn.Module) -> int:
    """The outputs of all linear layers but the last, which is the narrowest."""
    return sum(sorted(filter(None, (getattr(module, "out_features", 0) for module in mlp.children())))[1:])


def tile_mlps(model: nn.Module) -> None:
    for layer in (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)):
        for mlp in dense_mlps(layer):
            if not isinstance(mlp, TiledMLP):
                mlp.__class__ = subclass(type(mlp), (TiledMLP, type(mlp)), _members)


def _members(_: type) -> dict[str, object]:
    return {}
