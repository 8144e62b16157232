"""Losses: the operations that they add to the model, and the checks on their targets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from dataflow_rt.errors import Error, InputError, ModelError
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import Shape, evaluate, names_in
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.elements import is_float
from dataflow_rt.options import LOSS_NAMES, check_choice
from dataflow_rt.runtime.interface import convert_input

# The class index that PyTorch and Hugging Face give to padding.
IGNORED = -100
_RESHAPES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class MeanSquaredError:
    output: TensorType

    def add_to(self, builder: GraphBuilder, y: Operand) -> Operand:
        target = builder.input("loss/target", y.type.dtype, [None])
        errors = builder.op("Sub", y, builder.op("Reshape", target, builder.op("Shape", y)), name="loss")
        return builder.op("ReduceMean", builder.op("Pow", errors, 2), keepdims=0, name="loss")

    def feeds(self, target: Any, sizes: Mapping[str, int]) -> list[np.ndarray]:
        """A value for each input that `add_to` declared."""
        return [_checked_target(target, self.output.dtype, self.output.shape, sizes)]


@dataclass(frozen=True)
class CrossEntropy:
    output: TensorType
    axis: int

    def add_to(self, builder: GraphBuilder, y: Operand) -> Operand:
        def op(operator: str, *inputs: Any, **attributes: Any) -> Operand:
            return builder.op(operator, *inputs, name="loss", **attributes)

        classes_last = op(
            "Transpose", y, perm=(*(a for a in range(y.type.rank) if a != self.axis), self.axis)
        )
        logits = op("Flatten", classes_last, axis=-1)
        rows = op("Shape", logits, end=1)
        labels = op("Reshape", builder.input("loss/labels", np.int64, [None]), rows)
        shares = op("Reshape", builder.input("loss/shares", y.type.dtype, [None]), rows)
        picked = op("GatherElements", op("LogSoftmax", logits), op("Unsqueeze", labels, [1]), axis=1)
        # Gated, since an ignored row may give its stand-in class a logit of minus infinity.
        counted = op(
            "Where", op("Greater", shares, 0), op("Squeeze", picked, [1]), np.zeros((), y.type.dtype)
        )
        return op("Neg", op("ReduceSum", op("Mul", counted, shares), keepdims=0))

    def feeds(self, target: Any, sizes: Mapping[str, int]) -> list[np.ndarray]:
        shape = self.output.shape
        labels = _checked_target(
            target, np.dtype(np.int64), shape[: self.axis] + shape[self.axis + 1 :], sizes
        )
        counted = labels != IGNORED
        classes = min(_known_sizes([shape[self.axis]], sizes) or (), default=math.inf)
        if (outside := counted & ((labels < 0) | (labels >= classes))).any():
            raise InputError(
                f"the target holds {labels[outside][0]}, "
                f"and class indices must be at least 0 and below {classes}"
            )
        if not counted.any():
            raise InputError(
                f"every class index of the target is {IGNORED}, so there is nothing to learn from"
            )
        return [labels * counted, (counted / counted.sum()).astype(self.output.dtype)]


Loss: TypeAlias = MeanSquaredError | CrossEntropy


def make_loss(name: str, graph: Graph, output: str | None, class_axis: int | None) -> tuple[Loss, Graph]:
    """The loss, and the graph with the one output that it takes."""
    check_choice("loss", name, LOSS_NAMES)
    output = graph.output_names[0] if output is None else output
    if output not in graph.output_names:
        raise Error(
            f"there is no output {output!r}; the model has {', '.join(map(repr, graph.output_names))}"
        )
    y = graph.outputs[graph.output_names.index(output)]
    if y.type.dtype is None or not is_float(y.type.dtype) or y.type.known_shape is None:
        raise ModelError(f"output {output!r} is {y.type}, and a loss needs real numbers of a known rank")
    graph = replace(graph, outputs=(y,), output_names=(output,))
    type_ = TensorType(y.type.dtype, y.type.shape)
    if name == "mse":
        return MeanSquaredError(type_), graph
    graph, softmax_axis = _without_final_softmax(graph)
    wide = [axis for axis, size in enumerate(type_.shape) if size != 1 and (axis or type_.rank == 1)]
    axis = next((a for a in (class_axis, softmax_axis, *wide[::-1]) if a is not None), None)
    if axis is None or not -type_.rank <= axis < type_.rank or type_.shape[axis] == 1:
        where = "" if class_axis is None else f" along axis {class_axis}"
        raise ModelError(f"cross_entropy needs two or more classes{where}, and output {output!r} is {type_}")
    return CrossEntropy(type_, axis % type_.rank), graph


def _without_final_softmax(graph: Graph) -> tuple[Graph, int | None]:
    """With that Softmax's axis, if it is one of the output's."""
    producers = {operation.outputs[0]: operation for operation in graph.operations}
    last = producers.get(graph.outputs[0])
    while last and last.type in _RESHAPES:
        last = producers.get(last.operands[0])
    if not last or last.type != "Softmax":
        return graph, None
    identity = replace(last, type="Identity", attributes={})
    operations = tuple(identity if operation is last else operation for operation in graph.operations)
    keeps_axes = last.outputs[0].type.known_shape == graph.outputs[0].type.shape
    return replace(graph, operations=operations), last.attributes["axis"] if keeps_axes else None


def _known_sizes(shape: Sequence[Any], sizes: Mapping[str, int]) -> list[int] | None:
    return [evaluate(dim, sizes) for dim in shape] if names_in(shape) <= sizes.keys() else None


def _checked_target(
    target: Any, dtype: np.dtype | None, shape: Shape, sizes: Mapping[str, int]
) -> np.ndarray:
    """Flat. It is never broadcast, though axes of one element may come or go."""
    array = convert_input(Operand("target", TensorType(dtype, shape)), target)
    expected = _known_sizes(shape, sizes)
    if expected is not None and [n for n in expected if n != 1] != [n for n in array.shape if n != 1]:
        kind = "class indices" if array.dtype.kind == "i" else "numbers"
        raise InputError(f"the target must be {kind} of shape {expected}, and has shape {list(array.shape)}")
    if not array.size:
        raise InputError("the batch is empty")
    return array.ravel()
