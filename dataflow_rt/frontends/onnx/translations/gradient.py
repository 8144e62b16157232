"""`ai.onnx.preview.training.Gradient`, through the arithmetic operators."""

from __future__ import annotations

from collections.abc import Callable

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ir.graph import Operand

# The gradient of each input, from the output's gradient and the inputs.
_RULES: dict[str, Callable[..., tuple[Operand, ...]]] = {
    "Add": lambda op, g, a, b: (g, g),
    "Sub": lambda op, g, a, b: (g, op("Neg", g)),
    "Mul": lambda op, g, a, b: (op("Mul", g, b), op("Mul", g, a)),
    "Div": lambda op, g, a, b: (op("Div", g, b), op("Neg", op("Div", op("Mul", g, a), op("Mul", b, b)))),
    "Neg": lambda op, g, a: (op("Neg", g),),
}


@translates("ai.onnx.preview.training.Gradient")
def gradient(node: Node) -> Translated:
    """The function from `xs` and `zs` to `y` is run again on the node's inputs, and then backwards."""
    names = [*node.attributes["xs"], *node.attributes.get("zs", ()), node.attributes["y"]]
    *variables, y = (node.scope.find(name, f"Gradient node {node.name!r}") for name in names)
    values = dict(zip(variables, node.inputs, strict=True))
    needed, path = {y}, []
    for operation in reversed(node.builder.operations):
        if any(x in needed and x not in values for x in operation.outputs):
            if operation.type not in _RULES:
                raise ValueError(f"it can pass through {', '.join(_RULES)}, and not through {operation}")
            needed.update(operation.operands)
            path.append(operation)
    for operation in reversed(path):
        values[operation.outputs[0]] = node.op(
            operation.type, *(values.get(x, x) for x in operation.operands)
        )

    def filled(x: Operand, number: float) -> Operand:
        x = values.get(x, x)
        return node.op("Expand", node.op("CastLike", number, x), node.op("Shape", x))

    gradients = {y: filled(y, 1.0)}
    for operation in path:
        inputs = [values.get(x, x) for x in operation.operands]
        parts = _RULES[operation.type](node.op, gradients[operation.outputs[0]], *inputs)
        for x, value, part in zip(operation.operands, inputs, parts, strict=True):
            part = _summed_to(node, part, value)
            gradients[x] = node.op("Add", gradients[x], part) if x in gradients else part
    return [gradients.get(x) or filled(x, 0.0) for x in variables[: len(node.attributes["xs"])]]


def _summed_to(node: Node, gradient: Operand, x: Operand) -> Operand:
    """Undo broadcasting."""
    sizes = [1] * (gradient.type.rank - x.type.rank) + list(x.type.shape)
    if axes := [
        axis for axis, size in enumerate(sizes) if size != gradient.type.shape[axis] and int(size) == 1
    ]:
        return node.op("Reshape", node.op("ReduceSum", gradient, axes), node.op("Shape", x), allowzero=1)
    return gradient
