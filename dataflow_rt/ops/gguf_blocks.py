"""DequantizePacked: the block formats of GGUF files. Each decoder takes a row of bytes for each block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dataflow_rt.ir.dims import Shape, product
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import require_choice, require_shape
from dataflow_rt.ops.working import blocks

# What a 4-bit code stands for in the non-linear formats, and in E2M1 (doubled).
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Blocks:
    """Reads the fields of many blocks at once, by byte offset."""

    def __init__(self, xp: Namespace, rows: Array) -> None:
        self.xp, self._rows = xp, rows

    def numbers(self, start: int, count: int = 1, dtype: type = np.float16) -> Array:
        field = self._rows[:, start : start + count * np.dtype(dtype).itemsize]
        return self.xp.ascontiguousarray(field).view(dtype).astype(np.float32)

    def codes(self, start: int, length: int, bits: int, run: int) -> Array:
        """Codes of a few bits. Each `run` bytes give all their lowest codes first, then the next ones."""
        field = self._rows[:, start : start + length].reshape(len(self._rows), -1, 1, run)
        shifts = self.xp.arange(0, 8, bits, dtype=np.uint8)[:, None]
        return ((field >> shifts) & (2**bits - 1)).reshape(len(self._rows), -1).astype(np.int16)

    def looked_up(self, table: Sequence[int], start: int, length: int) -> Array:
        return self.xp.asarray(table, np.float32)[self.codes(start, length, 4, 16)]


def _grouped(codes: Array, scales: Array, minima: Array = None) -> Array:
    """Scale, and lower, each of the equal groups that a block's codes form."""
    values = codes.reshape(*scales.shape, -1) * scales[:, :, None]
    return (values if minima is None else values - minima[:, :, None]).reshape(codes.shape)


def _five_bits(b: _Blocks, start: int) -> Array:
    return b.codes(start + 4, 16, 4, 16) + 16 * b.codes(start, 4, 1, 1)


def _q2_k(b: _Blocks) -> Array:
    factors = b.codes(0, 16, 4, 16)
    return _grouped(b.codes(16, 64, 2, 32), b.numbers(80) * factors[:, :16], b.numbers(82) * factors[:, 16:])


def _q3_k(b: _Blocks) -> Array:
    scales = b.codes(96, 8, 4, 8) + 16 * b.codes(104, 4, 2, 4) - 32
    return _grouped(b.codes(32, 64, 2, 32) + 4 * b.codes(0, 32, 1, 32) - 4, b.numbers(108) * scales)


def _with_six_bit_factors(b: _Blocks, codes: Array) -> Array:
    """Eight bytes hold four scales and four minima, and in their top bits part of the other four of each."""
    whole = b.codes(4, 8, 8, 8)
    early, late = whole & 63, b.codes(12, 4, 4, 4) + 16 * (whole >> 6)
    scales, minima = (b.xp.hstack([early[:, part], late[:, part]]) for part in (slice(4), slice(4, 8)))
    return _grouped(codes, b.numbers(0) * scales, b.numbers(2) * minima)


def _q6_k(b: _Blocks) -> Array:
    codes = b.codes(0, 128, 4, 64) + 16 * b.codes(128, 64, 2, 32) - 32
    return _grouped(codes, b.numbers(208) * b.numbers(192, 16, np.int8))


def _iq4_xs(b: _Blocks) -> Array:
    scales = b.codes(4, 4, 4, 1) + 16 * b.codes(2, 2, 2, 1) - 32
    return _grouped(b.looked_up(_NON_LINEAR, 8, 128), b.numbers(0) * scales)


class _Format(NamedTuple):
    elements: int
    nbytes: int
    decode: Callable[[_Blocks], Array]


_FORMATS = {
    "gguf:q4_0": _Format(32, 18, lambda b: b.numbers(0) * (b.codes(2, 16, 4, 16) - 8)),
    "gguf:q4_1": _Format(32, 20, lambda b: b.numbers(0) * b.codes(4, 16, 4, 16) + b.numbers(2)),
    "gguf:q5_0": _Format(32, 22, lambda b: b.numbers(0) * (_five_bits(b, 2) - 16)),
    "gguf:q5_1": _Format(32, 24, lambda b: b.numbers(0) * _five_bits(b, 4) + b.numbers(2)),
    "gguf:q8_0": _Format(32, 34, lambda b: b.numbers(0) * b.numbers(2, 32, np.int8)),
    "gguf:q8_1": _Format(32, 36, lambda b: b.numbers(0) * b.numbers(4, 32, np.int8)),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda b: _with_six_bit_factors(b, b.codes(16, 128, 4, 32))),
    "gguf:q5_k": _Format(
        256, 176, lambda b: _with_six_bit_factors(b, b.codes(48, 128, 4, 32) + 16 * b.codes(16, 32, 1, 32))
    ),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda b: b.numbers(0, 1, np.float32) * b.numbers(4, 256, np.int8)),
    "gguf:iq4_nl": _Format(32, 18, lambda b: b.numbers(0) * b.looked_up(_NON_LINEAR, 2, 16)),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:mxfp4": _Format(32, 17, lambda b: b.xp.ldexp(b.looked_up(_E2M1, 1, 16), b.codes(0, 1, 8, 1) - 128)),
}


def _dtype(x: TensorType, *, format: str, output_dtype: np.dtype | None) -> np.dtype | None:
    require_choice("format", format, *_FORMATS)
    if x.dtype is not None and x.dtype != np.uint8:
        raise ValueError(f"the packed blocks must be uint8, and are {x.dtype}")
    return float_dtype(TensorType(np.dtype(np.float32 if output_dtype is None else output_dtype)))


def _shape(x: TensorType, *, format: str, shape: Sequence[int]) -> Shape:
    elements, nbytes, _ = _FORMATS[format]
    if not shape or shape[-1] % elements:
        raise ValueError(f"the last size of {shape} must be a multiple of {format}'s {elements} elements")
    require_shape("the packed blocks", x, (product(shape) // elements * nbytes,))
    return tuple(shape)


@operator("DequantizePacked", shape=_shape, dtype=_dtype)
def dequantize_packed(
    xp: Namespace, x: Array, *, format: str, shape: Sequence[int], output_dtype: np.dtype | None = None
) -> Array:
    _shape(x, format=format, shape=shape)
    elements, nbytes, decode = _FORMATS[format]
    rows = x.reshape(-1, nbytes)
    y = xp.empty((len(rows), elements), _dtype(x, format=format, output_dtype=output_dtype))
    for part in blocks(xp, *y.shape):
        y[part] = decode(_Blocks(xp, rows[part]))
    return y.reshape(shape)
