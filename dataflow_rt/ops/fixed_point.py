"""How an integer model scales its sums back to bytes. Runtimes round differently, and errors add up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import Namespace

# "even": a float32 product, with ties to even, as in ONNX. "away": a float64 product, with ties away
# from zero. "twice": TFLite's 31-bit multiplier and then its shift, each of which rounds.
Rounding: TypeAlias = Literal["even", "away", "twice"]


@dataclass(frozen=True)
class Storage:
    """stored = clip(round(scaled) + zero_point, low, high). Narrow limits are a fused activation."""

    dtype: np.dtype
    zero_point: int
    low: int
    high: int
    rounding: Rounding

    @staticmethod
    def whole_range(dtype: Any, zero_point: int, rounding: Rounding) -> Storage:
        limits = np.iinfo(dtype)
        return Storage(np.dtype(dtype), zero_point, int(limits.min), int(limits.max), rounding)

    def store(self, xp: Namespace, rounded: Array) -> Array:
        limited = xp.clip(rounded, self.low - self.zero_point, self.high - self.zero_point)
        return (limited + self.zero_point).astype(self.dtype)


def round_away(xp: Namespace, x: Array) -> Array:
    whole = xp.trunc(x)
    return whole + xp.trunc(2 * (x - whole))


def split_multipliers(multipliers: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Each as mantissa * 2**(exponent - 31), with a mantissa of 31 bits.

    >>> [int(part) for part in split_multipliers(0.375)]
    [1610612736, -1]
    """
    fractions, exponents = np.frexp(np.asarray(multipliers, np.float64))
    mantissas = round_away(np, fractions * 2**31).astype(np.int64)
    carried = mantissas == 2**31
    mantissas, exponents = mantissas >> carried, exponents.astype(np.int64) + carried
    vanishes = exponents < -31
    return np.where(vanishes, 0, mantissas), np.where(vanishes, 0, np.minimum(exponents, 30))


def shift_rounding(values: Array, bits: Array) -> Array:
    """values / 2**bits, with ties away from zero."""
    return (values + ((1 << bits) >> 1) - ((values < 0) & (bits > 0))) >> bits


def scale_sums(xp: Namespace, sums: Array, multipliers: Array, rounding: Rounding) -> Array:
    """Integers times positive reals, rounded to whole numbers."""
    if rounding == "even":
        return xp.rint(sums.astype(np.float32) * xp.asarray(multipliers, np.float32))
    if rounding == "away":
        return round_away(xp, sums * xp.asarray(multipliers, np.float64))
    on_host = multipliers.tolist() if hasattr(multipliers, "tolist") else multipliers
    return scale_twice(xp, sums, *map(xp.asarray, split_multipliers(on_host)))


def scale_twice(xp: Namespace, sums: Array, mantissas: Array, exponents: Array) -> Array:
    widened = xp.clip(sums.astype(np.int64) << xp.maximum(exponents, 0), -(2**31), 2**31 - 1)
    return shift_rounding((widened * mantissas + 2**30) >> 31, xp.maximum(-exponents, 0))


def requantize(xp: Namespace, sums: Array, multipliers: Array, storage: Storage) -> Array:
    return storage.store(xp, scale_sums(xp, sums, multipliers, storage.rounding))
