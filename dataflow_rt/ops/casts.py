"""Conversions between element types. Types narrower than a byte take a whole byte for each element."""

from __future__ import annotations

from decimal import Decimal, InvalidOperation
from importlib import import_module
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Undecided
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import is_float, is_integer, promote
from dataflow_rt.ops.pointwise import elementwise
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import BatchAxes, require_choice, same_shape

_POWER_OF_TWO = "float8_e8m0fnu"


def _cast_dtype(x: TensorType, *, to: np.dtype, round_mode: str) -> np.dtype:
    require_choice("round_mode", round_mode, "up", "down", "nearest")
    return to


def _cast_contents(x: TensorType, *, to: np.dtype | None) -> Array:
    if to is None or np.dtype(to) not in (np.int32, np.int64) or x.symbolic is None:
        raise Undecided("contents that are not sizes")
    return x.symbolic


@elementwise("Cast", _cast_dtype, symbolic=_cast_contents)
def cast(xp: Namespace, x: Array, *, to: np.dtype, saturate: int = 1, round_mode: str = "up") -> Array:
    to = np.dtype(to)
    if x.dtype == to:
        return x
    if x.dtype.hasobject:
        x = _parse(x, to)
    elif x.itemsize == 1 and _is_extension(x.dtype):
        # ml_dtypes converts its small types to NumPy's, but not all of them to each other.
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if to.hasobject:
        return promote(x.astype(np.uint8) if x.dtype == bool else x).astype(str).astype(object)
    if _is_extension(to) and to.name == _POWER_OF_TWO:
        return _to_power_of_two(xp, x, saturate, round_mode)
    if to.itemsize == 1 and is_float(to) and saturate:
        largest = float(limits_of(to).max)
        x = xp.asarray(xp.clip(promote(x), -largest, largest))
    elif _is_extension(to) and not is_float(to):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int64)
    return x.astype(to, copy=False)


def limits_of(dtype: np.dtype) -> Any:
    """`finfo` or `iinfo`. Importing ml_dtypes takes 0.4 s, which only models with its types should pay."""
    home = import_module("ml_dtypes") if _is_extension(dtype) else np
    return home.finfo(dtype) if is_float(dtype) else home.iinfo(dtype)


def _is_extension(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _parse(strings: np.ndarray, to: np.dtype) -> np.ndarray:
    if not is_integer(to):
        return strings.astype(np.float64)
    # A float would lose the low digits of a large integer.
    return np.asarray(np.frompyfunc(_parse_integer, 1, 1)(strings), np.uint64)


def _parse_integer(text: str) -> int:
    try:
        if (number := Decimal(text)).adjusted() < 20:
            return int(number) % 2**64
    except InvalidOperation:
        pass
    raise ValueError(f"{text!r} is not a number that fits 64 bits")


def _to_power_of_two(xp: Namespace, x: Array, saturate: int, round_mode: str) -> Array:
    """float8e8m0 stores 2**e as e + 127, and NaN as 255."""
    magnitude = xp.abs(x.astype(np.float64))
    smallest, largest = 2.0**-127, 2.0**127
    fraction, exponent = xp.frexp(xp.clip(magnitude, smallest, largest))
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    valid = ~xp.isnan(magnitude) if saturate else (magnitude >= smallest) & (magnitude <= largest)
    return xp.where(valid, exponent + 126 + rounds_up, 255).astype(np.uint8).view(_POWER_OF_TWO)


def _cast_like_dtype(x: TensorType, like: TensorType, *, round_mode: str) -> np.dtype | None:
    return None if like.dtype is None else _cast_dtype(x, to=like.dtype, round_mode=round_mode)


def _cast_like_rows(axes: BatchAxes, x: TensorType, like: TensorType) -> bool:
    return axes[0] is not None


@operator(
    "CastLike",
    shape=same_shape,
    dtype=_cast_like_dtype,
    rows=_cast_like_rows,
    symbolic=lambda x, like: _cast_contents(x, to=like.dtype),
)
def cast_like(xp: Namespace, x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(xp, x, to=like.dtype, saturate=saturate, round_mode=round_mode)


def _bit_width(dtype: np.dtype) -> int:
    if dtype.hasobject:
        raise ValueError("strings have no bits to reinterpret")
    if not _is_extension(dtype):
        return 8 * dtype.itemsize
    return limits_of(dtype).bits


def _bit_cast_dtype(x: TensorType, *, to: np.dtype) -> np.dtype:
    if x.dtype is not None and _bit_width(x.dtype) != _bit_width(np.dtype(to)):
        raise ValueError(f"{x.dtype} and {to} have different widths")
    return to


@elementwise("BitCast", _bit_cast_dtype)
def bit_cast(xp: Namespace, x: Array, *, to: np.dtype) -> Array:
    return x.view(to)


@gradient("Cast", "CastLike")
def _cast_gradient(op: Backward, g: Operand, x: Operand, *_: Operand) -> Gradients:
    return op("Cast", g, to=x.type.dtype)
