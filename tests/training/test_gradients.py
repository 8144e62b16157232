"""Each gradient, compiled in float32, against finite differences of the plain reference in float64."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.ir.differentiation import differentiate
from dataflow_rt.ir.interpreter import interpret
from dataflow_rt.ops.registry import all_operators
from tests.core.checks import normal
from tests.training.cases import CASES, SIZES, Case

STEP = 1e-6


def forward(case, dtype):
    builder = dfrt.GraphBuilder()
    xs = [builder.input(f"x{index}", dtype, shape) for index, shape in enumerate(case.shapes)]
    return builder, xs, case.body(builder, *xs)


def draw(case):
    """Inputs, and a weight for each element of the result."""
    shapes = [[SIZES.get(size, size) for size in shape] for shape in case.shapes]
    xs = [normal(*shape, seed=index) for index, shape in enumerate(shapes)]
    xs = [np.asarray(np.abs(x) + 0.5 if case.positive else x, np.float64) for x in xs]
    builder, _, y = forward(case, np.float64)
    builder.output("y", y)
    graph = builder.build()
    return graph, xs, normal(*interpret(graph, xs)[0].shape, seed=9)


@cache
def finite_differences(name):
    graph, xs, weights = draw(CASES[name])
    slopes = [np.zeros_like(x) for x in xs]
    for x, slope in zip(xs, slopes, strict=True):
        for index in np.ndindex(x.shape):
            for sign in 1, -1:
                kept = x[index]
                x[index] += sign * STEP
                slope[index] += sign * (interpret(graph, xs)[0] * weights).sum() / (2 * STEP)
                x[index] = kept
    return slopes


def backward(case, weights, dtype):
    builder, xs, y = forward(case, dtype)
    total = builder.op("Mul", y, weights.astype(dtype))
    for x, g in zip(xs, differentiate(builder, total, xs), strict=True):
        builder.output(f"d{x.name}", g or builder.op("Sub", x, x))
    return builder.build()


def compiled_gradients(case, backend, **options):
    _, xs, weights = draw(case)
    with dfrt.compile(backward(case, weights, np.float32), backend, poison=True, **options) as model:
        return model.run({f"x{index}": x for index, x in enumerate(xs)}).values()


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name, backend):
    for found, expected in zip(
        compiled_gradients(CASES[name], backend), finite_differences(name), strict=True
    ):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


def test_every_gradient_has_a_case():
    ruled = {name for name, operator in all_operators().items() if operator.gradient}
    assert ruled == {name.partition("-")[0] for name in CASES}


def test_the_manual_lists_every_gradient():
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    listed = re.findall(r"\w+", page.partition("These have gradients:")[2].partition(".")[0])
    assert listed == sorted(name for name, operator in all_operators().items() if operator.gradient)


def conv(x, w, **attributes):
    return Case(lambda b, x, w: b.op("Conv", x, w, **attributes), (x, w))


def pool(kind, x):
    return Case(lambda b, x: b.op(kind, x, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1)), (x,))


# Large enough for whole tiles, several panels, blocks and parts, and for Winograd.
LARGE = {
    "winograd": conv((4, 40, 19, 18), (70, 40, 3, 3), pads=(1, 1, 1, 1)),
    "winograd-unpadded": conv((5, 70, 18, 21), (37, 70, 3, 3)),
    "strided": conv((3, 21, 17, 16), (150, 21, 3, 3), strides=(2, 2), pads=(1, 1, 1, 1)),
    "stem": conv((2, 3, 33, 32), (64, 3, 7, 7), strides=(2, 2), pads=(3, 3, 3, 3)),
    "pointwise": conv((2, 33, 12, 11), (49, 33, 1, 1)),
    "grouped": conv((2, 36, 12, 11), (140, 18, 3, 3), group=2, strides=(2, 1)),
    "depthwise": conv((3, 37, 15, 14), (37, 1, 5, 5), group=37, pads=(2, 2, 2, 2)),
    "depthwise-strided": conv((1, 70, 25, 24), (70, 1, 3, 3), group=70, strides=(2, 2)),
    "max": pool("MaxPool", (1, 37, 25, 24)),
    "average": pool("AveragePool", (3, 37, 25, 24)),
}


@pytest.mark.parametrize("granularity", ["auto", "op"])
@pytest.mark.parametrize("name", LARGE)
def test_tuned_backward_kernels_match_the_reference(name, granularity, backend):
    _, xs, weights = draw(LARGE[name])
    exact = interpret(backward(LARGE[name], weights, np.float64), xs)
    found = compiled_gradients(LARGE[name], backend, granularity=granularity, threads=2)
    for ours, expected in zip(found, exact, strict=True):
        np.testing.assert_allclose(ours, expected, atol=3e-5 * np.abs(expected).max())


def test_a_tie_in_max_pooling_goes_to_the_first_pixel(backend):
    case = Case(lambda b, x: b.op("MaxPool", x, kernel_shape=(2, 2)), ((1, 1, 2, 3),))
    with dfrt.compile(backward(case, np.ones(()), np.float32), backend) as model:
        assert model.run({"x0": np.ones((1, 1, 2, 3))})["dx0"].tolist() == [[[[1, 1, 0], [0, 0, 0]]]]
