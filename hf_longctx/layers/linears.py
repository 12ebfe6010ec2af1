"""Applies linear layers. On a CPU, a decoding step takes our kernel for those that are nothing but a matrix."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor, nn

from hf_longctx.ops.internals import is_plain_linear

WORTH_A_KERNEL = 1 << 17  # elements of the first weight. A smaller one costs less than the call.
_MOST_ROWS = 4  # with more, arithmetic sets the time, and torch is as quick


def project(x: Tensor, *layers: nn.Linear) -> list[Tensor]:
    """The outputs of up to three layers for x, which is (batch, length, width).

    A layer that has an adapter or a hook, or is quantised or sharded, is called as the module that it is.
    """
    if (weights := _matrices(x, layers)) is None:
        return [layer(x) for layer in layers]
    results = _kernel().products(x, weights)
    return [y if (bias := layer.bias) is None else y.add_(bias) for y, layer in zip(results, layers)]


def _matrices(x: Tensor, layers: tuple[nn.Linear, ...]) -> list[Tensor] | None:
    """The layers' weights, if the kernel can stand in for all of them."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or x.ndim != 3 or x.shape[1] != 1:
        return None
    width = x.shape[2]
    if not _is_plain(x, Tensor) or x.shape[0] > _MOST_ROWS or width % 16 or torch.is_autocast_enabled("cpu"):
        return None
    if not all(map(is_plain_linear, layers)):
        return None
    weights: list[Tensor] = [layer.weight for layer in layers]
    suits = all(_is_plain(weight, nn.Parameter) and weight.shape[1] == width for weight in weights)
    return weights if suits and weights[0].numel() >= WORTH_A_KERNEL else None


def _is_plain(x: Tensor, kind: type) -> bool:
    return type(x) is kind and x.is_cpu and x.dtype == torch.float32 and x.is_contiguous()


@functools.cache
def _kernel() -> ModuleType:
    """It imports numba, so it loads on first use."""
    return importlib.import_module("hf_longctx.ops.cpu.products")
