"""A small classifier and data for it."""

import numpy as np

import dataflow_rt as dfrt
from tests.core.checks import normal


def classifier(batch="batch", last=None, middle="Relu", seed=0):
    b = dfrt.GraphBuilder()

    def weight(name, *shape):
        return b.constant(normal(*shape, seed=seed) / 4, name=name)

    x = b.input("x", "float32", (batch, 2, 8, 8))
    x = b.op("Conv", x, weight("body.weight", 6, 2, 3, 3), weight("body.bias", 6), name="body")
    x = b.op("MaxPool", b.op(middle, x, name="middle"), kernel_shape=(2, 2), strides=(2, 2), name="pool")
    y = b.op(
        "Gemm",
        b.op("Flatten", x),
        weight("head.weight", 3, 54),
        weight("head.bias", 3),
        transB=1,
        name="head",
    )
    b.output("y", b.op(last, y) if last else y)
    return b.build()


def batch(rows=4, seed=0):
    return {"x": normal(rows, 2, 8, 8, seed=seed)}, np.random.default_rng(seed).integers(0, 3, rows)


def assert_same_weights(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(found[name], weight, rtol=0, atol=tolerance, err_msg=name)


def on_onnxruntime(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs)
