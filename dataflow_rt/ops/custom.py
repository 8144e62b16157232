"""Operators that users define."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow_rt.errors import Error
from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import Compute, Namespace, Rule, all_operators, first_dtype, operator

_REGISTERED: set[str] = set()


def register_operator(
    name: str, *, shape: Rule | None = None, dtype: Rule | None = None
) -> Callable[[Compute], Compute]:
    """Define the operator that models call `domain.Name`, as `function(xp, *inputs, **attributes)`.

    `shape` and `dtype` take the inputs' types and give the output's, or a list for several outputs.
    With `shape`, memory is planned, and the dtype is the first input's unless `dtype` is given.

    >>> @register_operator("com.example.Scale", shape=lambda x: x.shape)
    ... def scale(xp, x, *, factor=2.0):
    ...     return x * factor
    """
    if name in all_operators() and name not in _REGISTERED:
        raise Error(f"{name!r} is a built-in operator; give yours a domain, as in 'com.example.{name}'")

    def register(function: Compute) -> Compute:
        @functools.wraps(function)
        def guarded(xp: Namespace, *inputs: Array, **attributes: Any) -> Any:
            return function(xp, *map(_read_only, inputs), **attributes)

        dtype_rule = dtype or (first_dtype if shape else lambda *_: None)
        # Nothing says that the function is pure, so it is never folded or merged.
        operator(name, shape=shape, dtype=dtype_rule, random=True)(guarded)
        _REGISTERED.add(name)
        return function

    return register


def is_registered(name: str) -> bool:
    return name in _REGISTERED


def _read_only(value: Array) -> Array:
    """An input may be the caller's own array, or be read again by another operation."""
    if isinstance(value, list):
        return [_read_only(element) for element in value]
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value
