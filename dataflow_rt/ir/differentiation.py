"""Reverse-mode differentiation: the backward pass is more operations in the same graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from dataflow_rt.errors import ModelError
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import Undecided
from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.ops.backward import Backward
from dataflow_rt.ops.elements import is_float
from dataflow_rt.ops.registry import BAD_OPERANDS, find_operator

_ADVICE = "train only the weights that come after it"


def differentiate(builder: GraphBuilder, y: Operand, variables: Sequence[Operand]) -> list[Operand | None]:
    """Add the gradient of the sum of y by each variable. It is None where y does not depend on that one."""
    path, varying = _path(builder.operations, y, variables)
    _require_gradients(path)
    gradients: dict[Operand | None, Operand] = {}
    for operation in reversed(path):
        op = Backward(builder, operation)
        if y in operation.outputs:
            gradients[y] = op.filled(y, 1)
        for x, part in _input_gradients(op, [gradients.pop(output, None) for output in operation.outputs]):
            if x in varying:
                gradients[x] = op("Add", gradients[x], part) if x in gradients else part
    return [gradients.get(variable) for variable in variables]


def _path(
    operations: Sequence[Operation], y: Operand, variables: Iterable[Operand]
) -> tuple[list[Operation], Collection[Operand]]:
    """The operations between the variables and y, and the operands that change with the variables."""
    varying = set(variables)
    for operation in operations:
        if not varying.isdisjoint(operation.operands):
            # Quantised numbers stand for real ones, so rounding must be refused, not taken for a dead end.
            quantizes = "Quantize" in operation.type
            varying.update(
                x for x in operation.outputs if quantizes or x.type.dtype is None or is_float(x.type.dtype)
            )
    needed, path = {y} & varying, []
    for operation in reversed(operations):
        if not needed.isdisjoint(operation.outputs) and not varying.isdisjoint(operation.operands):
            path.append(operation)
            needed.update(varying.intersection(operation.operands))
    for operation in path:
        if gradient := find_operator(operation.type).gradient:
            for index, x in enumerate(operation.inputs):
                if x in needed and index >= gradient.inputs:
                    raise ModelError(f"{operation} has no gradient for input {index}, {x.name!r}; {_ADVICE}")
    return path[::-1], needed


def _require_gradients(path: Sequence[Operation]) -> None:
    lacking = {op.type: op for op in path if find_operator(op.type).gradient is None}
    if lacking:
        raise ModelError(f"there is no gradient for {', or '.join(map(str, lacking.values()))}; {_ADVICE}")


def _input_gradients(op: Backward, given: list[Operand | None]) -> list[tuple[Operand, Operand]]:
    operation, definition = op.forward, find_operator(op.forward.type)
    assert definition.gradient is not None
    rule, _, all_outputs = definition.gradient
    if not any(given):
        return []
    try:
        if not all_outputs and any(given[1:]):
            raise ValueError("only its first output has one")
        whole = [g or op.filled(x, 0) for g, x in zip(given, operation.outputs, strict=True)]
        arguments = (op, whole if all_outputs else given[0], *operation.inputs)
        parts = definition.apply(rule, arguments, operation.attributes, len(given))
    except Undecided as cause:
        raise ModelError(f"the gradient of {operation} needs to know {cause}; {_ADVICE}") from cause
    except BAD_OPERANDS as cause:
        raise ModelError(f"there is no gradient for {operation}: {cause}") from cause
    parts = [parts] if parts is None or isinstance(parts, Operand) else parts
    return [(x, part) for x, part in zip(operation.inputs, parts, strict=False) if x and part]
