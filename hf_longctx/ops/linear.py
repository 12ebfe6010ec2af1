"""Linear layers. On a CPU, those that are nothing but a matrix take a quicker product where one exists."""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn

from hf_longctx.ops import internals

WORTH_A_KERNEL = 1 << 17  # elements of the first weight. A smaller one costs less than the call.
_MOST_ROWS = 4  # for our kernel. With more, arithmetic sets the time, and torch is as quick.
_LEAST_ROWS = 16  # for oneDNN, which first lays the weight out anew


def project(x: Tensor, *layers: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """The outputs of up to three layers for x, which is (..., width).

    A layer that has an adapter or a hook, or is quantised or sharded, is called as the module that it is.
    """
    weights = plain_matrices(layers) if _needs_no_module(x) else None
    if weights is None or any(weight.dtype != x.dtype or weight.shape[1] != x.shape[-1] for weight in weights):
        return [layer(x) for layer in layers]
    if is_step(x) and x.shape[2] % 16 == 0:
        results = _kernel().products(x, weights)
    elif x.dtype == torch.float32:
        results = [product(x, weight) for weight in weights]
    else:
        return [layer(x) for layer in layers]
    return [y if (bias := layer.bias) is None else y.add_(bias) for y, layer in zip(results, cast(Any, layers))]


def product(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, for a caller that needs no gradient. The result may be written to `out`."""
    is_large = weight.numel() >= WORTH_A_KERNEL and x.numel() >= _LEAST_ROWS * x.shape[-1]
    if is_large and x.is_cpu and x.dtype == weight.dtype == torch.float32 and internals.onednn_is_quicker():
        return internals.onednn_linear(x, weight)
    return torch.matmul(x, weight.T, out=out)


def is_step(x: Tensor) -> bool:
    """Whether x is one token of a few rows, in a pass whose linear layers our CPU kernels may stand in for."""
    return _needs_no_module(x) and x.ndim == 3 and x.shape[1] == 1 and x.shape[0] <= _MOST_ROWS


def plain_matrices(layers: Sequence[Any]) -> list[Tensor] | None:
    """The layers' weights, if a product with them can stand in for all of the layers, and is worth it."""
    if not all(internals.is_plain(layer, nn.Linear) for layer in layers):
        return None
    weights = [internals.own_parameters(layer).get("weight") for layer in layers]
    suits = all(is_readable(weight, nn.Parameter) for weight in weights)
    return weights if suits and weights[0].numel() >= WORTH_A_KERNEL else None


def is_readable(x: Tensor, kind: type[Tensor]) -> bool:
    """Whether our kernels can read x as it lies. It must be of just this class."""
    return type(x) is kind and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) and x.is_contiguous()


def _needs_no_module(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return is_readable(x, Tensor)


@functools.cache
def _kernel() -> ModuleType:
    """It imports numba, so it loads on first use."""
    return importlib.import_module("hf_longctx.ops.cpu.products")
