"""SIMD vectors and raw memory for Numba, which has neither.

`Lanes` is a register of `LANES` float64 values, with the arithmetic and comparison operators.
An `Array` is the pair (address, XLA dtype code); reading widens to float64 and writing rounds.
Adding 0 to an int32 that was loaded widens it to the int64 that all other code uses.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

# Numba's own types for values in a kernel, which Python's type checkers cannot follow.
Lanes = Annotated[Any, "a register of float64"]
Mask = Annotated[Any, "a flag for each lane"]
Pointer = Annotated[Any, "to doubles, words or registers"]
Vectors = Annotated[Any, "a pointer to registers"]
Array = tuple[int, int]
# What emits LLVM code works with these.
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value

LANES = 8 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 4
F16, F32, F64, BF16 = 10, 11, 12, 16  # XLA's codes

DOUBLE, INT, INT32 = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
VECTOR = ir.VectorType(DOUBLE, LANES)
_INDICES = ir.VectorType(INT, LANES)(list(range(LANES)))
FUSED = ("contract",)

_jitable = functools.partial(register_jitable, _nrt=False, error_model="numpy")
jitable = _jitable(no_cfunc_wrapper=True)
inlined = _jitable(no_cfunc_wrapper=True, forceinline=True)


class Register(types.Type):
    def __init__(self, element: ir.Type) -> None:
        self.llvm = ir.VectorType(element, LANES)
        super().__init__(f"{LANES} x {element}")


@register_model(Register)
class RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: object, register: Register) -> None:
        super().__init__(manager, register, register.llvm)


lanes, mask = Register(DOUBLE), Register(ir.IntType(1))
doubles, vectors = types.CPointer(types.float64), types.CPointer(lanes)


def instruction(result: types.Type) -> Callable[[Callable], Callable]:
    """Make `emit(builder, *LLVM values)` callable from Numba code, returning type `result`."""

    def define(emit: Callable) -> Callable:
        def lower(context: BaseContext, builder: Builder, signature: object, args: tuple) -> Value:
            # These loops are vectorised by hand. LLVM's unrolling would only slow the compile.
            builder.function.attributes.add("optsize")
            value = emit(builder, *cgutils.unpack_tuple(builder, args[0]))
            return context.get_dummy_value() if value is None else value

        def typed(context: object, *args: types.Type) -> tuple:
            return result(types.StarArgTuple.from_types([types.unliteral(a) for a in args])), lower

        return intrinsic(typed)

    return define


def call(b: Builder, name: str, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [a.type for a in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def emit_splat(b: Builder, value: Value) -> Value:
    """A scalar in every lane; a vector as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, LANES)(None)
    first = b.insert_element(empty, value, INT32(0))
    return b.shuffle_vector(first, empty, ir.VectorType(INT32, LANES)([0] * LANES))


def _overload(op: Callable, accepts: Callable, emit: Callable, *kinds: tuple) -> None:
    type_callable(op)(lambda context: accepts)
    for left, right in kinds:
        lower_builtin(op, left, right)(lambda context, b, signature, args: emit(b, *args))


def _elementwise(op: Callable, result: Register, emit: Callable) -> None:
    pairs = [(lanes, lanes), (lanes, types.float64), (types.float64, lanes)]
    _overload(
        op,
        lambda x, y: result if (x, y) in pairs else None,
        lambda b, x, y: emit(b, emit_splat(b, x), emit_splat(b, y)),
        *pairs,
    )


for _name, _ops in {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub, operator.isub),
    "fmul": (operator.mul, operator.imul),
    "fdiv": (operator.truediv,),
}.items():
    for _op in _ops:
        _elementwise(_op, lanes, lambda b, x, y, name=_name: getattr(b, name)(x, y, flags=FUSED))
for _name, _op in {"<": operator.lt, ">": operator.gt, "==": operator.eq}.items():
    _elementwise(_op, mask, lambda b, x, y, name=_name: b.fcmp_ordered(name, x, y))
