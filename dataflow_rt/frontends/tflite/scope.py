"""Translates one subgraph, operator by operator, into a builder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.tflite.node import ON_REALS, ON_STORED, Node
from dataflow_rt.frontends.tflite.quantized import dequantized, quantized
from dataflow_rt.frontends.tflite.schema import FileOperator, FileTensor, ModelFile, Subgraph
from dataflow_rt.frontends.tflite.weights import constant_value
from dataflow_rt.ir.builder import GraphBuilder, constant_operand
from dataflow_rt.ir.dims import Dim, Undecided
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.registry import BAD_OPERANDS

_DEEPEST_NESTING = 32
# A subgraph is translated at each use, so a few that each use the next twice would never finish.
_MOST_OPERATORS = 200_000


@dataclass
class Import:
    """What the scopes of one model share. `batch` stands where the file has a leading size of 1."""

    file: ModelFile
    batch: Dim = 1
    operators: int = 0
    constants: dict[FileTensor, Operand] = field(default_factory=dict)
    resources: dict[str, FileTensor] = field(default_factory=dict)  # A tensor of each one's type.


@dataclass(frozen=True)
class Scope:
    """`variables` holds the newest value of each variable tensor, and of each resource by its name."""

    model: Import
    builder: GraphBuilder
    variables: dict[FileTensor | str, Operand] = field(default_factory=dict)
    depth: int = 0

    def call(self, subgraph: Subgraph, inputs: Sequence[Any]) -> list[Any]:
        """Its outputs. A value is an operand, or the name of a resource."""
        if self.depth > _DEEPEST_NESTING:
            raise ModelError(f"subgraphs are nested over {_DEEPEST_NESTING} deep, or one calls itself")
        if len(inputs) != len(subgraph.inputs):
            raise ModelError(f"{subgraph.name!r} takes {len(subgraph.inputs)} inputs, and has {len(inputs)}")
        inner = replace(self, depth=self.depth + 1)
        values = dict(zip(subgraph.inputs, inputs, strict=True))
        for operator in subgraph.operators:
            self.model.operators += 1
            if self.model.operators > _MOST_OPERATORS:
                raise ModelError(f"the model comes to over {_MOST_OPERATORS} operators")
            given = tuple(tensor and self._value(tensor, values) for tensor in operator.inputs)
            values.update(zip(operator.outputs, inner._translate(operator, given), strict=False))
        return [self._value(tensor, values) for tensor in subgraph.outputs]

    def _value(self, tensor: FileTensor, values: dict[FileTensor, Any]) -> Any:
        if tensor in self.variables:
            return self.variables[tensor]
        if tensor in values:
            return values[tensor]
        if tensor.data is None and not tensor.is_variable and 0 not in tensor.shape:
            raise ModelError(f"tensor {tensor.name!r} is used, but it has no data and nothing computes it")
        if tensor not in self.model.constants:
            self.model.constants[tensor] = constant_operand(constant_value(tensor), tensor.name)
        return self.model.constants[tensor]

    def _translate(self, operator: FileOperator, inputs: tuple[Any, ...]) -> Sequence[Any]:
        node = Node(self, operator, operator.outputs[0].name if operator.outputs else operator.kind, inputs)
        try:
            with np.errstate(all="ignore"):
                results = _on_stored(node)
                results = _on_reals(node) if results is None else results
            _check_results(operator, results)
        except Undecided as cause:
            raise ModelError(
                f"{node.kind} operator {node.name!r} needs to know {cause} at loading"
            ) from cause
        except (*BAD_OPERANDS, AttributeError, KeyError) as cause:
            raise ModelError(f"{node.kind} operator {node.name!r}: {cause}") from cause
        return results


def _listed(results: Any) -> Sequence[Any] | None:
    return [results] if isinstance(results, Operand) else results


def _on_stored(node: Node) -> Sequence[Any] | None:
    return _listed(ON_STORED[node.kind](node)) if node.kind in ON_STORED else None


def _on_reals(node: Node) -> Sequence[Any]:
    if node.kind not in ON_REALS:
        raise ValueError("it is not supported" + (" for these types" if node.kind in ON_STORED else ""))
    pairs = zip(node.inputs, node.operator.inputs, strict=True)
    reals = tuple(tensor and dequantized(node, x, tensor) for x, tensor in pairs)
    results = _listed(ON_REALS[node.kind](replace(node, inputs=reals))) or ()
    return [quantized(node, x, tensor) for x, tensor in zip(results, node.operator.outputs, strict=False)]


def _check_results(operator: FileOperator, results: Sequence[Any]) -> None:
    if len(results) < len(operator.outputs):
        raise ValueError(f"it has {len(results)} outputs, and the file lists {len(operator.outputs)}")
    for x, tensor in zip(results, operator.outputs, strict=False):
        if isinstance(x, Operand) and x.type.dtype != tensor.dtype:
            raise ValueError(f"it gives {x.type.dtype}, and {tensor.name!r} is {tensor.dtype}")
