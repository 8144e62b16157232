"""The array namespace that shared implementations get: CuPy, but for where it departs from NumPy."""

from __future__ import annotations

from functools import partial
from typing import Any

import cupy

from dataflow_rt.ir.types import Array


def fmod(a: Array, b: Array) -> Array:
    """CuPy takes integers through float64, which loses the low digits of large ones."""
    if a.dtype.kind not in "iu":
        return cupy.fmod(a, b)
    rest = cupy.remainder(a, b)
    return cupy.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _first_nan_or(position_of: Any, x: Array, *arguments: Any, **keywords: Any) -> Array:
    """Of several NaNs, CuPy finds any, and NumPy the first."""
    found = position_of(x, *arguments, **keywords)
    if x.dtype.kind in "biu":
        return found
    is_nan = cupy.isnan(x)
    return cupy.where(
        cupy.any(is_nan, *arguments, **keywords), cupy.argmax(is_nan, *arguments, **keywords), found
    )


argmax, argmin = partial(_first_nan_or, cupy.argmax), partial(_first_nan_or, cupy.argmin)


def __getattr__(name: str) -> Any:
    return getattr(cupy, name)
