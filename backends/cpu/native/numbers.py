"""Pointers to numbers of any type, and float16, which Numba does not have."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dataflow_rt.native.pointers import caster, emitting


def pointer_to(name: str) -> Any:
    """An intrinsic that takes any pointer as one to this dtype. Booleans and float16 are their bits."""
    return caster(types.CPointer(getattr(types, {"bool": "uint8", "float16": "uint16"}.get(name, name))))


def pointer_to_bits(itemsize: int) -> Any:
    return pointer_to(f"int{8 * itemsize}")


@intrinsic
def from_half(_: Any, bits: Any) -> Any:
    def emit(builder: Any, bits: Any) -> Any:
        return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())

    return emitting(types.float32(types.uint16), emit)


@intrinsic
def to_half(_: Any, number: Any) -> Any:
    def emit(builder: Any, number: Any) -> Any:
        return builder.bitcast(builder.fptrunc(number, ir.HalfType()), ir.IntType(16))

    return emitting(types.uint16(types.float32), emit)
