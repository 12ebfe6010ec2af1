"""Functions of vectors, accurate to a few units in the last place of float32, and scratch space for them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

from hf_longctx.ops.cpu.arrays import Array
from hf_longctx.ops.cpu.simd import (
    HAS_AVX512,
    LANES,
    at_least,
    at_most,
    fraction,
    imag,
    ldexp,
    load,
    low_bits_as_exponent,
    real,
    store,
)

Vector = Any  # the type of `simd.py`, which only numba's compiler knows
_INTERNAL = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# For kernels to call. Without reference counts, which threads would fight over in every inner loop.
helper = njit(_nrt=False, **_INTERNAL)
allocating = njit(**_INTERNAL)  # the same for a function that makes arrays
inline = njit(_nrt=False, forceinline=True, **_INTERNAL)

LOG2E = math.log2(math.e)
_ROUND = 1.5 * 2**23  # adding this rounds to a whole number, which then sits in the lowest bits


def exp2(x: Vector) -> Vector:
    raise NotImplementedError("for compiled code only")


@overload(exp2, jit_options={"forceinline": True}, strict=False)
def _choose_exp2(x: types.Type) -> Callable[[Vector], Vector]:
    return _complex_exp2.py_func if x.is_complex else _real_exp2.py_func


@inline
def _near_one(f: Vector) -> Vector:
    """2^f to within 1e-7, for f in ±½."""
    return 1.0 + f * (0.693147 + f * (0.24022242 + f * (0.055507336 + f * (0.009671513 + f * 0.0013264727))))


@inline
def _exp2_on_avx512(x: Vector) -> Vector:
    f = fraction(x)
    return ldexp(_near_one(f), x - f)


@inline
def _exp2_by_bits(x: Vector) -> Vector:
    x = at_most(at_least(x, -127.0), 127.0)  # −127 gives exactly 0
    rounded = x + (_ROUND + 127)
    return _near_one(x - (rounded - (_ROUND + 127))) * low_bits_as_exponent(rounded)


_real_exp2 = _exp2_on_avx512 if HAS_AVX512 else _exp2_by_bits


@inline
def _complex_exp2(x: Vector) -> Vector:
    turns = imag(x) * (math.log(2) / math.tau)
    angle = (turns - ((turns + _ROUND) - _ROUND)) * (math.tau / 4)  # a quarter of it, so at most π/4
    a2 = angle * angle
    sin = angle * (1.0 + a2 * (-1 / 6 + a2 * (1 / 120 + a2 * (-1 / 5040 + a2 * (1 / 362880)))))
    less_one = a2 * (-1 / 2 + a2 * (1 / 24 + a2 * (-1 / 720 + a2 * (1 / 40320)))) + sin * 1j
    less_one = less_one * (2.0 + less_one)  # squaring 1 + z in this form keeps small angles exact
    return _real_exp2(real(x)) * (1.0 + less_one * (2.0 + less_one))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2E))


@inline
def silu(x: Vector) -> Vector:
    return x / (1.0 + exp2(x * -LOG2E))


@inline
def silu_and_slope(x: Vector) -> tuple[Vector, Vector]:
    s = sigmoid(x)
    return x * s, s * (1.0 + x * (1.0 - s))


@inline
def softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e), where e = exp(−|x|) and log(1 + e) = 2·atanh(e / (2 + e))."""
    e = exp2(at_most(x, 0.0 - x) * LOG2E)
    s = e / (2.0 + e)
    s2 = s * s
    series = 2.0 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7 + s2 * (2 / 9 + s2 * (2 / 11 + s2 * (2 / 13))))))
    return at_least(x, 0.0) + s * series


@allocating
def scratch(rows: int, columns: int, like: Array) -> Array:
    """Zeros that begin at a cache line."""
    memory = np.zeros(rows * columns + 16, like.dtype)
    skip = (-np.int64(memory.ctypes.data) % 64) // like.itemsize
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@inline
def get(vectors: Array, row: int) -> Vector:
    """Load a row of scratch space that is one vector wide."""
    return load(vectors, (0, row * LANES), LANES)


@inline
def put(vectors: Array, row: int, x: Vector) -> None:
    store(vectors, (0, row * LANES), LANES, x)


@inline
def add_to(array: Array, index: tuple[int, ...], count: int, x: Vector) -> None:
    store(array, index, count, load(array, index, count) + x)
