"""Operators that only circle and onert have, beside their formulas."""

import struct

import numpy as np
import pytest
from scipy.special import erf

import dataflow_rt as dfrt
from tests.tflite.cases import any_bytes, booleans, floats, normal, strides
from tests.tflite.files import Subgraph, Tensor, assert_agrees, given, litert, op, run, write


def result_of(*arguments, **options):
    graph = Subgraph([op(*arguments, **options)])
    return run(dfrt.compile(write(graph, identifier=b"CIR0")), graph.feeds)


def standardised(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


X, SCALE, BIAS, OTHER = normal(2, 3, 5, 4), normal(4), normal(4), normal(2, 3, 5, 4)
FORMULAS = {
    "INSTANCE_NORM": (
        [SCALE, BIAS],
        "InstanceNorm",
        {"epsilon": 0.1},
        standardised(X, (1, 2), 0.1) * SCALE + BIAS,
    ),
    "RMS_NORM": (
        [SCALE],
        "RmsNorm",
        {"epsilon": 0.1},
        X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.1) * SCALE,
    ),
    "ROPE": ([SCALE, BIAS], "RoPE", {}, X * BIAS + np.concatenate([-X[..., 2:], X[..., :2]], -1) * SCALE),
    "FusedBatchNormV3": (
        [SCALE, BIAS],
        "",
        {"epsilon": 0.1, "is_training": True},
        standardised(X, (0, 1, 2), 0.1) * SCALE + BIAS,
    ),
    "AddV2": ([BIAS], "", {}, X + BIAS),
    "Erf": ([], "", {}, erf(X)),
    "FlexErf": ([], "", {}, erf(X)),
    "BatchMatMulV2": ([OTHER], "", {"adj_x": False, "adj_y": True}, X @ OTHER.swapaxes(2, 3)),
    "Einsum": ([OTHER], "", {"equation": "abcd,abed->ace"}, np.einsum("abcd,abed->ace", X, OTHER)),
    "BroadcastTo": ([[2, 2, 3, 5, 4]], "", {}, np.stack([X, X])),
    "MatrixBandPart": ([np.int64(1), np.int64(0)], "", {}, np.tril(np.triu(X, -1))),
}


@pytest.mark.parametrize("kind", FORMULAS)
def test_formula(kind):
    others, options, fields, expected = FORMULAS[kind]
    assert_agrees(result_of(kind, [given(X), *others], "float32", options, **fields), [expected])


def test_all():
    x = booleans(9, 2)
    assert_agrees(result_of("All", [x, [1]], "bool", keep_dims=True), [x.feed.all(1, keepdims=True)])


def test_shuffled_weights():
    x, w = floats(2, 3), normal(32, 3)
    shuffled = w.reshape(2, 16, 3).swapaxes(1, 2).reshape(32, 3)
    assert_agrees(
        result_of("FULLY_CONNECTED", [x, shuffled], options="FullyConnected", weightsFormat=127),
        [x.feed @ w.T],
    )


@pytest.mark.parametrize("kind", ["ggml_q4_0", "ggml_q8_0"])
def test_ggml_weights(kind):
    x, steps = floats(2, 32), any_bytes("uint8", 3, 32)
    if kind == "ggml_q4_0":
        rows, values = steps[:, :16] % 16 + steps[:, 16:] % 16 * 16, steps % 16 - 8.0
    else:
        rows, values = steps, steps.view(np.int8)
    weights = Tensor(kind, (3, 32), data=b"".join(np.float16(0.25).tobytes() + row.tobytes() for row in rows))
    expected = x.feed @ (values * 0.25).astype(np.float32).T
    assert_agrees(result_of("FULLY_CONNECTED", [x, weights], options="FullyConnected"), [expected])


def test_seeded_numbers_are_those_of_onert():
    (y,) = result_of("StatelessRandomUniform", [[2, 3], given(np.int32([7, 11]))])
    np.testing.assert_allclose(
        y.ravel(), [0.72513735, 0.077150702, 0.54194093, 0.262321, 0.54793465, 0.38824093], rtol=1e-6
    )


def test_mediapipe_transposed_convolution():
    x, w, bias = floats(1, 4, 5, 3), normal(2, 2, 2, 3), normal(2)
    builtin = Subgraph(
        [op("TRANSPOSE_CONV", [[1, 8, 10, 2], w, x, bias], options="TransposeConv", **strides(2))]
    )
    actual = result_of("Convolution2DTransposeBias", [x, w, bias], raw=struct.pack("<3i", 1, 2, 2))
    assert_agrees(actual, litert(write(builtin))([x.feed]))
