"""The array namespace that shared implementations get: CuPy, but for where it departs from NumPy."""

from __future__ import annotations

from typing import Any

import cupy

from dataflow_rt.ir.types import Array


def fmod(a: Array, b: Array) -> Array:
    """CuPy takes integers through float64, which loses the low digits of large ones."""
    if a.dtype.kind not in "iu":
        return cupy.fmod(a, b)
    rest = cupy.remainder(a, b)
    return cupy.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def __getattr__(name: str) -> Any:
    return getattr(cupy, name)
