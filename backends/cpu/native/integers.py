"""A vector of 32-bit words for kernels, whose bits may also be read as bytes. Numbers broadcast to it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import intrinsic, lower_cast, register_model

from dataflow_rt.backends.cpu.host import BYTE_LANES, LANES
from dataflow_rt.backends.cpu.native.simd import (
    I64,
    INT_VECTOR,
    VECTOR,
    Registers,
    RegistersModel,
    define_arithmetic,
    emit_either,
    emit_splat,
    shuffled,
    vector,
)
from dataflow_rt.native.pointers import I32, call_llvm, emitting

Words: TypeAlias = Any

I8, I16 = ir.IntType(8), ir.IntType(16)
BYTES, HALVES, PAIRS = (ir.VectorType(kind, 32 * LANES // kind.width) for kind in (I8, I16, I64))
_NARROW = ir.VectorType(I8, LANES)


class WordsType(Registers):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Integer) else None


register_model(WordsType)(RegistersModel)
words = WordsType("words", INT_VECTOR)


@lower_cast(types.Integer, WordsType)
def _broadcast(context: Any, builder: Any, source: Any, _: Any, value: Any) -> Any:
    return emit_splat(builder, context.cast(builder, value, source, types.int32))


def repeated(kind: Any, value: int) -> Any:
    return kind([value] * kind.count)


def emit_pairwise(builder: Any, name: str, a: Any, b: Any) -> Any:
    return call_llvm(builder, f"llvm.{name}.v{a.type.count}{a.type.element}", a.type, a, b)


def _emit_access(
    builder: Any, kind: Any, count: Any, whole: Callable[[], Any], part: Callable[[Any], Any]
) -> Any:
    """Touch `count` elements of a vector, or all of them if it is more."""

    def masked() -> Any:
        bits = builder.sub(builder.shl(I64(1), count), I64(1))
        bits = bits if kind.count == 64 else builder.trunc(bits, ir.IntType(kind.count))
        return part(builder.bitcast(bits, ir.VectorType(ir.IntType(1), kind.count)))

    return emit_either(builder, builder.icmp_signed(">=", count, I64(kind.count)), whole, masked, likely=True)


def _emit_load(builder: Any, kind: Any, pointer: Any, count: Any) -> Any:
    address, name = builder.bitcast(pointer, kind.as_pointer()), f"llvm.masked.load.v{kind.count}i8.p0"
    return _emit_access(
        builder,
        kind,
        count,
        lambda: builder.load(address, align=1),
        lambda mask: call_llvm(builder, name, kind, address, I32(1), mask, kind(None)),
    )


@intrinsic
def load_words(_: Any, pointer: Any) -> Any:
    return emitting(words(pointer), lambda b, p: b.load(b.bitcast(p, INT_VECTOR.as_pointer()), align=1))


@intrinsic
def store_words(_: Any, pointer: Any, value: Any) -> Any:
    def emit(builder: Any, pointer: Any, value: Any) -> None:
        builder.store(value, builder.bitcast(pointer, INT_VECTOR.as_pointer()), align=1)

    return emitting(types.void(pointer, words), emit)


@intrinsic
def load_bytes(_: Any, pointer: Any, count: Any) -> Any:
    """`count` bytes, or a whole vector if it is more. The rest are zero, and not touched in memory."""
    return emitting(
        words(pointer, types.int64), lambda b, p, n: b.bitcast(_emit_load(b, BYTES, p, n), INT_VECTOR)
    )


def _emit_store(builder: Any, pointer: Any, value: Any, count: Any) -> None:
    address, name = (
        builder.bitcast(pointer, value.type.as_pointer()),
        f"llvm.masked.store.v{value.type.count}i8.p0",
    )
    _emit_access(
        builder,
        value.type,
        count,
        lambda: builder.store(value, address, align=1),
        lambda mask: call_llvm(builder, name, ir.VoidType(), value, address, I32(1), mask),
    )


@intrinsic
def store_bytes(_: Any, pointer: Any, value: Any, count: Any) -> Any:
    return emitting(
        types.void(pointer, words, types.int64), lambda b, p, x, n: _emit_store(b, p, b.bitcast(x, BYTES), n)
    )


@intrinsic
def store_narrowed(_: Any, pointer: Any, value: Any, count: Any) -> Any:
    """The lowest byte of each word, and as many as `count` allows."""
    return emitting(
        types.void(pointer, words, types.int64), lambda b, p, x, n: _emit_store(b, p, b.trunc(x, _NARROW), n)
    )


@intrinsic
def load_widened(_: Any, pointer: Any, count: Any) -> Any:
    """An unsigned byte for each word, and as many as `count` allows."""
    return emitting(
        words(pointer, types.int64), lambda b, p, n: b.zext(_emit_load(b, _NARROW, p, n), INT_VECTOR)
    )


@intrinsic
def splat_word(_: Any, number: Any) -> Any:
    return emitting(words(words), lambda builder, x: x)


@intrinsic
def splat_byte(_: Any, number: Any) -> Any:
    def emit(builder: Any, number: Any) -> Any:
        return builder.bitcast(emit_splat(builder, builder.trunc(number, I8), BYTE_LANES), INT_VECTOR)

    return emitting(words(types.int64), emit)


def _pairwise(name: str, kind: Any) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        result = emit_pairwise(builder, name, builder.bitcast(a, kind), builder.bitcast(b, kind))
        return builder.bitcast(result, INT_VECTOR)

    return intrinsic(lambda _, a, b: emitting(words(words, words), emit))


lesser, greater = _pairwise("smin", INT_VECTOR), _pairwise("smax", INT_VECTOR)
lesser_bytes, greater_bytes = _pairwise("umin", BYTES), _pairwise("umax", BYTES)


@intrinsic
def greatest(_: Any, x: Any) -> Any:
    name = f"llvm.vector.reduce.smax.v{LANES}i32"
    return emitting(types.int32(words), lambda builder, x: call_llvm(builder, name, I32, x))


@intrinsic
def any_set(_: Any, x: Any) -> Any:
    bits = ir.IntType(32 * LANES)
    return emitting(types.boolean(words), lambda b, x: b.icmp_unsigned("!=", b.bitcast(x, bits), bits(0)))


@intrinsic
def lane_numbers(_: Any) -> Any:
    return emitting(words(), lambda builder: INT_VECTOR(list(range(LANES))))


@intrinsic
def to_floats(_: Any, x: Any) -> Any:
    return emitting(vector(words), lambda builder, x: builder.sitofp(x, VECTOR))


@intrinsic
def truncated(_: Any, x: Any) -> Any:
    """For floats within the range of a word."""
    return emitting(words(vector), lambda builder, x: builder.fptosi(x, INT_VECTOR))


@intrinsic
def float_bits(_: Any, x: Any) -> Any:
    return emitting(words(vector), lambda builder, x: builder.bitcast(x, INT_VECTOR))


@intrinsic
def bits_as_floats(_: Any, x: Any) -> Any:
    return emitting(vector(words), lambda builder, x: builder.bitcast(x, VECTOR))


def _high_product(shift: int) -> Any:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        def products(a: Any, b: Any) -> Any:
            width = repeated(PAIRS, 32)
            a, b = (builder.ashr(builder.shl(builder.bitcast(x, PAIRS), width), width) for x in (a, b))
            rounded = builder.add(builder.mul(a, b), repeated(PAIRS, 2**30))
            return builder.bitcast(builder.shl(rounded, repeated(PAIRS, 32 - shift)), INT_VECTOR)

        odd = [shuffled(builder, x, x, [lane | 1 for lane in range(LANES)]) for x in (a, b)]
        return shuffled(
            builder, products(a, b), products(*odd), [(n | 1) + n % 2 * LANES for n in range(LANES)]
        )

    return intrinsic(lambda _, a, b: emitting(words(words, words), emit))


# (a * b + 2**30) >> 31, and the same >> 32, which takes fewer instructions.
high_product, halved_high_product = _high_product(31), _high_product(32)


@intrinsic
def times_double(_: Any, x: Any, low_bits: Any, high_bits: Any) -> Any:
    """x times a float64 that comes in halves, with ties away from zero, and limited to 16 bits."""
    doubles = ir.VectorType(ir.DoubleType(), LANES)

    def emit(builder: Any, x: Any, low_bits: Any, high_bits: Any) -> Any:
        bits = shuffled(builder, low_bits, high_bits, [n // 2 + n % 2 * LANES for n in range(2 * LANES)])
        product = builder.fmul(builder.sitofp(x, doubles), builder.bitcast(bits, doubles))
        for name, limit in ("minnum", 2**15), ("maxnum", -(2**15)):
            product = call_llvm(
                builder, f"llvm.{name}.v{LANES}f64", doubles, product, repeated(doubles, limit)
            )
        return builder.fptosi(call_llvm(builder, f"llvm.round.v{LANES}f64", doubles, product), INT_VECTOR)

    return emitting(words(words, words, words), emit)


define_arithmetic(words, "add", operator.add, operator.iadd)
define_arithmetic(words, "sub", operator.sub, operator.isub)
define_arithmetic(words, "mul", operator.mul)
define_arithmetic(words, "and_", operator.and_)
define_arithmetic(words, "or_", operator.or_)
define_arithmetic(words, "xor", operator.xor)
define_arithmetic(words, "shl", operator.lshift)
define_arithmetic(words, "ashr", operator.rshift)
