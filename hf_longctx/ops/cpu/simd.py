"""A vector type for numba: `LANES` float32 or complex64 numbers, with + − × ÷.

numba's own vectoriser gives up on strided rows and on loops that carry a state, so the kernels say what is a
vector. LLVM maps this type to the registers that the machine has. Scalars mix with vectors, and so do real and
complex ones, which lets one kernel serve both.
"""

import operator
from collections.abc import Callable, Iterable

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

binding.initialize_native_asmparser()  # for inline assembly
_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
HAS_AVX512 = "+avx512dq" in _FEATURES
HAS_AMX = HAS_AVX512 and "+amx-bf16" in _FEATURES and "+avx512bf16" in _FEATURES
LANES = 16 if HAS_AVX512 else 8

_FLOAT, _INT, _HALF = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_REAL = ir.VectorType(_FLOAT, LANES)
_WORDS, _HALVES = ir.VectorType(_INT, LANES), ir.VectorType(_HALF, LANES)
_IN_ALL_LANES = _REAL(None), _HALF(-1), _INT(4)  # how AVX-512's instructions end: no mask, and the usual rounding
Parts = list[ir.Value]  # the real part, then the imaginary one if there is one
Lowering = Callable[[BaseContext, ir.IRBuilder, Signature, Parts], ir.Value]
Intrinsic = tuple[Signature, Lowering]


class _VectorType(types.Type):
    def __init__(self, is_complex: bool) -> None:
        self.is_complex = is_complex
        super().__init__("complex_vector" if is_complex else "vector")


@register_model(_VectorType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: object, kind: _VectorType) -> None:
        super().__init__(manager, kind, ir.ArrayType(_REAL, 2) if kind.is_complex else _REAL)


def _vector_for(*kinds: types.Type) -> _VectorType:
    return _VectorType(any(isinstance(k, types.Complex) or getattr(k, "is_complex", False) for k in kinds))


def _shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Iterable[int]) -> ir.Value:
    lanes = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _splat(builder: ir.IRBuilder, scalar: ir.Value, count: int = LANES) -> ir.Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined), scalar, _INT(0))
    return _shuffle(builder, one, one, [0] * count)


def _split(context: BaseContext, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Parts:
    if isinstance(kind, _VectorType):
        return [builder.extract_value(value, i) for i in range(2)] if kind.is_complex else [value]
    if isinstance(kind, types.Complex):
        value = context.cast(builder, value, kind, types.complex64)
        return [_splat(builder, builder.extract_value(value, i)) for i in range(2)]
    return [_splat(builder, context.cast(builder, value, kind, types.float32))]


def _join(builder: ir.IRBuilder, parts: Parts) -> ir.Value:
    return parts[0] if len(parts) == 1 else cgutils.pack_array(builder, parts)


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value, **options: object) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


def _lowering(compute: Callable[..., Parts]) -> Lowering:
    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> ir.Value:
        operands = (_split(context, builder, *pair) for pair in zip(signature.args, args))
        return _join(builder, compute(builder, *operands))

    return lower


# Arithmetic. "contract" lets a product and a sum fuse; nothing is reordered, and NaN stays NaN.

_FUSE = {"flags": ("contract",)}


