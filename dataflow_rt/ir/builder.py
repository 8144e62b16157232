"""Builds operand graphs, by hand or for a frontend, inferring each type as it goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from dataflow_rt.errors import ModelError
from dataflow_rt.ir.dims import Dim, Sym, name_of, names_in, symbol, unknown
from dataflow_rt.ir.graph import Graph, Operand, Operation, types_of
from dataflow_rt.ir.inference import infer_outputs
from dataflow_rt.ir.types import Container, Quantization, TensorType
from dataflow_rt.ops.registry import find_operator


class GraphBuilder:
    """Operators have their newest ONNX names and meanings.

    >>> builder = GraphBuilder()
    >>> x = builder.input("x", "float32", ("batch", 4))
    >>> builder.output("y", builder.op("Relu", builder.op("Add", x, 1)))
    >>> builder.build()
    <Graph (x: float32[batch, 4]) -> y; 2 operations>
    """

    def __init__(self, name: str = "graph") -> None:
        self.name = name
        self.inputs: list[Operand] = []
        self.outputs: list[tuple[str, Operand]] = []
        self.operations: list[Operation] = []
        self._own: set[Operand] = set()

    def input(
        self,
        name: str,
        dtype: DTypeLike | None,
        shape: Sequence[Dim | str | None] | None,
        *,
        quantization: Quantization | None = None,
        container: Container = "",
    ) -> Operand:
        """A string names a size, None is a size of its own, and a shape of None is any shape."""
        if any(operand.name == name for operand in self.inputs):
            raise ModelError(f"the graph has two inputs called {name!r}")
        dims = None if shape is None or container else tuple(_as_dim(name, dim) for dim in shape)
        type_ = TensorType(None if dtype is None else np.dtype(dtype), dims, container=container)
        self.inputs.append(Operand(name, type_, quantization=quantization))
        self._own.add(self.inputs[-1])
        return self.inputs[-1]

    def constant(
        self,
        value: ArrayLike,
        dtype: DTypeLike | None = None,
        *,
        name: str = "constant",
        quantization: Quantization | None = None,
    ) -> Operand:
        """Python floats become float32. An array that can still be written is copied."""
        array = np.asarray(value, dtype)
        if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        elif array.dtype.kind == "U":
            array = array.astype(object)
        elif array is value and array.flags.writeable:
            array = array.copy()
        return constant_operand(array, name, quantization)

    def dimensions(self, dims: Any, dtype: DTypeLike | None = np.int64) -> Operand | None:
        """A tensor of sizes, if they all follow from those of the graph's inputs."""
        contents = np.asarray(dims, dtype=object)
        names = names_in(contents.flat)
        if not names:
            return self.constant(contents.astype(dtype))
        if not names <= {name_of(dim) for x in self.inputs for dim in x.type.known_shape or ()}:
            return None
        flat = [dim if isinstance(dim, Sym) else int(dim) for dim in contents.flat]
        return self.op("Dimensions", dims=flat, dtype=np.dtype(dtype), shape=contents.shape)

    def op(self, operator: str, /, *inputs: Any, name: str = "", **attributes: Any) -> Operand:
        """Add an operation with one output. Arrays, lists and numbers become constants."""
        return self.add(operator, inputs, attributes, name=name)[0]

    def add(
        self,
        operator: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any] | None = None,
        *,
        outputs: int | Sequence[str] = 1,
        name: str = "",
        quantization: Quantization | None = None,
    ) -> tuple[Operand, ...]:
        """Add an operation with a number of outputs, or with named ones."""
        name = name or f"{operator}_{len(self.operations)}"
        label = f"{operator} node {name!r}"
        definition = find_operator(operator)
        operands = self._as_operands(inputs, definition.elementwise, label)
        attributes = definition.complete_attributes(operands, attributes or {}, label)
        names = [f"{name}:{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
        types = types_of(operands)
        inferred = infer_outputs(definition, types, attributes, len(names), label, ModelError)
        results = tuple(Operand(n, t, False, quantization) for n, t in zip(names, inferred, strict=True))
        self.append(Operation(operator, operands, results, attributes, name))
        return results

    def append(self, operation: Operation) -> None:
        """Take an operation as it is, types included."""
        self.operations.append(operation)
        self._own.update(operation.outputs)

    def adopt_inputs(self, inputs: Sequence[Operand]) -> None:
        """Take another graph's inputs as they are."""
        self.inputs += inputs
        self._own.update(inputs)

    def output(self, name: str, operand: Operand) -> None:
        self._check_own(operand, f"output {name!r}")
        if any(name == known and operand is not other for known, other in self.outputs):
            raise ModelError(f"the graph has two different outputs called {name!r}; rename one")
        self.outputs.append((name, operand))

    def build(self, input_aliases: Mapping[str, str] | None = None) -> Graph:
        if not self.outputs:
            raise ModelError(f"graph {self.name!r} has no outputs")
        names, outputs = zip(*self.outputs, strict=True)
        operations = tuple(self.operations)
        return Graph(tuple(self.inputs), outputs, names, operations, self.name, input_aliases or {})

    def _as_operands(
        self, inputs: Sequence[Any], elementwise: bool, label: str
    ) -> tuple[Operand | None, ...]:
        dtypes = [x.type.dtype for x in inputs if isinstance(x, Operand) and x.type.dtype != np.bool_]
        operands: list[Operand | None] = []
        for value in inputs:
            if isinstance(value, Operand):
                self._check_own(value, label)
            elif value is not None:
                follows = elementwise and dtypes and type(value) in (int, float)
                if follows and np.dtype(dtypes[0]).kind in "iu" and value % 1:
                    raise ModelError(f"{label}: {value} is not an integer, and its operands are {dtypes[0]}")
                value = self.constant(value, dtypes[0] if follows else None)
            operands.append(value)
        while operands and operands[-1] is None:
            operands.pop()
        return tuple(operands)

    def _check_own(self, operand: Operand, user: str) -> None:
        if not operand.is_constant and operand not in self._own:
            raise ModelError(f"{user} uses {operand.name!r}, which belongs to another graph")


def constant_operand(
    array: np.ndarray, name: str = "constant", quantization: Quantization | None = None
) -> Operand:
    """A constant over an array that nobody will write, without a copy."""
    array = array.view()
    array.flags.writeable = False
    return Operand(name, TensorType.of(array), True, quantization)


def _as_dim(input_name: str, dim: Dim | str | None) -> Dim:
    if dim is None:
        return unknown()
    if isinstance(dim, str):
        return symbol(dim)
    if not isinstance(dim, Sym) and dim < 0:
        raise ModelError(f"input {input_name!r} has a size of {dim}; use a name or None for a free size")
    return dim if isinstance(dim, Sym) else int(dim)
