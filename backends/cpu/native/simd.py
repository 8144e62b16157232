"""A vector of floats for kernels, as wide as the host's registers. Numbers broadcast to it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_cast, models, overload, register_model

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.native.pointers import I32, call_llvm, emitting

Vector: TypeAlias = Any

I64 = ir.IntType(64)
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(I32, LANES)
_SUFFIX = f"v{LANES}f32"


class Registers(types.Type):
    """A value that lives in vector registers."""

    def __init__(self, name: str, llvm_type: Any) -> None:
        self.llvm_type = llvm_type
        super().__init__(name)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        from numba.core.typeconv import Conversion

        return Conversion.safe if self.llvm_type == VECTOR and isinstance(other, types.Number) else None


@register_model(Registers)
class RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type_: Registers) -> None:
        super().__init__(manager, type_, type_.llvm_type)


vector = Registers("vector", VECTOR)


def emit_splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


@lower_cast(types.Number, Registers)
def _broadcast(context: Any, builder: Any, source: Any, _: Any, value: Any) -> Any:
    return emit_splat(builder, context.cast(builder, value, source, types.float32))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{_SUFFIX}", VECTOR, a, b, c)


def _emit_mask(builder: Any, count: Any) -> Any:
    """The first `count` lanes, for any count from 0 up."""
    clipped = builder.select(builder.icmp_signed("<", count, count.type(LANES)), count, count.type(LANES))
    bits = builder.sub(builder.shl(I32(1), builder.trunc(clipped, I32)), I32(1))
    return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), ir.VectorType(ir.IntType(1), LANES))


def emit_load(builder: Any, pointer: Any, count: Any = None) -> Any:
    address = builder.bitcast(pointer, VECTOR.as_pointer())

    def masked() -> Any:
        mask = _emit_mask(builder, count)
        return call_llvm(
            builder, f"llvm.masked.load.{_SUFFIX}.p0", VECTOR, address, I32(4), mask, VECTOR(None)
        )

    return _whole_or_part(builder, count, lambda: builder.load(address, align=4), masked)


def emit_store(builder: Any, pointer: Any, value: Any, count: Any = None) -> None:
    address = builder.bitcast(pointer, VECTOR.as_pointer())

    def masked() -> Any:
        mask = _emit_mask(builder, count)
        return call_llvm(
            builder, f"llvm.masked.store.{_SUFFIX}.p0", ir.VoidType(), value, address, I32(4), mask
        )

    _whole_or_part(builder, count, lambda: builder.store(value, address, align=4), masked)


def _whole_or_part(builder: Any, count: Any, whole: Callable[[], Any], part: Callable[[], Any]) -> Any:
    """Only AVX-512 masks for free; elsewhere a whole vector takes the plain path."""
    if count is None or LANES == 16:
        return whole() if count is None else part()
    return emit_either(builder, builder.icmp_signed(">=", count, count.type(LANES)), whole, part)


def emit_either(
    builder: Any, condition: Any, *emitters: Callable[[], Any], likely: bool | None = None
) -> Any:
    """A branch to the first or the second, and the vector that comes of it, if any does."""
    results = []
    with builder.if_else(condition, likely) as branches:
        for branch, emit in zip(branches, emitters, strict=True):
            with branch:
                results.append((emit(), builder.block))
    if not isinstance(kind := results[0][0].type, ir.VectorType):
        return None
    merged = builder.phi(kind)
    for value, block in results:
        merged.add_incoming(value, block)
    return merged


def emit_clamp(builder: Any, x: Any, low: Any, high: Any) -> Any:
    x = builder.select(builder.fcmp_ordered("<", x, low), low, x)
    return builder.select(builder.fcmp_ordered(">", x, high), high, x)


@intrinsic
def load(_: Any, pointer: Any) -> Any:
    return emitting(vector(pointer), emit_load)


@intrinsic
def load_some(_: Any, pointer: Any, count: Any) -> Any:
    """The first `count` lanes, or all of them if it is more. The rest are zero, and not touched in memory."""
    return emitting(vector(pointer, types.int64), emit_load)


@intrinsic
def store(_: Any, pointer: Any, value: Any) -> Any:
    return emitting(types.void(pointer, vector), emit_store)


@intrinsic
def store_some(_: Any, pointer: Any, value: Any, count: Any) -> Any:
    return emitting(types.void(pointer, vector, types.int64), emit_store)


@intrinsic
def keep_some(_: Any, value: Any, count: Any, fill: Any) -> Any:
    """The first `count` lanes, and `fill` in the others."""
    return emitting(vector(vector, types.int64, vector), lambda b, x, n, f: b.select(_emit_mask(b, n), x, f))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return emitting(vector(vector), lambda builder, x: x)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    return emitting(vector(vector, vector, vector), emit_fma)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """For each lane, `then` if a < b, and `otherwise` if not, or if either is NaN."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return emitting(vector(vector, vector, vector, vector), emit)


