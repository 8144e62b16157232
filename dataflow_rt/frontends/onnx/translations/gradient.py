"""`ai.onnx.preview.training.Gradient`, through the gradients that training uses."""

from __future__ import annotations

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ir.differentiation import differentiate


@translates("ai.onnx.preview.training.Gradient")
def gradient(node: Node) -> Translated:
    """The function from `xs` and `zs` to `y` is run again on the node's inputs, and then backwards."""
    names = [*node.attributes["xs"], *node.attributes.get("zs", ()), node.attributes["y"]]
    *variables, y = (node.scope.find(name, f"Gradient node {node.name!r}") for name in names)
    earlier = list(node.builder.operations)
    # Copies keep the variables apart, should one value be given for two, or one be made from another.
    values = {x: node.op("Identity", given) for x, given in zip(variables, node.inputs, strict=True)}
    for operation in earlier:
        if any(x in values for x in operation.operands):
            inputs = [values.get(x, x) for x in operation.inputs]
            outputs = node.ops(len(operation.outputs), operation.type, *inputs, **operation.attributes)
            values.update(
                {x: new for x, new in zip(operation.outputs, outputs, strict=True) if x not in values}
            )
    xs = [values[x] for x in variables[: len(node.attributes["xs"])]]
    gradients = differentiate(node.builder, node.op("Identity", values.get(y, y)), xs)
    return [
        g or node.op("Expand", node.op("CastLike", 0.0, x), node.op("Shape", x))
        for x, g in zip(xs, gradients, strict=True)
    ]
