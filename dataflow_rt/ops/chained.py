"""A chain of any operators, for a backend that runs several as one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.fused import ElementStep, elementwise_chain
from dataflow_rt.ops.registry import Namespace, operator, output_shape
from dataflow_rt.ops.rules import BatchAxes


def _chain_shape(*inputs: TensorType, steps: Sequence[ElementStep]) -> Shape:
    types = list(inputs)
    for step in steps:
        sources = [None if source is None else types[source] for source in step.sources]
        types.append(TensorType(None, output_shape(step.operator, sources, step.attributes)))
    return types[-1].shape


def _chain_rows(axes: BatchAxes, *inputs: TensorType) -> bool:
    return all(axis is None or (axis == 0 and x.rank > 1) for axis, x in zip(axes, inputs, strict=True))


@operator("Chain", shape=_chain_shape, dtype=lambda *_, dtype: dtype, rows=_chain_rows, flops=lambda *_: 8)
def chain(xp: Namespace, *inputs: Array, steps: Sequence[ElementStep], dtype: Any) -> Array:
    """The result of the last step. No step combines elements along the first of several axes."""
    return elementwise_chain(xp, *inputs, steps=steps, dtype=dtype)
