"""Which of a model's constants are weights, and the model with the chosen ones as inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from dataflow_rt.errors import Error, ModelError
from dataflow_rt.frontends.loading import load
from dataflow_rt.ir.builder import constant_operand
from dataflow_rt.ir.graph import Graph, Operand, Operation, unique_name
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.passes.dead_code import remove_dead_code
from dataflow_rt.passes.simplify import permutation

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LAYERS = (*_PRODUCTS, "BatchNormalization", "LayerNormalization", "PRelu")
_TRAINED_DTYPES = (np.float32, np.float64)
# Exporters write attention masks with this, or anything larger.
_MASK_VALUE = 1e4
_MOST_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Weight:
    """`operand` is an input of the template. `order` lists its axes as training keeps them in memory."""

    operand: Operand
    order: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.operand.name

    @property
    def back(self) -> tuple[int, ...]:
        return tuple(np.argsort(self.order).tolist())


@dataclass(frozen=True)
class Template:
    """A model as it was loaded, except that its trained weights follow its own inputs."""

    graph: Graph
    weights: tuple[Weight, ...]

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.graph.inputs[: -len(self.weights)]

    def filled(self, values: Mapping[str, np.ndarray]) -> Graph:
        constants = {w.operand: constant_operand(values[w.name], w.name) for w in self.weights}
        return replace(_substituted(self.graph, constants), inputs=self.inputs)


def load_trainable(source: Any) -> Graph:
    return _widened(remove_dead_code(load(source)))


def _find_constants(graph: Graph) -> dict[str, Operand]:
    """Every constant that could be trained, in the order of use, under a name of its own."""
    found = dict.fromkeys(x for operation in graph.operations for x in _trainable_inputs(operation))
    taken = Counter(x.name for x in graph.inputs)
    return {unique_name(operand.name, taken): operand for operand in found}


def choose_weights(graph: Graph, train: Sequence[str] | None, freeze: Sequence[str]) -> dict[str, Operand]:
    """A pattern takes the weights that it matches. Only its exact name takes any other constant."""
    constants = _find_constants(graph)
    in_layers = _layer_parameters(graph)
    weights = [name for name, x in constants.items() if _is_weight(x, x in in_layers)]

    def matching(patterns: Iterable[str]) -> set[str]:
        names = set()
        for pattern in patterns:
            matches = [pattern] if pattern in constants else [n for n in weights if fnmatchcase(n, pattern)]
            if not matches:
                raise Error(f"no weight matches {pattern!r}; {_describe(weights)}")
            names.update(matches)
        return names

    chosen = (set(weights) if train is None else matching(train)) - matching(freeze)
    if not chosen:
        raise ModelError(f"there is nothing to train; {_describe(weights)}")
    return {name: x for name, x in constants.items() if name in chosen}


def make_template(graph: Graph, chosen: Mapping[str, Operand]) -> Template:
    inputs = {x: Operand(name, TensorType(x.type.dtype, x.type.shape)) for name, x in chosen.items()}
    consumers = graph.consumers()
    weights = tuple(Weight(new, _best_order(old, consumers)) for old, new in inputs.items())
    return Template(replace(_substituted(graph, inputs), inputs=(*graph.inputs, *inputs.values())), weights)


def _widened(graph: Graph) -> Graph:
    """Weights that are stored as float16, and cast to float32 for use, become float32."""
    widened = {
        op.outputs[0]: constant_operand(x.type.contents.astype(np.float32), x.name)
        for op in graph.operations
        if op.type == "Cast" and (x := op.operands[0]).is_constant and not x.is_literal
        if x.type.dtype == np.float16 and op.outputs[0].type.dtype == np.float32
    }
    operations = tuple(
        replace(op, inputs=tuple(x and widened.get(x, x) for x in op.inputs))
        for op in graph.operations
        if op.outputs[0] not in widened or op.outputs[0] in graph.outputs
    )
    return replace(graph, operations=operations)


def _covered_inputs(operation: Operation) -> float:
    """How many leading inputs are numbers to learn, as opposed to bounds, scales and statistics."""
    if "uantize" in operation.type:
        return 0
    gradient = find_operator(operation.type).gradient
    # The weights of an operator with no gradient count, so that it is named and not passed over.
    return gradient.inputs if gradient else 1 if operation.type == "Resize" else len(operation.inputs)


def _trainable_inputs(operation: Operation) -> list[Operand]:
    covered = [x for index, x in enumerate(operation.inputs) if x and index < _covered_inputs(operation)]
    return [x for x in covered if x.is_constant and x.type.dtype in _TRAINED_DTYPES and x.type.size]


def _substituted(graph: Graph, new: Mapping[Operand, Operand]) -> Graph:
    """A constant that is also, say, a batch norm's mean stays as it is there."""

    def inputs(op: Operation) -> tuple[Operand | None, ...]:
        return tuple(x and new.get(x, x) if at < _covered_inputs(op) else x for at, x in enumerate(op.inputs))

    operations = tuple(replace(operation, inputs=inputs(operation)) for operation in graph.operations)
    return replace(graph, operations=operations, outputs=tuple(new.get(x, x) for x in graph.outputs))


def _layer_parameters(graph: Graph) -> set[Operand]:
    """What layers read, and biases that are added to a product."""
    products = {op.outputs[0] for op in graph.operations if op.type in _PRODUCTS}
    found: set[Operand] = set()
    for op in reversed(graph.operations):
        is_bias = op.type == "Add" and not products.isdisjoint(op.operands)
        if op.type in _LAYERS or (op.type == "Transpose" and op.outputs[0] in found):
            found.update(op.operands)
        elif is_bias:
            found.update(x for x in op.operands if x.is_constant and x.type.rank == 1)
    return found


def _is_weight(x: Operand, is_in_layer: bool) -> bool:
    value = x.type.contents
    return is_in_layer or (
        value.size > 1 and not x.is_literal and max(value.max(), -value.min()) < _MASK_VALUE
    )


def _best_order(x: Operand, consumers: Mapping[Operand, list[Operation]]) -> tuple[int, ...]:
    """A convolution's filters go last, where both its kernels and its gradient want them."""
    order, reader = tuple(range(x.type.rank)), consumers[x][0]
    axes = order
    if reader.type == "Transpose" and consumers[reader.outputs[0]]:
        axes, x = permutation(reader), reader.outputs[0]
        reader = consumers[x][0]
    return (*axes[2:], axes[1], axes[0]) if reader.type == "Conv" and reader.inputs[1] is x else order


def _describe(weights: Sequence[str]) -> str:
    if not weights:
        return "the model has no float32 or float64 weights, so if it is quantised, train the float original"
    shown = ", ".join(map(repr, weights[-_MOST_NAMES_SHOWN:]))
    return f"the model's weights {'end with' if len(weights) > _MOST_NAMES_SHOWN else 'are'} {shown}"
