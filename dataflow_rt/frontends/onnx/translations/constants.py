"""Nodes that need no operation."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ir.builder import constant_operand

_DTYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


@translates("Constant")
def constant(node: Node) -> Translated:
    if len(node.attributes) != 1:
        raise ValueError(f"it needs exactly one value, and has {sorted(node.attributes)}")
    ((kind, value),) = node.attributes.items()
    array = np.asarray(value, _DTYPES.get(kind.removesuffix("s")))
    return replace(constant_operand(array, node.outputs[0]), is_literal=True)


@translates("Identity")
def identity(node: Node) -> Translated:
    """PyTorch stores equal weights once, and names the others this way. In training they part."""
    (x,) = node.inputs
    return replace(x, name=node.outputs[0]) if x.is_constant and node.outputs else x
