"""Tensors as the kernels see them. Any stride works, offsets are 64-bit, and an index past the end is masked."""

from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# Inside a kernel: a scalar, a tile, None or a tuple of them. Triton evaluates annotations, and acts on narrower ones.
Value: TypeAlias = tl.tensor


class View(NamedTuple):
    pointer: Any
    shape: Any
    strides: Any


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Tensors arrive as `View`s, inside named tuples too. A complex one gains a last axis for its two parts."""
    first = args[0][0] if isinstance(args[0], tuple) else args[0]
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](*map(_describe, args), enable_fp_fusion=True, **constants)


def _describe(arg: Any) -> Any:
    if isinstance(arg, Tensor):
        x = torch.view_as_real(arg.resolve_conj()) if arg.is_complex() else arg
        return View(x, tuple(x.shape), x.stride())
    return type(arg)(*map(_describe, arg)) if isinstance(arg, tuple) else arg


def block(size: int, most: int, least: int = 16) -> int:
    """The side of a tile. `tl.dot` needs 16 or more."""
    return max(least, min(most, triton.next_power_of_2(size)))


def in_groups(x: Tensor | None, axis: int, groups: int) -> Any:
    """With groups as an axis of their own, no tile lies across two of them."""
    return None if x is None else x.unflatten(axis, (groups, -1))


@triton.jit
def program(AXIS: tl.constexpr) -> Value:
    return tl.program_id(AXIS).to(tl.int64)


@triton.jit
def _locate(x: Value, index: Value, mask: Value) -> Value:
    pointers = x.pointer
    for axis in tl.static_range(len(index)):
        position = tl.cast(index[axis], tl.int64)
        pointers = pointers + position * x.strides[axis]
        mask = tl.where(position < x.shape[axis], mask, False)
    return pointers, mask


@triton.jit
def load(x: Value, index: Value, mask: Value = True) -> Value:
    """In float32, and zero where masked. The caller masks negative positions."""
    pointers, inside = _locate(x, index, mask)
    return tl.load(pointers, inside, other=0).to(tl.float32)


@triton.jit
def store(x: Value, index: Value, value: Value, mask: Value = True) -> None:
    pointers, inside = _locate(x, index, mask)
    tl.store(pointers, value.to(x.pointer.dtype.element_ty), inside)


@triton.jit
def starts_at(starts: Value, b: Value, t: Value) -> Value:
    """1 where a document starts, else 0."""
    return (t * 0 if starts is None else load(starts, (b, t), t >= 0)).to(tl.int32)
