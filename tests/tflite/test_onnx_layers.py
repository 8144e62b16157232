"""ONNX's quantised operators become the same integer layers, and keep their own meaning."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.ir.interpreter import interpret
from tests.tflite.cases import RANDOM, any_bytes, integers, normal
from tests.tflite.files import assert_agrees, run

BYTES = pytest.mark.parametrize("dtype", ["int8", "uint8"])
CONVOLUTIONS = [
    ((2, 5, 9, 8), (19, 5, 3, 3), {"pads": (1, 0, 2, 1), "strides": (2, 1)}),
    ((1, 24, 7, 7), (24, 1, 3, 3), {"pads": (1, 1, 1, 1), "group": 24}),
    ((2, 6, 40), (10, 3, 5), {"group": 2, "dilations": (2,)}),
    ((2, 6, 40), (6, 1, 5), {"group": 6, "pads": (4, 0)}),
    ((1, 8, 30, 30), (200, 8, 1, 1), {}),
]


def check(x, build, operators, steps=0):
    """The compiled graph has just these operators, and agrees with the graph as written."""
    builder = dfrt.GraphBuilder()
    builder.output("y", build(builder, builder.input("x", x.dtype, x.shape)))
    graph = builder.build()
    model = dfrt.compile(graph)
    assert {operation.type for operation in model.engine.graph.operations} == operators
    assert_agrees(run(model, [x]), interpret(graph, [x]), steps)


def encoding(dtype, scale, *shape):
    scales = (scale * RANDOM.uniform(0.5, 1.5, shape)).astype(np.float32)
    return scales, (integers(*shape) + 128 * (dtype == "uint8")).astype(dtype)


@BYTES
@pytest.mark.parametrize(("x", "w", "attributes"), CONVOLUTIONS)
def test_convolutions(dtype, x, w, attributes):
    x, w, bias = any_bytes(dtype, *x), any_bytes(dtype, *w), integers(w[0], low=-999, high=999)
    of_x, of_w, of_y = encoding(dtype, 0.1), encoding(dtype, 0.01, len(w)), encoding(dtype, 0.6)
    check(
        x, lambda b, x: b.op("QLinearConv", x, *of_x, w, *of_w, *of_y, bias, **attributes), {"QuantizedConv"}
    )
    check(x, lambda b, x: b.op("ConvInteger", x, w, of_x[1], of_w[1], **attributes), {"ConvInteger"})

    def between_conversions(b, x):
        real_bias = b.op("DequantizeLinear", bias, of_x[0] * of_w[0], axis=0)
        reals = b.op("DequantizeLinear", x, *of_x), b.op("DequantizeLinear", w, *of_w, axis=0), real_bias
        return b.op("QuantizeLinear", b.op("Relu", b.op("Conv", *reals, **attributes)), *of_y)

    check(x, between_conversions, {"QuantizedConv"}, steps=1)


@BYTES
@pytest.mark.parametrize("zero_point", [0, 127, 128, 255])
def test_matrix_products(dtype, zero_point):
    x, w = any_bytes(dtype, 3, 17, 70), any_bytes(dtype, 70, 131)
    of_x, of_y = encoding(dtype, 0.1), encoding(dtype, 4)
    of_w = np.float32(0.01), np.uint8(zero_point).view(dtype)
    check(x, lambda b, x: b.op("QLinearMatMul", x, *of_x, w, *of_w, *of_y), {"QuantizedMatMul"})
    check(x, lambda b, x: b.op("MatMulInteger", x, w, of_x[1], of_w[1]), {"MatMulInteger"})


@pytest.mark.parametrize("largest", [64, 65])
def test_the_largest_sums_of_small_weights_do_not_saturate(largest):
    x, w = any_bytes(np.uint8, 23, 72), any_bytes(np.int8, 72, 37) // 2
    x[0], w[:, 0], w[:, 1] = 255, largest, -largest
    check(x, lambda b, x: b.op("MatMulInteger", x, w), {"MatMulInteger"})


@BYTES
def test_gemm_of_weights_that_are_quantised_in_the_graph(dtype):
    of_x, of_w, of_y, w = encoding(dtype, 0.1), encoding(dtype, 0.03, 9), encoding(dtype, 1), normal(9, 20)

    def build(b, x):
        weights = b.op("DequantizeLinear", b.op("QuantizeLinear", w, *of_w, axis=0), *of_w, axis=0)
        return b.op(
            "QuantizeLinear", b.op("Gemm", b.op("DequantizeLinear", x, *of_x), weights, transB=1), *of_y
        )

    check(any_bytes(dtype, 5, 20), build, {"QuantizedMatMul"}, steps=1)


@BYTES
def test_functions_and_pooling_stay_on_bytes(dtype):
    of_x, of_y, x = encoding(dtype, 0.05), encoding(dtype, 0.02), any_bytes(dtype, 2, 5, 9, 9)

    def function(b, x):
        real = b.op("DequantizeLinear", x, *of_x)
        return b.op("QuantizeLinear", b.op("Mul", b.op("Tanh", real), 2), *of_y)

    def pool(b, x):
        pooled = b.op(
            "MaxPool",
            b.op("DequantizeLinear", x, *of_x),
            kernel_shape=(3, 3),
            strides=(2, 2),
            pads=(1, 1, 0, 0),
            ceil_mode=1,
        )
        return b.op("QuantizeLinear", pooled, *of_x)

    check(x, function, {"Lookup"})
    check(x, pool, {"MaxPool"})


@BYTES
@pytest.mark.parametrize("x", [normal(2, 70, 40), np.zeros((1, 3, 40), np.float32), -abs(normal(1, 1, 40))])
def test_dynamic_quantisation(dtype, x):
    w, (w_scale, w_zero), bias = any_bytes(dtype, 40, 40), encoding(dtype, 0.01, 40), normal(40)

    def build(b, x):
        stored, scale, zero = b.add("DynamicQuantizeLinear", [x], outputs=3)
        sums = b.op("Cast", b.op("MatMulInteger", stored, w, zero, w_zero), to=np.dtype(np.float32))
        return b.op("Gelu", b.op("Add", b.op("Add", b.op("Mul", sums, b.op("Mul", scale, w_scale)), bias), x))

    check(x, build, {"DynamicQuantizeLinear", "ScaledMatMul"})
