"""Elementwise operators, comparisons and reductions on real numbers."""

from __future__ import annotations

import numpy as np

from dataflow_rt.frontends.tflite.node import ACTIVATIONS, Node, Translated, translates
from dataflow_rt.frontends.tflite.schema import read_flexbuffer
from dataflow_rt.ir.graph import Operand

_RENAMED = {
    **{name.upper(): name for name in ("Abs", "Add", "Ceil", "Cos", "Div", "Elu", "Equal", "Exp", "Floor")},
    **{name.upper(): name for name in ("Greater", "Less", "Log", "Mul", "Neg", "Pow", "PRelu", "Round")},
    **{name.upper(): name for name in ("Sign", "Sin", "Sqrt", "Sub", "Tanh")},
    "ADD_N": "Sum",
    "AddV2": "Add",
    "BITWISE_XOR": "BitwiseXor",
    "Erf": "Erf",
    "FlexErf": "Erf",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS_EQUAL": "LessOrEqual",
    "LOG_SOFTMAX": "LogSoftmax",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "RANGE": "Range",
    "SELECT_V2": "Where",
}
_REDUCTIONS = {
    "All": "ReduceMin",
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}


@translates(*_RENAMED)
def renamed(node: Node) -> Translated:
    return node.activated(node.op(_RENAMED[node.kind], *node.inputs))


@translates("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def rectifier(node: Node) -> Translated:
    return node.activated(node.inputs[0], ACTIVATIONS[node.kind])


@translates("LEAKY_RELU")
def leaky_relu(node: Node) -> Translated:
    return node.op("LeakyRelu", node.inputs[0], alpha=node.option("alpha"))


@translates("GELU")
def gelu(node: Node) -> Translated:
    return node.op("Gelu", node.inputs[0], approximate="tanh" if node.option("approximate") else "none")


@translates("RSQRT")
def reciprocal_root(node: Node) -> Translated:
    return node.op("Reciprocal", node.op("Sqrt", node.inputs[0]))


@translates("SQUARE", "SQUARED_DIFFERENCE")
def square(node: Node) -> Translated:
    x = node.inputs[0] if node.kind == "SQUARE" else node.op("Sub", *node.inputs)
    return node.op("Mul", x, x)


@translates("NOT_EQUAL")
def not_equal(node: Node) -> Translated:
    return node.op("Not", node.op("Equal", *node.inputs))


@translates("FLOOR_DIV")
def floor_division(node: Node) -> Translated:
    a, b = node.inputs
    if a.type.dtype.kind == "f":
        return node.op("Floor", node.op("Div", a, b))
    return node.op("Div", node.op("Sub", a, node.op("Mod", a, b)), b)


@translates("FLOOR_MOD")
def floor_modulo(node: Node) -> Translated:
    a, b = node.inputs
    if a.type.dtype.kind != "f":
        return node.op("Mod", a, b)
    rest = node.op("Mod", a, b, fmod=1)
    opposed = node.op("Less", node.op("Mul", node.op("Sign", rest), b), 0)
    return node.op("Where", opposed, node.op("Add", rest, b), rest)


@translates("SELECT")
def select(node: Node) -> Translated:
    condition, a, b = node.inputs
    if condition.type.rank == 1 < a.type.rank:  # It chooses whole rows.
        condition = node.op("Unsqueeze", condition, list(range(1, a.type.rank)))
    return node.op("Where", condition, a, b)


@translates("QUANTIZE", "DEQUANTIZE")
def change_of_storage(node: Node) -> Translated:
    return node.cast(node.inputs[0], np.float32)


@translates("CAST", stored=True)
def cast(node: Node) -> Translated:
    return node.cast(node.inputs[0], node.result.dtype)


def keeps_axes(node: Node) -> bool:
    custom = node.option("custom", None)
    return bool(read_flexbuffer(custom).get("keep_dims") if custom else node.option("keepDims"))


@translates(*_REDUCTIONS)
def reduction(node: Node) -> Translated:
    x, axes = node.inputs
    return node.op(_REDUCTIONS[node.kind], x, axes, keepdims=int(keeps_axes(node)), noop_with_empty_axes=1)


@translates("ARG_MAX", "ARG_MIN", stored=True)
def position_of_extreme(node: Node) -> Translated:
    (axis,) = node.ints(1)
    found = node.op("ArgMax" if node.kind == "ARG_MAX" else "ArgMin", node.inputs[0], axis=axis, keepdims=0)
    return node.cast(found, node.result.dtype)


@translates("TOPK_V2", stored=True)
def top_k(node: Node) -> Translated:
    x, count = node.inputs
    values, indices = node.ops("TopK", 2, x, node.op("Reshape", node.cast(count, np.int64), [1]))
    return values, node.cast(indices, node.operator.outputs[1].dtype)


@translates("CUMSUM")
def cumulative_sum(node: Node) -> Operand:
    flags = {name: int(node.option(name)) for name in ("exclusive", "reverse")}
    return node.op("CumSum", *node.inputs, **flags)


@translates("StatelessRandomUniform")
def stateless_uniform(node: Node) -> Translated:
    return node.op("SeededUniform", *node.inputs)
