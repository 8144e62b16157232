"""How an expansion is declared: as a function of the node's inputs and attributes, like an operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from dataflow_rt.frontends.onnx.node import Node, Translate, Translated, translates
from dataflow_rt.ir.graph import Operand

DOMAIN = "com.microsoft"


def expands(*names: str) -> Callable[[Translate], Translate]:
    """Whatever the function does not name is refused, so that no input or attribute is silently ignored."""

    def register(expand: Translate) -> Translate:
        translates(*(f"{DOMAIN}.{name}" for name in names))(checked(expand))
        return expand

    return register


def checked(expand: Translate) -> Translate:
    parameters = list(inspect.signature(expand).parameters.values())[1:]
    inputs = [p for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    attributes = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
    kinds = {p.kind for p in parameters}

    def translate(node: Node) -> Translated:
        given = node.inputs if inspect.Parameter.VAR_POSITIONAL in kinds else node.inputs[: len(inputs)]
        if any(node.inputs[len(given) :]):
            raise ValueError(f"only its first {len(inputs)} inputs are supported")
        if inspect.Parameter.VAR_KEYWORD not in kinds and (strangers := node.attributes.keys() - attributes):
            raise ValueError(f"its attribute {min(map(str, strangers))!r} is not supported")
        missing = [p for index, p in enumerate(inputs) if node.input(index) is None]
        missing += [p for name, p in attributes.items() if name not in node.attributes]
        if required := [p.name for p in missing if p.default is p.empty]:
            raise ValueError(f"it needs {required[0]!r}")
        return expand(node, *given, **node.attributes)

    return translate


def refuse(**features: Any) -> None:
    if used := [name for name, value in features.items() if value]:
        raise ValueError(f"{used[0]} is not supported; export the model without it")


def plus(node: Node, x: Operand, *terms: Operand | None) -> Operand:
    for term in filter(None, terms):
        x = node.op("Add", x, term)
    return x


def times(node: Node, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else node.op("Mul", x, cast_like(node, factor, x))


def cast_like(node: Node, value: float, x: Operand) -> Operand:
    if x.type.dtype is None:
        return node.op("CastLike", value, x)
    return node.builder.constant(value, x.type.dtype)


def size(node: Node, x: Operand, axis: int) -> Operand:
    """One size of a tensor, with shape [1]."""
    return node.op("Shape", x, start=axis, end=axis + 1 or None)


def count_to(node: Node, end: Operand) -> Operand:
    return node.op("Range", 0, node.op("Squeeze", end), 1)


def reshape(node: Node, x: Operand, *sizes: Operand | list[int]) -> Operand:
    return node.op("Reshape", x, node.op("Concat", *sizes, axis=0), allowzero=1)
