"""Between torch's tensors and the arrays that the kernels take."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.utils.dlpack import to_dlpack

Array = np.ndarray
_NATIVE = (torch.float32, torch.bool, torch.int64, torch.complex64, torch.uint16)  # the last for bfloat16's bits


class Arrays(Protocol):
    """An op's named tuple of arguments, with arrays in place of its tensors."""

    def __getattr__(self, name: str) -> Array: ...
    def __iter__(self) -> Iterator[Any]: ...  # settings are among them


def like(args: tuple[object, ...], *values: object) -> Arrays:
    """A named tuple of the same kind as `args`."""
    make: Callable[..., object] = type(args)
    return cast(Arrays, make(*values))


@functools.cache
def absent(ndim: int, dtype: DTypeLike = np.float32) -> Array:
    """Stands for an argument that was not given. A kernel tells by its size, so one compilation serves all forms."""
    return np.zeros((0,) * ndim, dtype)


class _Lent:
    """Lends a tensor's memory through DLPack. `Tensor.numpy` would fix its size, and FSDP frees by resizing."""

    def __init__(self, x: Tensor) -> None:
        self.x = x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x

    def __dlpack__(self, **_: object) -> Any:
        return to_dlpack(self.x)


def array(x: Tensor | None, ndim: int = 0, dtype: type = np.float32) -> Array:
    """Give `x` for reading, in single precision and with a last axis of stride one. It is copied only if need be."""
    if x is None:
        return absent(ndim, dtype)
    if x.dtype not in _NATIVE:
        x = x.to(torch.complex64 if x.is_complex() else torch.float32 if x.is_floating_point() else torch.int64)
    values = np.from_dlpack(_Lent(x))
    if values.strides[-1] != values.itemsize and values.shape[-1] > 1:
        return np.from_dlpack(_Lent(x.contiguous()))
    return values


def as_stored(x: Tensor) -> Array:
    """Like `array`, but bfloat16 is not widened. It is given as uint16."""
    return array(x.view(torch.uint16) if x.dtype == torch.bfloat16 else x)


def parameter_array(x: Tensor | None) -> Array:
    """Like `array`, but quicker, for a parameter that each decoding step reads. The result must not outlive `x`."""
    if x is None or x.dtype != torch.float32 or not (x.is_cpu and x.is_contiguous()):
        return array(x, 1)
    return _array_at(x.data_ptr(), x.shape, x.dtype)


def stored_parameter(x: Tensor) -> Array:
    """`parameter_array` for a contiguous tensor of float32, or of bfloat16, which is given as uint16."""
    return _array_at(x.data_ptr(), x.shape, x.dtype)


@functools.lru_cache(maxsize=4096)
def _array_at(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    """A view that owns no memory. It suits any tensor of this shape and type that lies there, now or later."""
    element = ctypes.c_uint16 if dtype == torch.bfloat16 else ctypes.c_float
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(element)), tuple(shape))


def step_array(x: Tensor) -> Array:
    """Like `array`, but quicker, for an activation or a state of a decoding step."""
    return x.numpy() if x.dtype == torch.float32 and not x.requires_grad and x.stride(-1) == 1 else array(x)


def empty(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    """Allocate an output. A large one begins at a cache line, and gets huge pages from NumPy. With the small pages
    that torch would take, first touching an output takes longer than computing it."""
    size = math.prod(shape)
    if size < 1 << 16:
        return np.empty(shape, dtype)
    memory = np.empty(size + 16, dtype)
    skip = -memory.ctypes.data % 64 // memory.itemsize
    return memory[skip : skip + size].reshape(shape)


def tensor(values: Array, dtype: torch.dtype | None = None) -> Tensor:
    x = torch.from_numpy(values)
    return x if dtype is None or dtype == x.dtype else x.to(dtype)


@functools.lru_cache(maxsize=256)
def spans(width: int, groups: int, batch: int, workers: int, step: int) -> Array:
    """(spans, 2): ranges that cover `width`, none across a group's edge, and enough to share evenly among workers.

    They are in order, equally many in each group, and cut at multiples of `step` from its beginning.
    """
    group = width // groups
    steps = -(-group // step)
    parts = min(steps, workers // math.gcd(workers, batch * groups))
    edges = [min(group, steps * part // parts * step) for part in range(parts + 1)]
    return np.array([(g + low, g + high) for g in range(0, width, group) for low, high in itertools.pairwise(edges)])