@intrinsic
def clamp(_: Any, x: Any, low: Any, high: Any) -> Any:
    """A NaN passes through."""
    return emitting(vector(vector, vector, vector), emit_clamp)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """NaN if either is."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        larger = builder.select(builder.fcmp_ordered("<", a, b), b, a)
        return builder.select(builder.fcmp_unordered("uno", b, b), b, larger)

    return emitting(vector(vector, vector), emit)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return emitting(vector(vector), lambda builder, x: call_llvm(builder, f"llvm.sqrt.{_SUFFIX}", VECTOR, x))


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return emitting(vector(vector), lambda builder, x: call_llvm(builder, f"llvm.fabs.{_SUFFIX}", VECTOR, x))


@intrinsic
def low_bits_as_exponent(_: Any, x: Any) -> Any:
    """The float whose exponent field holds the lowest bits of x's mantissa."""

    def emit(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, INT_VECTOR), INT_VECTOR([23] * LANES)), VECTOR)

    return emitting(vector(vector), emit)


@intrinsic
def power_of_two_below(_: Any, x: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        exponent = builder.and_(builder.bitcast(x, INT_VECTOR), INT_VECTOR([0xFF << 23] * LANES))
        return builder.bitcast(exponent, VECTOR)

    return emitting(vector(vector), emit)


def shuffled(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def _across_lanes(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        distance = LANES
        while distance := distance // 2:
            x = combine(builder, x, shuffled(builder, x, x, [lane ^ distance for lane in range(LANES)]))
        return x

    return intrinsic(lambda _, x: emitting(vector(vector), emit))


# The sum and the largest of the lanes, in every lane.
total = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
largest = _across_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


@intrinsic
def first_lane(_: Any, x: Any) -> Any:
    return emitting(types.float32(vector), lambda builder, x: builder.extract_element(x, I32(0)))


@intrinsic
def transpose_square(_: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Transpose LANES by LANES elements of four bytes."""

    def emit(builder: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> None:
        def row(pointer: Any, stride: Any, index: int) -> Any:
            return builder.gep(pointer, [builder.mul(stride, stride.type(index))])

        rows = [emit_load(builder, row(source, source_stride, index)) for index in range(LANES)]
        half = LANES // 2
        for _ in range(half.bit_length()):
            rows = [
                shuffled(
                    builder, rows[i], rows[i + half], [start + n // 2 + n % 2 * LANES for n in range(LANES)]
                )
                for i in range(half)
                for start in (0, half)
            ]
        for index, value in enumerate(rows):
            emit_store(builder, row(target, target_stride, index), value)

    return emitting(types.void(target, types.int64, source, types.int64), emit)


def define_arithmetic(kind: Registers, instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return emitting(kind(kind, kind), lambda builder, a, b: getattr(builder, instruction)(a, b))

    def implementation(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if kind in (a, b) else None

    for python_operator in operators:
        overload(python_operator, strict=False, jit_options={"forceinline": True})(implementation)


define_arithmetic(vector, "fadd", operator.add, operator.iadd)
define_arithmetic(vector, "fsub", operator.sub, operator.isub)
define_arithmetic(vector, "fmul", operator.mul, operator.imul)
define_arithmetic(vector, "fdiv", operator.truediv, operator.itruediv)
