"""Applies an operator's rules to the types of its inputs.

The same code runs at import, on symbolic shapes, and again at binding, on concrete ones. The second
run is what checks every shape before a kernel sees it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dataflow_rt.errors import Error
from dataflow_rt.ir.dims import Shape, Sym, Undecided
from dataflow_rt.ir.graph import Graph
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.registry import BAD_OPERANDS, Operator

# Contents are tracked for tensors the size of a shape, a list of axes or a table of paddings.
TRACKED_ELEMENTS = 64


def infer_outputs(
    operator: Operator,
    inputs: Sequence[TensorType | None],
    attributes: Mapping[str, Any],
    count: int,
    label: str,
    error: type[Error],
    evaluate_up_to: int = TRACKED_ELEMENTS,
) -> list[TensorType]:
    """Types for `count` outputs, with their values where those are known and small enough."""
    try:
        dtypes: Sequence[np.dtype | None] = [None] * count
        shapes: Sequence[Shape | None] = [None] * count
        with suppress(Undecided):
            dtypes = _dtypes(operator, inputs, attributes, count)
        with suppress(Undecided):
            shapes = _shapes(operator, inputs, attributes, count)
        types = [TensorType(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
        if all(type_.is_static and type_.size <= evaluate_up_to for type_ in types):
            with suppress(Undecided):
                return _with_contents(operator, inputs, attributes, types)
        return types
    except BAD_OPERANDS as cause:
        operands = ", ".join(str(type_) for type_ in inputs if type_ is not None)
        raise error(f"{label}: {cause} (its inputs are {operands})") from cause


def is_foldable(
    operator: Operator, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any]
) -> bool:
    """Whether the outputs can be computed ahead of any run. Subgraphs never are: a loop may not end."""
    if operator.random or any(isinstance(value, Graph) for value in attributes.values()):
        return False
    return all(type_ is None or type_.value is not None for type_ in inputs)


def _dtypes(
    operator: Operator, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any], count: int
) -> list[np.dtype | None]:
    dtypes = operator.apply(operator.dtype, inputs, attributes, count)
    dtypes = _first(dtypes, count) if isinstance(dtypes, list) else [dtypes] * count
    return [None if dtype is None else np.dtype(dtype) for dtype in dtypes]


def _shapes(
    operator: Operator, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any], count: int
) -> list[Shape | None]:
    if operator.shape is None:
        return [None] * count
    result = operator.apply(operator.shape, inputs, attributes, count)
    shapes: list[Shape | None] = []
    for shape in _first(result if isinstance(result, list) else [result], count):
        if shape is not None:
            shape = tuple(dim if isinstance(dim, Sym) else int(dim) for dim in shape)
            if any(isinstance(dim, int) and dim < 0 for dim in shape):
                raise ValueError(f"the output would have shape {shape}")
        shapes.append(shape)
    return shapes


def _first(results: list[Any], count: int) -> list[Any]:
    if len(results) < count:
        raise ValueError(f"it has {len(results)} outputs, and {count} were asked for")
    return results[:count]


def _with_contents(
    operator: Operator,
    inputs: Sequence[TensorType | None],
    attributes: Mapping[str, Any],
    types: list[TensorType],
) -> list[TensorType]:
    if callable(operator.symbolic) and not (inputs and is_foldable(operator, inputs, attributes)):
        results = [operator.apply(operator.symbolic, inputs, attributes, len(types))]
    elif is_foldable(operator, inputs, attributes):
        values = operator.evaluate(np, [type_ and type_.value for type_ in inputs], attributes, len(types))
        return [TensorType.of(value) for value in values]
    elif operator.symbolic and all(type_.dtype is not None and type_.dtype.kind == "i" for type_ in types):
        results = operator.evaluate(np, [t and t.contents for t in inputs], attributes, len(types))
    else:
        return types
    return [_holding(type_, result) for type_, result in zip(types, results, strict=True)]


def _holding(type_: TensorType, contents: Any) -> TensorType:
    contents = np.asarray(contents, dtype=object).reshape([int(dim) for dim in type_.shape])
    if any(isinstance(element, Sym) for element in contents.flat):
        return TensorType(type_.dtype, type_.shape, symbolic=contents)
    return TensorType.of(contents.astype(type_.dtype))
