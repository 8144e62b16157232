"""Pointer arithmetic, atomics and calls for kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from dataflow_rt.native.compiler import TYPES
from dataflow_rt.native.processor import IS_X86

I32 = ir.IntType(32)
BYTE_POINTER = ir.IntType(8).as_pointer()


def emitting(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an intrinsic returns, from a function of the IR builder and the arguments."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@intrinsic
def _advance(_: Any, pointer: Any, count: Any) -> Any:
    return emitting(pointer(pointer, types.int64), lambda builder, p, n: builder.gep(p, [n]))


@overload(operator.add, strict=False)
@overload(operator.iadd, strict=False)
def _pointer_plus(pointer: Any, count: Any) -> Any:
    if isinstance(pointer, types.CPointer) and isinstance(count, types.Integer):
        return lambda pointer, count: _advance(pointer, count)
    return None


def caster(target: Any) -> Any:
    """An intrinsic that takes any pointer, or an address, as this type of pointer."""

    @intrinsic
    def cast(_: Any, pointer: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            convert = builder.bitcast if isinstance(pointer, types.CPointer) else builder.inttoptr
            return convert(arguments[0], context.get_value_type(target))

        return target(pointer if isinstance(pointer, types.CPointer) else types.int64), generate

    return cast


as_floats, as_ints, as_int32s, as_bytes, as_rows = (
    caster(TYPES[name]) for name in ("Floats", "Ints", "Int32s", "Bytes", "Rows")
)


@intrinsic
def is_given(_: Any, pointer: Any) -> Any:
    """False for an argument that was None."""
    return emitting(types.boolean(pointer), cgutils.is_not_null)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Bring a line towards the second-level cache. Any address is safe."""

    def emit(builder: Any, p: Any) -> Any:
        address = builder.bitcast(p, BYTE_POINTER)
        return call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return emitting(types.void(pointer), emit)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    return emitting(
        types.void(target, source, types.int64),
        lambda builder, t, s, n: cgutils.raw_memcpy(builder, t, s, n, 1),
    )


@intrinsic
def stack_ints(_: Any, count: Any) -> Any:
    """Room for a constant number of integers, until the calling function returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    size = count.literal_value
    return emitting(
        TYPES["Ints"](count), lambda builder, _: cgutils.alloca_once(builder, ir.IntType(64), size)
    )


@intrinsic
def atomic_load(_: Any, pointer: Any) -> Any:
    return emitting(types.int64(pointer), lambda builder, p: builder.load_atomic(p, "acquire", 8))


@intrinsic
def atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    return emitting(types.int64(pointer, types.int64), lambda b, p, n: b.atomic_rmw("add", p, n, "acq_rel"))


@intrinsic
def compare_and_swap(_: Any, pointer: Any, old: Any, new: Any) -> Any:
    def emit(builder: Any, *arguments: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*arguments, "seq_cst"), 1)

    return emitting(types.boolean(pointer, types.int64, types.int64), emit)


@intrinsic
def pause(_: Any) -> Any:
    """Tell the processor that this is a spin loop."""
    hint = ("llvm.x86.sse2.pause", ir.VoidType()) if IS_X86 else ("llvm.aarch64.hint", ir.VoidType(), I32(1))
    return emitting(types.void(), lambda builder: call_llvm(builder, *hint))


@intrinsic
def call_kernel(_: Any, address: Any, first: Any, last: Any, scratch: Any, table: Any) -> Any:
    def emit(builder: Any, target: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        return builder.call(builder.inttoptr(target, function_type.as_pointer()), arguments)

    return emitting(types.void(types.int64, types.int64, types.int64, scratch, table), emit)


yield_core = types.ExternalFunction("sched_yield", types.int32())
