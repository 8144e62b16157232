"""If, While and variables. A variable is one more value that branches and loops hand on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow_rt.frontends.tflite.node import Node, Translated, translates
from dataflow_rt.frontends.tflite.scope import Scope
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import Shape, Sym, name_of, unknown
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.control_flow import Signature, common_shape

_COUNTERS = [TensorType(np.dtype(np.int64), ()), TensorType(np.dtype(bool), ())]


def _tensors(values: Sequence[Any]) -> list[Operand]:
    return [value for value in values if isinstance(value, Operand)]


def _with_tensors(values: Sequence[Any], tensors: Sequence[Operand]) -> list[Any]:
    """The values with other tensors in place of theirs. Names of resources stay."""
    replacements = iter(tensors)
    return [next(replacements) if isinstance(value, Operand) else value for value in values]


def _call(node: Node, scope: Scope, option: str, inputs: Sequence[Any]) -> list[Any]:
    return scope.call(scope.model.file.subgraph(node.option(f"{option}SubgraphIndex")), inputs)


def _named(shape: Shape | None) -> Shape | None:
    """A body can only refer to sizes by name, so each expression gets one."""
    return shape and tuple(unknown() if isinstance(dim, Sym) and not name_of(dim) else dim for dim in shape)


def _close(
    node: Node, types: Sequence[TensorType], fill: Callable[[Scope, list[Operand]], list[Any]]
) -> Graph:
    """A body, whose last inputs and outputs are the variables."""
    builder, names = GraphBuilder(node.name), list(node.scope.variables)
    inputs = [builder.input(f"input_{i}", x.dtype, _named(x.known_shape)) for i, x in enumerate(types)]
    own = len(inputs) - len(names)
    scope = replace(node.scope, builder=builder, variables=dict(zip(names, inputs[own:], strict=True)))
    outputs = _tensors(fill(scope, inputs[:own]))
    for index, output in enumerate([*outputs, *(scope.variables[name] for name in names)]):
        builder.output(f"output_{index}", output)
    return builder.build()


def _keep_variables(node: Node, results: Sequence[Operand]) -> Sequence[Operand]:
    own = len(results) - len(node.scope.variables)
    node.scope.variables.update(zip(list(node.scope.variables), results[own:], strict=True))
    return results[:own]


@translates("IF", stored=True)
def if_(node: Node) -> Translated:
    condition, *given = node.inputs
    captured = [*_tensors(given), *node.scope.variables.values()]

    def branch(option: str) -> Graph:
        types = [x.type for x in captured]
        return _close(
            node, types, lambda scope, inputs: _call(node, scope, option, _with_tensors(given, inputs))
        )

    then, otherwise = branch("then"), branch("else")
    results = node.ops("If", len(then.outputs), condition, *captured, then_branch=then, else_branch=otherwise)
    return _keep_variables(node, results)


@translates("WHILE", stored=True)
def while_(node: Node) -> Translated:
    def goes_on(scope: Scope, values: Sequence[Any]) -> Operand:
        (condition,) = _call(node, scope, "cond", values)
        return scope.builder.op("Reshape", condition, np.empty(0, np.int64))

    def iteration(scope: Scope, inputs: list[Operand]) -> list[Any]:
        values = _call(node, scope, "body", _with_tensors(node.inputs, inputs[len(_COUNTERS) :]))
        return [goes_on(scope, values), *values]

    condition = goes_on(node.scope, node.inputs)
    states = [*_tensors(node.inputs), *node.scope.variables.values()]
    types = [TensorType(x.type.dtype, _named(x.type.known_shape)) for x in states]
    while True:  # Sizes that an iteration changes are made free, until it changes no others.
        body = _close(node, _COUNTERS + types, iteration)
        widened = [_covering(old, new.type) for old, new in zip(types, body.outputs[1:], strict=True)]
        if all(new is old for new, old in zip(widened, types, strict=True)):
            break
        types = widened
    results = node.ops("Loop", len(states), None, condition, *states, body=body, signature=Signature.of(body))
    return _with_tensors(node.inputs, _keep_variables(node, results))


def _covering(before: TensorType, after: TensorType) -> TensorType:
    shape = common_shape(before.known_shape, after.known_shape)
    if before.known_shape is None:
        return before
    if shape is not None and all(
        old == new or "?" in str(old) for old, new in zip(before.shape, shape, strict=True)
    ):
        return before
    return TensorType(before.dtype, shape)


@translates("STABLEHLO_COMPOSITE", stored=True)
def composite(node: Node) -> Translated:
    return _call(node, node.scope, "decomposition", node.inputs)


@translates("CALL_ONCE", stored=True)
def initialise(node: Node) -> Translated:
    """Variables that the caller passes in keep those values."""
    given = dict(node.scope.variables)
    _call(node, node.scope, "init", ())
    node.scope.variables.update(given)
    return ()


@translates("VAR_HANDLE", stored=True)
def handle(node: Node) -> Translated:
    parts = (node.option(name, b"").decode(errors="replace") for name in ("container", "sharedName"))
    return ["/".join(filter(None, parts))]


@translates("READ_VARIABLE", stored=True)
def read_variable(node: Node) -> Translated:
    if node.inputs[0] not in node.scope.variables:
        raise ValueError(f"the variable {node.inputs[0]!r} is read before anything is assigned to it")
    return node.scope.variables[node.inputs[0]]


@translates("ASSIGN_VARIABLE", stored=True)
def assign_variable(node: Node) -> Translated:
    name, value = node.inputs
    if not isinstance(name, str) or not isinstance(value, Operand):
        raise ValueError("it needs a resource and a tensor")
    node.scope.variables[name] = value
    node.scope.model.resources.setdefault(name, node.tensor(1))
    return ()