for _name, _op in {"and_": operator.and_, "or_": operator.or_}.items():
    _overload(
        _op,
        lambda x, y: mask if x == y == mask else None,
        lambda b, x, y, name=_name: getattr(b, name)(x, y),
        (mask, mask),
    )
_overload(
    operator.add,
    lambda x, y: x if isinstance(x, types.CPointer) and isinstance(y, types.Integer) else None,
    lambda b, x, y: b.gep(x, [y]),
    (types.CPointer, types.Integer),
)


def _unary(name: str) -> Callable:
    return instruction(lanes)(lambda b, x: call(b, f"llvm.{name}.v{LANES}f64", VECTOR, x))


def _pointer_to(element: types.Type, llvm: ir.Type) -> Callable:
    def convert(b: Builder, x: Value) -> Value:
        return (b.inttoptr if x.type == INT else b.bitcast)(x, llvm.as_pointer())

    return instruction(types.CPointer(element))(convert)


def _fold(b: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for level in range(LANES.bit_length() - 1):
        partner = ir.VectorType(INT32, LANES)([i ^ (LANES >> level + 1) for i in range(LANES)])
        x = combine(x, b.shuffle_vector(x, x, partner))
    return b.extract_element(x, INT32(0))


def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _bits(b: Builder, flags: Value) -> Value:
    return b.zext(b.bitcast(flags, ir.IntType(LANES)), INT)


sqrt, absolute = _unary("sqrt"), _unary("fabs")
splat = instruction(lanes)(emit_splat)
where = instruction(lanes)(
    lambda b, flags, x, y: b.select(flags, emit_splat(b, x), emit_splat(b, y))
)
maximum = instruction(lanes)(_larger)
total = instruction(types.float64)(lambda b, x: _fold(b, x, b.fadd))
largest = instruction(types.float64)(lambda b, x: _fold(b, x, lambda u, v: _larger(b, u, v)))
product = instruction(types.float64)(lambda b, x: _fold(b, x, b.fmul))
lane = instruction(types.float64)(lambda b, x, i: b.extract_element(x, i))
bits = instruction(types.int64)(_bits)
count_set = instruction(types.int64)(lambda b, flags: b.ctpop(_bits(b, flags)))
first_set = instruction(types.int64)(lambda b, flags: b.cttz(_bits(b, flags), cgutils.false_bit))
as_doubles, as_vectors = _pointer_to(types.float64, DOUBLE), _pointer_to(lanes, VECTOR)
as_words, as_ints = _pointer_to(types.int64, INT), _pointer_to(types.int32, INT32)
as_bytes = _pointer_to(types.int8, ir.IntType(8))


@instruction(types.int64)
def word(b: Builder, address: Value, offset: Value) -> Value:
    return b.load(b.inttoptr(b.add(address, offset), INT.as_pointer()))


@instruction(lanes)
def mantissa(b: Builder, x: Value) -> Value:
    """x / 2^exponent(x), in [1, 2), for positive normal x."""
    fraction = b.and_(b.bitcast(x, _INDICES.type), emit_splat(b, INT(2**52 - 1)))
    return b.bitcast(b.or_(fraction, emit_splat(b, INT(1023 << 52))), VECTOR)


@instruction(lanes)
def exponent(b: Builder, x: Value) -> Value:
    biased = b.lshr(b.bitcast(x, _INDICES.type), emit_splat(b, INT(52)))
    return b.sitofp(b.sub(biased, emit_splat(b, INT(1023))), VECTOR)


@instruction(lanes)
def load(b: Builder, pointer: Value) -> Value:
    return b.load(b.bitcast(pointer, VECTOR.as_pointer()), align=8)


@instruction(types.void)
def store(b: Builder, pointer: Value, value: Value) -> None:
    b.store(emit_splat(b, value), b.bitcast(pointer, VECTOR.as_pointer()), align=8)


def emit_transpose(b: Builder, rows: list[Value]) -> list[Value]:
    # Swap ever larger blocks across the diagonal. Each such shuffle is one instruction everywhere.
    for size in (1 << level for level in range(LANES.bit_length() - 1)):
        upper = [LANES + j - size if j & size else j for j in range(LANES)]
        picks = [ir.VectorType(INT32, LANES)([j + shift for j in upper]) for shift in (0, size)]
        rows = [
            b.shuffle_vector(rows[i & ~size], rows[i | size], picks[bool(i & size)])
            for i in range(LANES)
        ]
    return rows


@instruction(types.void)
def transpose(b: Builder, block: Value) -> None:
    """Transpose the square of `LANES` registers at `block`."""
    places = [b.gep(block, [INT(i)]) for i in range(LANES)]
    for row, place in zip(emit_transpose(b, [b.load(at) for at in places]), places, strict=True):
        b.store(row, place)


@instruction(types.void)
def store_sequence(b: Builder, pointer: Value, start: Value) -> None:
    values = b.add(emit_splat(b, start), _INDICES)
    b.store(values, b.bitcast(pointer, values.type.as_pointer()), align=8)


_STORED = {F32: ("f32", ir.FloatType()), F64: ("f64", DOUBLE), F16: ("i16", ir.IntType(16))}
_STORED[BF16] = _STORED[F16]


def _by_dtype(
    b: Builder, array: Value, index: Value, codes: Iterable[int], emit: Callable[..., Value]
) -> None:
    """Branch on the dtype at run time, so that one compiled kernel serves them all."""
    address, dtype = cgutils.unpack_tuple(b, array)
    code, *others = codes

    def this_dtype() -> None:
        emit(code, b.gep(b.inttoptr(address, _STORED[code][1].as_pointer()), [index]))

    if not others:
        return this_dtype()
    with b.if_else(b.icmp_signed("==", dtype, INT(code)), likely=True) as (then, otherwise):
        with then:
            this_dtype()
        with otherwise:
            _by_dtype(b, array, index, others, emit)


def _widen(b: Builder, value: Value, code: int) -> Value:
    def like(element: ir.Type) -> ir.Type:
        return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element

    def constant(number: float, element: ir.Type = INT32) -> Value:
        return ir.Constant(like(element), number)

    single = like(ir.FloatType())
    if code == BF16:
        value = b.bitcast(b.shl(b.zext(value, like(INT32)), constant(16)), single)
    elif code == F16:  # by its bits, as not every CPU has an instruction for it
        whole = b.sext(value, like(INT32))
        size = b.and_(whole, constant(0x7FFF))
        special = b.icmp_signed(">=", size, constant(0x7C00))
        bias = b.select(special, constant(224 << 23), constant(112 << 23))
        subnormal = b.fmul(b.sitofp(size, single), constant(2.0**-24, ir.FloatType()))
        tiny, normal = (
            b.icmp_signed("<", size, constant(0x400)),
            b.add(b.shl(size, constant(13)), bias),
        )
        size = b.select(tiny, b.bitcast(subnormal, like(INT32)), normal)
        value = b.bitcast(b.or_(size, b.and_(whole, constant(-(2**31)))), single)
    return b.fpext(value, like(DOUBLE))


def _leading(b: Builder, count: Value) -> Value:
    return b.icmp_signed("<", _INDICES, emit_splat(b, count))


leading = instruction(mask)(_leading)


def _by_count(
    b: Builder, count: Value, whole: Callable[[], None], part: Callable[[], None]
) -> None:
    """Masked access is slow on AVX2 and missing on NEON, so whole registers avoid it."""
    with b.if_else(b.icmp_signed(">=", count, INT(LANES)), likely=True) as (then, otherwise):
        with then:
            whole()
        with otherwise:
            part()


@instruction(lanes)
def read(b: Builder, array: Value, index: Value, count: Value) -> Value:
    """Up to `count` elements from `index` on, then zeros. Memory past them is not touched."""
    result = cgutils.alloca_once(b, VECTOR)

    def emit(code: int, pointer: Value) -> None:
        name, element = _STORED[code]
        kind = ir.VectorType(element, LANES)

        def whole() -> None:
            b.store(_widen(b, b.load(b.bitcast(pointer, kind.as_pointer()), align=1), code), result)

        def part() -> None:
            arguments = pointer, INT32(1), _leading(b, count), kind(None)
            values = call(b, f"llvm.masked.load.v{LANES}{name}.p0", kind, *arguments)
            b.store(_widen(b, values, code), result)

        _by_count(b, count, whole, part)

    _by_dtype(b, array, index, _STORED, emit)
    return b.load(result)


@instruction(types.float64)
def read_one(b: Builder, array: Value, index: Value) -> Value:
    result = cgutils.alloca_once(b, DOUBLE)
    _by_dtype(b, array, index, _STORED, lambda c, at: b.store(_widen(b, b.load(at), c), result))
    return b.load(result)


@instruction(types.void)
def write(b: Builder, array: Value, index: Value, count: Value, value: Value) -> None:
    """Store up to `count` lanes in a float32 or float64 array."""

    def emit(code: int, pointer: Value) -> None:
        name, element = _STORED[code]
        rounded = b.fptrunc(value, ir.VectorType(element, LANES))

        def whole() -> None:
            b.store(rounded, b.bitcast(pointer, rounded.type.as_pointer()), align=1)

        def part() -> None:
            arguments = rounded, pointer, INT32(1), _leading(b, count)
            call(b, f"llvm.masked.store.v{LANES}{name}.p0", ir.VoidType(), *arguments)

        _by_count(b, count, whole, part)

    _by_dtype(b, array, index, (F32, F64), emit)


def _address(b: Builder, array: Value, index: Value) -> Value:
    address, dtype = cgutils.unpack_tuple(b, array)
    size = INT(2)
    for code, width in ((F32, 4), (F64, 8)):
        size = b.select(b.icmp_signed("==", dtype, INT(code)), INT(width), size)
    return b.add(address, b.mul(index, size))


@instruction(types.UniTuple(types.int64, 2))
def as_array(b: Builder, pointer: Value) -> Value:
    return cgutils.pack_array(b, [b.ptrtoint(pointer, INT), INT(F64)])


@instruction(types.UniTuple(types.int64, 2))
def skip(b: Builder, array: Value, index: Value) -> Value:
    """The array that starts at `index`."""
    return b.insert_value(array, _address(b, array, index), 0)


@instruction(types.void)
def prefetch(b: Builder, array: Value, index: Value) -> None:
    pointer = b.inttoptr(_address(b, array, index), cgutils.voidptr_t)
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(2), INT32(1))


@instruction(types.int64)
def padded(b: Builder, count: Value) -> Value:
    """`count` rounded up to whole registers."""
    return b.and_(b.add(count, INT(LANES - 1)), INT(-LANES))


@instruction(doubles)
def allocate(b: Builder, count: Value) -> Value:
    """Scratch for `count` doubles on a cache line boundary, or null if there is no memory."""
    block = call(b, "malloc", cgutils.voidptr_t, b.add(b.mul(count, INT(8)), INT(192)))
    start = b.and_(b.add(b.ptrtoint(block, INT), INT(64)), INT(-64))
    is_found = cgutils.is_not_null(b, block)
    with b.if_then(is_found):  # `release` finds the block's address before the scratch
        b.store(block, b.inttoptr(b.sub(start, INT(8)), block.type.as_pointer()))
    return b.inttoptr(b.select(is_found, start, INT(0)), DOUBLE.as_pointer())


is_null = instruction(types.boolean)(cgutils.is_null)


@instruction(types.void)
def release(b: Builder, scratch: Value) -> None:
    header = b.gep(b.bitcast(scratch, cgutils.voidptr_t.as_pointer()), [INT(-1)])
    call(b, "free", ir.VoidType(), b.load(header))
