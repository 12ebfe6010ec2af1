"""Multiplies, transposes and copies matrices that are small enough for a core's own caches."""

from hf_longctx.ops.cpu.arrays import Array
from hf_longctx.ops.cpu.maths import Vector, helper, inline
from hf_longctx.ops.cpu.simd import HAS_AVX512, LANES, item, load, store, transpose_square, vector

_WIDE = 4 if HAS_AVX512 else 3  # vectors. The registers hold four rows of so many sums, beside their factors.
Row = tuple[Vector, Vector, Vector, Vector]


@helper
def matmul(out: Array, keep: float, a: Array, b: Array) -> None:
    """out ← keep·out + a @ b, where `out` has rows in fours and columns in pairs of vectors. `a` may be a transpose."""
    j = 0
    while j < out.shape[1]:
        left = (out.shape[1] - j) // LANES
        is_wide = left == _WIDE or left >= _WIDE + 2  # a single vector must not be left over
        for i in range(0, len(out), 4):
            if is_wide:
                _multiply(out, i, j, _WIDE, keep, a, b)
            else:
                _multiply(out, i, j, 2, keep, a, b)
        j += LANES * (_WIDE if is_wide else 2)


@inline
def _multiply(out: Array, i: int, j: int, vectors: int, keep: float, a: Array, b: Array) -> None:
    """Compute four rows of so many vectors. The compiler drops all work on the vectors that are not stored."""
    r0 = r1 = r2 = r3 = vector(0.0), vector(0.0), vector(0.0), vector(0.0)
    for m in range(len(b)):
        first, second = load(b, (m, j), LANES), load(b, (m, j + LANES), LANES)
        row = first, second, load(b, (m, j + 2 * LANES), LANES), load(b, (m, j + 3 * LANES), LANES)
        r0, r1 = _plus(r0, item(a, (i, m)), row), _plus(r1, item(a, (i + 1, m)), row)
        r2, r3 = _plus(r2, item(a, (i + 2, m)), row), _plus(r3, item(a, (i + 3, m)), row)
    _finish(out, i, j, vectors, keep, r0)
    _finish(out, i + 1, j, vectors, keep, r1)
    _finish(out, i + 2, j, vectors, keep, r2)
    _finish(out, i + 3, j, vectors, keep, r3)


@inline
def _plus(sums: Row, factor: Vector, row: Row) -> Row:
    return sums[0] + factor * row[0], sums[1] + factor * row[1], sums[2] + factor * row[2], sums[3] + factor * row[3]


@inline
def _finish(out: Array, i: int, j: int, vectors: int, keep: float, sums: Row) -> None:
    for n in range(vectors):
        at = i, j + n * LANES
        store(out, at, LANES, sums[n] + keep * load(out, at, LANES) if keep else sums[n])  # 0 · NaN would be NaN


@helper
def transpose(x: Array, out: Array) -> None:
    """out ← xᵀ, in float32."""
    rows, columns = x.shape[0] // LANES * LANES, x.shape[1] // LANES * LANES  # of whole squares
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            transpose_square(x, (i, j), out)
    for i in range(len(x)):
        for j in range(columns if i < rows else 0, x.shape[1]):
            out[j, i] = x[i, j]


@helper
def copy(x: Array, out: Array) -> None:
    """Copy x to the corner of `out`, which is whole vectors wide, and zero the rest. Either may be bfloat16."""
    for i in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            store(out, (i, j), LANES, load(x, (i, j), x.shape[1] - j if i < len(x) else 0))
