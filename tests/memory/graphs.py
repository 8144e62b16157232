"""Small models for the memory tests, and what they should give."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import dataflow_rt as dfrt

WIDTH = 64


def weights(seed, layers=3):
    return np.random.default_rng(seed).normal(0, 0.2, (layers, WIDTH, WIDTH)).astype(np.float32)


def rows(count):
    return {"x": np.random.default_rng(count).normal(size=(count, WIDTH)).astype(np.float32)}


def expected(inputs, seed=0):
    y = inputs["x"].astype(np.float64)
    for w in weights(seed):
        y = np.tanh(y @ w)
    return y


def assert_right(outputs, inputs, seed=0):
    np.testing.assert_allclose(outputs["y"], expected(inputs, seed), atol=1e-5)


def layers(seed=0, batch="batch"):
    builder = dfrt.GraphBuilder()
    y = builder.input("x", np.float32, (batch, WIDTH))
    for w in weights(seed):
        y = builder.op("Tanh", builder.op("MatMul", y, w))
    builder.output("y", y)
    return builder.build()


def onnx_layers(seed=0, names=("x", "a", "b", "y"), batch="batch"):
    nodes, tensors = [], []
    for index, w in enumerate(weights(seed)):
        tensors.append(numpy_helper.from_array(w, f"w{index}"))
        source, target = names[index : index + 2]
        nodes.append(helper.make_node("MatMul", [source, f"w{index}"], [f"p{index}"], name=f"to {target}"))
        nodes.append(helper.make_node("Tanh", [f"p{index}"], [target]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, WIDTH]) for name in names[::3])
    graph = helper.make_graph(nodes, "layers", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
