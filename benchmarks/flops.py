"""A model's nominal arithmetic: two operations for each multiply-add of its convolutions and products.

Nominal means as the file spells it, so a kernel that saves multiplications (Winograd) can pass the FMA peak.
"""

import math
from pathlib import Path

import onnx

from benchmarks.feeds import Arrays
from benchmarks.peers import onnxruntime_session

_COUNTED = {"Conv", "ConvInteger", "Gemm", "MatMul", "MatMulInteger"}


def count_flops(path: Path, inputs: Arrays) -> int:
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type in _COUNTED]
    shapes = _shapes_in_a_run(model, {name for n in nodes for name in (*n.input[:2], n.output[0])}, inputs)
    return sum(2 * math.prod(shapes[node.output[0]]) * _terms_per_output(node, shapes) for node in nodes)


def _terms_per_output(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    left, right = shapes[node.input[0]], shapes[node.input[1]]
    if node.op_type.startswith("Conv"):
        return math.prod(right[1:])
    transposed = any(attribute.name == "transA" and attribute.i for attribute in node.attribute)
    return left[0] if transposed else left[-1]


def _shapes_in_a_run(model: onnx.ModelProto, names: set[str], inputs: Arrays) -> dict[str, list[int]]:
    """Ask a run for tensors' shapes, since ONNX's own inference loses them in exporters' Reshape chains."""
    outputs = {name: f"shape of {name}" for name in names}
    for name, output in outputs.items():
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [output]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(output, onnx.TensorProto.INT64, [None]))
    shapes = onnxruntime_session(model.SerializeToString(), threads=1).run(list(outputs.values()), inputs)
    return {name: shape.tolist() for name, shape in zip(outputs, shapes, strict=True)}
