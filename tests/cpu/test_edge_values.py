"""Tails, NaN, infinities, signed zeros, and the accuracy of the elementary functions."""

import math

import numpy as np
import pytest
from scipy import special

import dataflow_rt as dfrt
from dataflow_rt.backends.cpu.generators import winograd
from dataflow_rt.backends.cpu.host import PANEL, TILE_ROWS
from tests.core.checks import assert_close, graph_of, normal, reference
from tests.cpu.draws import ACTIVATIONS
from tests.cpu.guards import check_kernel, run_guarded, run_kernel

SPECIAL = np.array(
    [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 3e38, -3e38, 1e-40, -1e-40, 20, -20], np.float32
)
PLAIN = [(name, (), {}) for name in ("Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Erf", "Atan", "Mish")]


def test_a_product_handles_every_tail_of_rows_and_columns():
    inputs = {f"x{rows}": normal(rows, 5) for rows in range(1, 2 * TILE_ROWS + 2)}

    def products(b, *xs):
        return [b.op("MatMul", xs[n % len(xs)], normal(5, n)) for n in range(1, 2 * PANEL + 2)]

    check_kernel(products, **inputs)


@pytest.mark.parametrize(
    "body",
    [
        lambda b, x: b.op("Softmax", x),
        lambda b, x: b.op("LayerNormalization", x, normal(x.type.shape[-1]), epsilon=0.1),
        lambda b, x: b.op("ReduceMax", x, [1]),
        lambda b, x: b.op("ReduceSum", x, [0]),
        lambda b, x: b.op("Gelu", x),
    ],
    ids=["softmax", "normalization", "along rows", "along columns", "chain"],
)
def test_a_row_kernel_handles_every_tail(body):
    check_kernel(lambda b, *xs: [body(b, x) for x in xs], **{f"x{n}": normal(3, n) - 3 for n in range(1, 82)})


def assert_same_numbers(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize(("name", "parameters", "attributes"), ACTIVATIONS + PLAIN)
def test_a_function_treats_special_values_as_the_reference_does(name, parameters, attributes):
    graph = graph_of(lambda b, x: b.op(name, x, *parameters, **attributes), x=SPECIAL)
    assert_same_numbers(run_guarded(graph, {"x": SPECIAL})["y"], reference(graph, {"x": SPECIAL})["y"])


@pytest.mark.parametrize("name", ["Add", "Sub", "Mul", "Div", "Max", "Min"])
def test_arithmetic_on_every_pair_of_special_values_is_exact(name):
    inputs = dict(zip("ab", np.meshgrid(SPECIAL, SPECIAL), strict=True))
    graph = graph_of(lambda b, *xs: b.op(name, *xs), **inputs)
    actual, expected = run_guarded(graph, inputs)["y"], reference(graph, inputs)["y"]
    np.testing.assert_array_equal(actual, expected)
    if name not in ("Max", "Min"):  # Which zero is the larger is left open.
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    ("name", "signs"), [("Neg", [1, 0]), ("Abs", [0, 0]), ("Sqrt", [0, 1]), ("Tanh", [0, 1]), ("Erf", [0, 1])]
)
def test_a_zero_gets_the_right_sign(name, signs):
    y = run_kernel(lambda b, x: b.op(name, x), x=np.array([0.0, -0.0], np.float32))
    assert y.tolist() == [0, 0] and np.signbit(y).tolist() == signs


@pytest.mark.parametrize(("low", "high"), [(2.0, 1.0), (1.0, 1.0), (-math.inf, math.inf)])
def test_clip_takes_odd_bounds_as_the_reference_does(low, high):
    check_kernel(lambda b, x: b.op("Clip", x, low, high), x=np.float32([-3, 0.5, 1.5, 3, np.nan]))


def _gelu_tanh(x):
    return x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


@pytest.mark.parametrize(
    ("name", "attributes", "exact", "relative", "absolute"),
    [
        ("Exp", {}, np.exp, 4e-7, 2e-45),
        ("Tanh", {}, np.tanh, 1e-6, 0),
        ("Erf", {}, special.erf, 1e-6, 0),
        ("Atan", {}, np.arctan, 4e-7, 0),
        ("Softplus", {}, lambda x: np.logaddexp(0, x), 6e-7, 5e-45),
        ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x)), 6e-7, 5e-43),
        ("Sigmoid", {}, special.expit, 1e-5, 2e-38),
        ("Gelu", {}, lambda x: x * special.ndtr(x), 1e-6, 2e-7),
        ("Gelu", {"approximate": "tanh"}, _gelu_tanh, 1e-6, 1e-7),
    ],
)
def test_a_function_is_accurate_over_its_whole_range(name, attributes, exact, relative, absolute):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 20_000), np.linspace(0, 8, 50_000), np.arange(8, 110, 0.01)]
    )
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(
        run_kernel(lambda b, x: b.op(name, x, **attributes), x=x), expected, relative, absolute
    )


