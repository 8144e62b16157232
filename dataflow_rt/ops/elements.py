"""Element types: which kind each is, what it is computed in, and the rules that demand a kind."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np

from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.registry import Namespace, Rule
from dataflow_rt.ops.rules import common_dtype
from dataflow_rt.ops.working import CACHED_BLOCK, map_blocks


def is_float(dtype: np.dtype) -> bool:
    # NumPy gives most of ml_dtypes' types no kind of their own.
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind not in "bO"


def promoted_dtype(dtype: np.dtype) -> np.dtype:
    """float32 for the narrower floats, whose own arithmetic is slow and rounds at every step."""
    return np.dtype(np.float32) if dtype.itemsize < 4 and is_float(dtype) else dtype


def promote(x: Array) -> Array:
    return x.astype(promoted_dtype(x.dtype), copy=False)


def promoting(compute: Callable[..., Array]) -> Callable[..., Array]:
    """Run `compute` on promoted inputs, and round once, to the type of its first input."""

    @wraps(compute)
    def run(xp: Namespace, *inputs: Array, **attributes: Any) -> Array:
        result = compute(xp, *(None if x is None else promote(x) for x in inputs), **attributes)
        return xp.asarray(result).astype(inputs[0].dtype, copy=False)

    return run


def in_blocks(compute: Callable[..., Array]) -> Callable[..., Array]:
    """`promoting` for a function of one number with several steps, whose temporaries stay in the cache."""
    whole = promoting(compute)

    @wraps(compute)
    def run(xp: Namespace, x: Array, **attributes: Any) -> Array:
        if x.size <= CACHED_BLOCK or xp is not np:
            return whole(xp, x, **attributes)
        return map_blocks(xp, partial(whole, xp, **attributes), x.dtype, x.ravel()).reshape(x.shape)

    return run


def demanding(accepts: Callable[[np.dtype], bool], kind: str) -> Rule:
    """The dtype rule of an operator whose inputs and output share one type, of the given kind."""

    def rule(*inputs: TensorType | None) -> np.dtype | None:
        dtype = common_dtype(*inputs)
        if dtype is not None and not accepts(dtype):
            raise ValueError(f"it needs {kind}, and has {dtype}")
        return dtype

    return rule


float_dtype = demanding(is_float, "floating-point numbers")
integer_dtype = demanding(is_integer, "integers")
number_dtype = demanding(is_number, "numbers")
bool_dtype = demanding(lambda dtype: dtype.kind == "b", "booleans")


def indexed_dtype(x: TensorType, *parameters: TensorType | None) -> np.dtype | None:
    """The dtype rule of an operator whose later inputs are indices, sizes or axes."""
    for parameter in parameters:
        integer_dtype(parameter)
    return x.dtype
