"""What the elementwise operators share."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Dim, Undecided
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.registry import Compute, Rule, operator
from dataflow_rt.ops.rules import any_axis, broadcast_shape


def elementwise(name: str, dtype: Rule, **rules: Any) -> Callable[[Compute], Compute]:
    return operator(name, **{"shape": broadcast_shape, **rules}, dtype=dtype, rows=any_axis, elementwise=True)


def on_dims(function: Callable[[Dim, Dim], Any]) -> Rule:
    """The contents rule that folds `function` over the broadcast inputs."""
    vectorized = np.frompyfunc(function, 2, 1)

    def rule(*inputs: TensorType) -> Any:
        if any(x.dtype is None or x.dtype.kind != "i" for x in inputs):
            raise Undecided("contents that are not sizes")
        return reduce(vectorized, [x.contents.astype(object) for x in inputs])

    return rule
