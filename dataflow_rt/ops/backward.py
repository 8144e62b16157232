"""What gradient rules write their operations with, and two operators that many of them need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, differ
from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, indexed_dtype
from dataflow_rt.ops.parameters import read_sizes
from dataflow_rt.ops.pointwise import elementwise
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import require_broadcast

if TYPE_CHECKING:
    from dataflow_rt.ir.builder import GraphBuilder

# The gradient of the first input, or of each. None stands for zero.
Gradients: TypeAlias = Operand | Sequence[Operand | None] | None


@dataclass(frozen=True)
class Backward:
    """Called as `op("Mul", g, x)`, it adds an operation to the backward pass of `forward`."""

    builder: GraphBuilder
    forward: Operation

    def __call__(self, operator: str, /, *inputs: Any, **attributes: Any) -> Operand:
        return self.builder.op(operator, *inputs, name=f"{self.forward.name}/gradient", **attributes)

    @property
    def y(self) -> Operand:
        """The forward result. A rule that reads it, and not the input, lets the forward pass fuse."""
        return self.forward.outputs[0]

    def sizes(self, x: Operand) -> Operand:
        """Its shape as a tensor. Folding removes this, so it does not keep x alive."""
        return self("Shape", x)

    def size(self, x: Operand, axis: int) -> Operand:
        return self("Gather", self.sizes(x), [axis])

    def filled(self, like: Operand, number: float) -> Operand:
        return self("Expand", np.asarray(number, like.type.dtype), self.sizes(like))

    def reshaped(self, g: Operand, like: Operand) -> Operand:
        return self("Reshape", g, self.sizes(like), allowzero=1)

    def summed(self, g: Operand, like: Operand) -> Operand:
        """Undo the broadcasting of `like` to the shape of g."""
        pairs = list(zip(_ranked(like.type.shape, g.type.rank), g.type.shape, strict=True))
        if any(own != whole and own != 1 and not differ(own, 1) for own, whole in pairs):
            return self("SumToShape", g, self.sizes(like))
        if axes := [axis for axis, (own, whole) in enumerate(pairs) if own == 1 and whole != 1]:
            g = self("ReduceSum", g, axes)
        return g if g.type.rank == like.type.rank else self.reshaped(g, like)

    def summed_per_channel(self, g: Operand) -> Operand:
        return self("ReduceSum", g, [0, *range(2, g.type.rank)], keepdims=0)

    def between(self, g: Operand, x: Operand, low: Any, high: Any) -> Operand:
        """g where low < x < high, and 0 elsewhere. A bound may be None."""
        if low is not None:
            g = self("Gate", g, self("Sub", x, low))
        return g if high is None else self("Gate", g, self("Sub", high, x))

    def where_equal(self, g: Operand, a: Operand, b: Operand) -> Operand:
        return self("Where", self("Equal", a, b), g, np.zeros((), g.type.dtype))


@elementwise("Gate", float_dtype)
def gate(xp: Namespace, x: Array, control: Array) -> Array:
    """x where the control is positive, and 0 elsewhere."""
    return xp.where(control > 0, x, xp.zeros((), x.dtype))


def _ranked(shape: Sequence[Dim], rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _summed_shape(x: TensorType, shape: TensorType) -> Shape:
    sizes = tuple(read_sizes(shape))
    require_broadcast("the result", TensorType(None, sizes), x.shape)
    return sizes


@operator("SumToShape", shape=_summed_shape, dtype=indexed_dtype)
def sum_to_shape(xp: Namespace, x: Array, shape: Array) -> Array:
    """Undoes broadcasting where only the sizes of a call tell which axes were stretched."""
    sizes = _summed_shape(x, shape)
    axes = tuple(axis for axis, size in enumerate(_ranked(sizes, x.ndim)) if size == 1)
    return x.sum(axis=axes, keepdims=True).reshape(sizes)