def _add(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    return [builder.fadd(x, y, **_FUSE) for x, y in zip(a, b)] + a[len(b) :] + b[len(a) :]


def _subtract(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    return _add(builder, a, [builder.fneg(part) for part in b])


def _multiply(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    products = [builder.fmul(x, y, **_FUSE) for x in a for y in b]
    if len(products) < 4:
        return products
    return [builder.fsub(products[0], products[3], **_FUSE), builder.fadd(products[1], products[2], **_FUSE)]


def _divide(builder: ir.IRBuilder, a: Parts, b: Parts) -> Parts:
    (divisor,) = b
    return [builder.fdiv(part, divisor) for part in a]


def _define_operator(name: str, compute: Callable[..., Parts]) -> None:
    def result(a: types.Type, b: types.Type) -> _VectorType | None:
        return _vector_for(a, b) if isinstance(a, _VectorType) or isinstance(b, _VectorType) else None

    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        type_callable(function)(lambda _: result)
        for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(function, *operands)(_lowering(compute))


for _name, _compute in {"add": _add, "sub": _subtract, "mul": _multiply, "truediv": _divide}.items():
    _define_operator(_name, _compute)


@intrinsic
def vector(_: Context, x: types.Type) -> Intrinsic:
    """A scalar in every lane."""
    return _vector_for(x)(x), _lowering(lambda builder, parts: parts)


@intrinsic
def real(_: Context, x: types.Type) -> Intrinsic:
    return _vector_for()(x), _lowering(lambda builder, parts: parts[:1])


@intrinsic
def imag(_: Context, x: types.Type) -> Intrinsic:
    return _vector_for()(x), _lowering(lambda builder, parts: parts[1:])


@intrinsic
def conj(_: Context, x: types.Type) -> Intrinsic:
    return _vector_for(x)(x), _lowering(lambda builder, parts: [parts[0], *map(builder.fneg, parts[1:])])


def _bound(comparison: str) -> Lowering:
    return _lowering(lambda builder, x, y: [builder.select(builder.fcmp_ordered(comparison, y[0], x[0]), y[0], x[0])])


@intrinsic
def at_least(_: Context, x: types.Type, bound: types.Type) -> Intrinsic:
    return _vector_for()(x, bound), _bound(">")


@intrinsic
def at_most(_: Context, x: types.Type, bound: types.Type) -> Intrinsic:
    return _vector_for()(x, bound), _bound("<")


@intrinsic
def low_bits_as_exponent(_: Context, x: types.Type) -> Intrinsic:
    """The float whose exponent field is the lowest 8 bits of x's own representation."""

    def compute(builder: ir.IRBuilder, parts: Parts) -> Parts:
        bits = builder.bitcast(parts[0], _WORDS)
        return [builder.bitcast(builder.shl(bits, _splat(builder, _INT(23))), _REAL)]

    return _vector_for()(x), _lowering(compute)


@intrinsic
def fraction(_: Context, x: types.Type) -> Intrinsic:
    """x less the nearest whole number, and 0 for an infinite x. It needs AVX-512."""

    def compute(builder: ir.IRBuilder, parts: Parts) -> Parts:
        return [_call(builder, "llvm.x86.avx512.mask.reduce.ps.512", _REAL, parts[0], _INT(8), *_IN_ALL_LANES)]

    return _vector_for()(x), _lowering(compute)


@intrinsic
def ldexp(_: Context, x: types.Type, exponent: types.Type) -> Intrinsic:
    """x times 2 to a whole power. It needs AVX-512."""

    def compute(builder: ir.IRBuilder, x: Parts, exponent: Parts) -> Parts:
        return [_call(builder, "llvm.x86.avx512.mask.scalef.ps.512", _REAL, x[0], exponent[0], *_IN_ALL_LANES)]

    return _vector_for()(x, exponent), _lowering(compute)


@intrinsic
def total(_: Context, x: types.Type) -> Intrinsic:
    """The sum of the lanes, as a scalar."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> ir.Value:
        name, parts = f"llvm.vector.reduce.fadd.v{LANES}f32", _split(context, builder, x, args[0])
        sums = [_call(builder, name, _FLOAT, _FLOAT(-0.0), part, fastmath=("reassoc",)) for part in parts]
        return cgutils.make_anonymous_struct(builder, sums) if x.is_complex else sums[0]

    return (types.complex64 if x.is_complex else types.float32)(x), lower


@intrinsic
def largest(_: Context, x: types.Type) -> Intrinsic:
    """The largest lane, as a scalar."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> ir.Value:
        return _call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", _FLOAT, args[0])

    return types.float32(x), lower


# Memory. An index is a tuple, is never checked, and does not wrap. A vector lies along the last axis, whose
# stride must be one element. `count` is the number of lanes in use; the others load as zero and are not stored.


def _address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> ir.Value:
    kind, index_kind = signature.args[:2]
    index = [
        context.cast(builder, *pair, types.intp) for pair in zip(cgutils.unpack_tuple(builder, args[1]), index_kind)
    ]
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, args[0]), index)


def _masked(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts
) -> tuple[ir.VectorType, ir.Value, ir.Value]:
    """The type of a vector as it lies in memory, its address and its mask."""
    width = 2 if isinstance(signature.args[0].dtype, types.Complex) else 1
    kind = ir.VectorType(_HALF if signature.args[0].dtype == types.uint16 else _FLOAT, LANES * width)
    lanes = ir.Constant(ir.VectorType(_INT, kind.count), [i // width for i in range(kind.count)])
    count = _splat(builder, context.cast(builder, args[2], signature.args[2], types.int32), kind.count)
    address = builder.bitcast(_address(context, builder, signature, args), kind.as_pointer())
    return kind, address, builder.icmp_signed("<", lanes, count)


@intrinsic
def load(_: Context, array: types.Array, index: types.Type, count: types.Type) -> Intrinsic:
    """Load a vector. An array of uint16 holds the bits of bfloat16, which are the upper half of a float32's."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> ir.Value:
        kind, address, mask = _masked(context, builder, signature, args)
        if kind.element == _HALF:
            bits = _call(builder, f"llvm.masked.load.v{LANES}i16.p0", kind, address, _INT(2), mask, kind(None))
            return builder.bitcast(builder.shl(builder.zext(bits, _WORDS), _splat(builder, _INT(16))), _REAL)
        value = _call(builder, f"llvm.masked.load.v{kind.count}f32.p0", kind, address, _INT(4), mask, kind(None))
        if kind.count == LANES:
            return value
        return _join(builder, [_shuffle(builder, value, value, range(i, kind.count, 2)) for i in range(2)])

    return _vector_for(array.dtype)(array, index, count), lower


def _as_bfloat16(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Round to the nearest, and a tie to even."""
    if HAS_AMX:
        return builder.asm(ir.FunctionType(_HALVES, [_REAL]), "vcvtneps2bf16 $1, $0", "=v,v", [x], side_effect=False)
    bits, sixteen = builder.bitcast(x, _WORDS), _splat(builder, _INT(16))
    is_odd = builder.and_(builder.lshr(bits, sixteen), _splat(builder, _INT(1)))
    rounded = builder.add(bits, builder.add(is_odd, _splat(builder, _INT(0x7FFF))))
    return builder.trunc(builder.lshr(rounded, sixteen), _HALVES)


@intrinsic
def store(_: Context, array: types.Array, index: types.Type, count: types.Type, x: types.Type) -> Intrinsic:
    """Store a vector. An array of uint16 gets the bits of bfloat16."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> None:
        kind, address, mask = _masked(context, builder, signature, args)
        value, imaginary, *_ = *_split(context, builder, x, args[3]), _REAL(None)
        if kind.element == _HALF:
            value = _as_bfloat16(builder, value)
        elif kind.count != LANES:
            value = _shuffle(builder, value, imaginary, (i // 2 + i % 2 * LANES for i in range(kind.count)))
        # Before AVX-512, a masked store is slow even with every lane on.
        with builder.if_else(builder.icmp_signed(">=", args[2], args[2].type(LANES)), likely=True) as (whole, part):
            with whole:
                builder.store(value, address, align=2)
            with part:
                name = f"llvm.masked.store.v{kind.count}{kind.element.intrinsic_name}.p0"
                _call(builder, name, ir.VoidType(), value, address, _INT(2), mask)

    return types.void(array, index, count, x), lower


@intrinsic
def store_pairs(_: Context, array: types.Array, index: types.Type, x: types.Type, y: types.Type) -> Intrinsic:
    """Store two whole vectors as bfloat16, with their lanes taking turns."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> None:
        first, second = (builder.add(builder.bitcast(v, _WORDS), _splat(builder, _INT(0x8000))) for v in args[2:])
        low, high = builder.lshr(first, _splat(builder, _INT(16))), builder.and_(second, _splat(builder, _INT(-65536)))
        address = builder.bitcast(_address(context, builder, signature, args), _WORDS.as_pointer())
        builder.store(builder.or_(low, high), address, align=2)

    return types.void(array, index, x, y), lower


@intrinsic
def transpose_square(_: Context, x: types.Array, corner: types.Type, out: types.Array) -> Intrinsic:
    """Copy `LANES` × `LANES` float32 numbers of a matrix to their place in its transpose."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> None:
        def row(kind: types.Array, array: ir.Value, i: ir.Value, j: ir.Value, n: int) -> ir.Value:
            index = cgutils.pack_array(builder, [builder.add(i, i.type(n)), j])
            address = _address(context, builder, types.void(kind, corner), [array, index])
            return builder.bitcast(address, _REAL.as_pointer())

        (i, j), half = cgutils.unpack_tuple(builder, args[1]), LANES // 2
        rows = [builder.load(row(x, args[0], i, j, n), align=4) for n in range(LANES)]
        zips = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
        for _ in range(half.bit_length()):  # each round moves one bit of the row's number into the column's
            rows = [_shuffle(builder, a, b, lanes) for a, b in zip(rows, rows[half:]) for lanes in zips]
        for n, value in enumerate(rows):
            builder.store(value, row(out, args[2], j, i, n), align=4)

    return types.void(x, corner, out), lower


@intrinsic
def item(_: Context, array: types.Array, index: types.Type) -> Intrinsic:
    """One element in every lane. Here the last axis may have any stride."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> ir.Value:
        scalar = builder.load(_address(context, builder, signature, args))
        return _join(builder, _split(context, builder, array.dtype, scalar))

    return _vector_for(array.dtype)(array, index), lower


@intrinsic
def prefetch(_: Context, array: types.Array, index: types.Type) -> Intrinsic:
    """Ask for a line of memory into the second-level cache. The index may lie outside the array."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> None:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))

    return types.void(array, index), lower


@intrinsic
def swap_float_mode(_: Context, mode: types.Type) -> Intrinsic:
    """Set x86's floating-point control register, and return what it held. Elsewhere this does nothing."""

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Parts) -> ir.Value:
        if not binding.get_process_triple().startswith("x86"):
            return args[0]
        old, new = cgutils.alloca_once(builder, _INT), cgutils.alloca_once_value(builder, args[0])
        _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(old, cgutils.voidptr_t))
        _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), builder.bitcast(new, cgutils.voidptr_t))
        return builder.load(old)

    return types.int32(types.int32), lower
