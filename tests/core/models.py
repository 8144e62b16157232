"""Models that several tests run."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.core.checks import graph_of, normal


def layers():
    """Two branches and a table lookup, which fails on a bad index. Rows are independent."""

    def body(b, x, ids):
        ids = b.op("Cast", ids, to=np.dtype("int64"))
        left, right = (b.op("Relu", b.op("MatMul", x, normal(64, 64, seed=seed) / 8)) for seed in (1, 2))
        return b.op("Add", b.op("Softmax", left), b.op("Gather", normal(10, 64), ids)), right

    return graph_of(body, x=("batch", 64), ids=("batch",))


def layers_inputs(batch, seed=0):
    return {"x": normal(batch, 64, seed=seed), "ids": np.arange(batch, dtype=np.float32) % 10}


def small_inception():
    """An ONNX model as an exporter writes it, for any batch and any image size."""
    nodes, weights = [], []

    def node(operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else weight(x) for x in inputs]
        nodes.append(helper.make_node(operator, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(array):
        weights.append(numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    def conv(x, depth, filters, height=1, width=1, stride=1):
        w = normal(filters, depth, height, width, seed=len(nodes)) * (2 / (depth * height * width)) ** 0.5
        y = node("Conv", x, w, pads=[height // 2, width // 2] * 2, strides=[stride] * 2)
        scale, bias, mean, variance = normal(4, filters, seed=len(nodes)) / 8
        return node("Relu", node("BatchNormalization", y, 1 + scale, bias, mean, 1 + variance))

    def block(x, depth):
        pooled = node("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4)
        branches = [
            conv(x, depth, 24),
            conv(conv(x, depth, 32), 32, 48, 3, 3),
            conv(conv(conv(x, depth, 12), 12, 12, 1, 7), 12, 14, 7, 1),
            conv(pooled, depth, 10),
        ]
        return node("Concat", *branches, axis=1)

    x = block(conv("image", 3, 20, 5, 5, stride=2), 20)
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    x = node("Flatten", node("GlobalAveragePool", node("Add", block(x, 96), x)))
    logits = node("Gemm", x, normal(10, 96) / 10, normal(10), transB=1)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, "height", "width"])
    output = helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "inception", [image], [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
