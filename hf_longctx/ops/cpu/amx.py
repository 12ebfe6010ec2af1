"""Matrix products in bfloat16 on Intel's AMX, for kernels that run in float32 on other CPUs.

Each function here chooses by the type of its operand: uint16 holds bfloat16 and goes to AMX, and float32 does not.
AMX has eight tiles of 16 rows × 64 bytes. It reads a right operand with each two rows interleaved.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload

from hf_longctx.ops.cpu import maths, matrices
from hf_longctx.ops.cpu.arrays import Array
from hf_longctx.ops.cpu.maths import Vector, helper, inline
from hf_longctx.ops.cpu.simd import LANES, Intrinsic, Parts, fraction, ldexp, load, store, store_pairs

SIDE = 32  # every side of an operand is a multiple of this

_SHAPES = np.zeros(64, np.uint8)  # palette 1, then each tile's bytes in a row and its rows
_SHAPES[0], _SHAPES[16:32:2], _SHAPES[48:56] = 1, 64, 16


def _assembly(text: str) -> Any:
    """Make a function that runs the instructions, with its whole numbers as $0, $1 and so on."""

    @intrinsic
    def run(_: Context, *numbers: types.Type) -> Intrinsic:
        def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> None:
            values = [builder.extract_value(args[0], n) for n in range(len(numbers))]
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            builder.asm(kind, text, "r," * len(values) + "~{memory}", values, side_effect=True)

        return types.void(types.StarArgTuple.from_types(numbers)), lower

    return run


# Tiles 0 to 3 hold 32 × 32 sums. Operands are given as the addresses of their two halves, and their stride.
_configure = _assembly("ldtilecfg ($0)")
_release = _assembly("tilerelease")
_zero_sums = _assembly("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3")
_load_sums = _assembly(
    "tileloadd ($0,$2), %tmm0; tileloadd 64($0,$2), %tmm1; tileloadd ($1,$2), %tmm2; tileloadd 64($1,$2), %tmm3"
)
_store_sums = _assembly(
    "tilestored %tmm0, ($0,$2); tilestored %tmm1, 64($0,$2); tilestored %tmm2, ($1,$2); tilestored %tmm3, 64($1,$2)"
)
_add_products = _assembly(
    """
    tileloadd ($0,$2), %tmm4; tileloadd ($3,$5), %tmm6; tdpbf16ps %tmm6, %tmm4, %tmm0
    tileloadd ($4,$5), %tmm7; tdpbf16ps %tmm7, %tmm4, %tmm1
    tileloadd ($1,$2), %tmm5; tdpbf16ps %tmm6, %tmm5, %tmm2
    tdpbf16ps %tmm7, %tmm5, %tmm3
    """
)


@inline
def _address(x: Array, i: int, j: int) -> np.intp:
    return np.intp(x.ctypes.data) + i * x.strides[0] + j * x.strides[1]


@helper
def _matmul(out: Array, keep: float, a: Array, b: Array) -> None:
    for i in range(0, out.shape[0], SIDE):
        for j in range(0, out.shape[1], SIDE):
            upper, lower = _address(out, i, j), _address(out, i + 16, j)
            if keep:
                _load_sums(upper, lower, out.strides[0])
            else:
                _zero_sums()
            for m in range(0, len(b), SIDE):
                left, right = _address(b, m, 2 * j), _address(b, m, 2 * j + SIDE)
                _add_products(_address(a, i, m), _address(a, i + 16, m), a.strides[0], left, right, 2 * b.strides[0])
            _store_sums(upper, lower, out.strides[0])


def _by_type(position: int, single: Any, half: Any) -> Callable[..., Any]:
    """Make a function that compiles to one of two, by the type of the array at `position` among its arguments."""

    def function(*args: object) -> None:
        raise NotImplementedError("for compiled code only")

    @overload(function, jit_options={"forceinline": True, "_nrt": False}, strict=False)
    def choose(*args: types.Array) -> Callable[..., None]:
        chosen = half if args[position].dtype == types.uint16 else single
        return lambda *args: chosen(*args)

    return function


@inline
def put_plainly(b: Array, i: int, j: int, upper: Vector, lower: Vector) -> None:
    store(b, (i, j), LANES, upper)
    store(b, (i + 1, j), LANES, lower)


@inline
def _put_interleaved(b: Array, i: int, j: int, upper: Vector, lower: Vector) -> None:
    store_pairs(b, (i, 2 * j), upper, lower)


@inline
def _rough_exp2(x: Vector, like: Array) -> Vector:
    f = fraction(x)
    return ldexp(1.0 + f * (0.69328293 + f * (0.24221096 + f * 0.05500893)), x - f)


_nothing = inline(lambda like: None)

# A thread calls `start(operand)` before its first product, and `stop(operand)` after its last.
start = _by_type(0, _nothing, inline(lambda like: _configure(np.intp(_SHAPES.ctypes.data))))
stop = _by_type(0, _nothing, inline(lambda like: _release()))
# `matmul(out, keep, a, b)` is that of `matrices`, with `keep` either 0 or 1. `out` is float32.
matmul = _by_type(3, matrices.matmul, _matmul)
# `exp2(x, operand)` is as exact as the operand needs. For bfloat16 that is 1e-4, a twentieth of its rounding.
exp2 = _by_type(1, inline(lambda x, like: maths.exp2(x)), _rough_exp2)
# `put_rows(b, i, j, upper, lower)` stores a vector in each of the rows i and i + 1 of a right operand, for an even i.
put_rows = _by_type(0, put_plainly, _put_interleaved)


@helper
def lay_out(x: Array, b: Array) -> None:
    """Copy x into the right operand b, which is contiguous and has the same shape."""
    for i in range(0, len(x), 2):
        for j in range(0, x.shape[1], LANES):
            put_rows(b, i, j, load(x, (i, j), LANES), load(x, (i + 1, j), LANES))
