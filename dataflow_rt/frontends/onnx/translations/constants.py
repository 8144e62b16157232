"""Nodes that need no operation."""

from __future__ import annotations

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ir.builder import constant_operand

_DTYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


@translates("Constant")
def constant(node: Node) -> Translated:
    if len(node.attributes) != 1:
        raise ValueError(f"it needs exactly one value, and has {sorted(node.attributes)}")
    ((kind, value),) = node.attributes.items()
    return constant_operand(np.asarray(value, _DTYPES.get(kind.removesuffix("s"))), node.outputs[0])


@translates("Identity")
def identity(node: Node) -> Translated:
    return node.inputs