def _relu_of_conv(shape, **attributes):
    return lambda b, x: b.op("Relu", b.op("Conv", x, normal(*shape) / 20, pads=[1] * 4, **attributes))


ROW_KERNELS = {
    "direct": _relu_of_conv((19, 33, 2, 2)),
    "few channels": lambda b, x: _relu_of_conv((5, 3, 3, 3))(b, b.op("Slice", x, [0], [3], [1])),
    "depthwise": _relu_of_conv((33, 1, 3, 3), group=33),
    "winograd": _relu_of_conv((48, 33, 3, 3)),
    "product": lambda b, x: b.op("Gelu", b.op("MatMul", x, normal(13, 21))),
    "attention": lambda b, x: b.op("FusedAttention", x, x, x, scale=0.2),
    "max pool": lambda b, x: b.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "average pool": lambda b, x: b.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "softmax": lambda b, x: b.op("Softmax", x),
    "normalization": lambda b, x: b.op("LayerNormalization", x, normal(13)),
    "maximum": lambda b, x: b.op("ReduceMax", x, [3]),
    "maximum of columns": lambda b, x: b.op("ReduceMax", x, [1]),
    "mean": lambda b, x: b.op("GlobalAveragePool", x),
}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ROW_KERNELS)
def test_a_bad_value_shows_in_its_own_row_and_never_in_another(name, bad):
    x = normal(3, 33, 13, 13)
    graph = graph_of(ROW_KERNELS[name], x=x)
    clean = run_guarded(graph, {"x": x})["y"]
    x[1, 0, 0, 0] = x[1, -1, -1, -1] = bad
    y = run_guarded(graph, {"x": x})["y"]
    np.testing.assert_array_equal(y[[0, 2]], clean[[0, 2]])
    if np.isnan(bad):
        assert np.isnan(y[np.isnan(reference(graph, {"x": x})["y"])]).all() and np.isnan(y[1]).any()


def test_the_case_above_does_take_winograd(monkeypatch):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *arguments: calls.append(convolve(*arguments)))
    check_kernel(ROW_KERNELS["winograd"], x=normal(3, 33, 13, 13))
    assert calls


@pytest.mark.parametrize("nan_to_zero", [False, True])
def test_a_wholly_masked_row_is_nan_or_zero_as_asked(nan_to_zero):
    mask = np.float32([[0, 0, -np.inf], [-np.inf] * 3, [-3.4e38] * 3])
    inputs = {"q": normal(2, 3, 8), "keys": normal(2, 8, 3), "v": normal(2, 3, 5), "mask": mask}
    y = run_kernel(lambda b, *xs: b.op("FusedAttention", *xs, scale=1.0, nan_to_zero=nan_to_zero), **inputs)
    assert np.isfinite(y[:, 0]).all()
    np.testing.assert_array_equal(y[:, 1], 0 if nan_to_zero else np.nan)
    np.testing.assert_allclose(y[:, 2], inputs["v"].mean(axis=1), atol=1e-6)


def test_softmax_takes_infinities_and_huge_values():
    x = np.float32([[0, -np.inf, 0], [-np.inf] * 3, [np.inf, 0, 0], [3e38, -3e38, 3e38], [-1e30] * 3])
    check_kernel(lambda b, x: b.op("Softmax", x), x=x)


def test_long_sums_and_large_means_keep_their_precision():
    x = normal(2, 1_000_003) + 1000
    exact = x.astype(np.float64)
    np.testing.assert_allclose(
        run_kernel(lambda b, x: b.op("ReduceMean", x, [1], keepdims=0), x=x), exact.mean(1), 1e-6
    )
    y = run_kernel(lambda b, x: b.op("LayerNormalization", x, np.ones(x.type.shape[1], np.float32)), x=x)
    exact = (exact - exact.mean(1, keepdims=True)) / exact.std(1, keepdims=True)
    np.testing.assert_allclose(y, exact, atol=1e-3)


@pytest.mark.parametrize("threads", [2, 3, 5, 16])
def test_work_that_is_shared_among_threads_is_right_every_time(threads):
    def body(b, x):
        for name in "winograd", "max pool", "attention", "softmax", "normalization":
            yield ROW_KERNELS[name](b, x)

    x = normal(24, 33, 13, 13)
    graph = graph_of(lambda b, x: list(body(b, x)), x=x)
    with dfrt.compile(graph, executor="linear", threads=threads) as model:
        first = model.run({"x": x})
        assert_close(first, reference(graph, {"x": x}))
        for _ in range(10):
            assert_close(model.run({"x": x}), first, tolerance=0)
