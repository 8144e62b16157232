"""The product that adds inputs to weights must be as accurate as the plain one, whatever their sizes."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.backends.cpu import host
from dataflow_rt.backends.cpu.generators import weights
from tests.core.checks import graph_of, normal
from tests.cpu.guards import check_kernel

pytestmark = pytest.mark.skipif(host.LANES != 16, reason="the paired product needs AVX-512")

ROWS, DEPTH, COLUMNS = 29, 700, 112
WIDE = np.exp(np.random.default_rng(0).uniform(-14, 14, DEPTH)).astype(np.float32)


@pytest.fixture(autouse=True)
def on_any_avx512_processor(monkeypatch):
    monkeypatch.setattr(weights, "HAS_SEPARATE_ADDERS", True)


def multiply(x, w):
    """The product, and whether it was the paired one."""
    with dfrt.compile(graph_of(lambda b, x: b.op("MatMul", x, w), x=x)) as model:
        (product,) = model.engine.graph.operations
        return model.run({"x": x})["y"], product.attributes["dense_weights"]


def assert_accurate(y, x, w):
    """Each element's error is small beside the products that it is the sum of."""
    x, w = x.astype(np.float64), w.astype(np.float64)
    assert (np.abs(y - x @ w) <= 2e-6 * (np.abs(x) @ np.abs(w))).all()


X, W = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
CASES = {
    "alike": (X, W),
    "all positive": (np.abs(X) + 5, np.abs(W) + 5),
    "large inputs": (X * 1e8, W * 1e-6),
    "rows of all sizes": (X * np.logspace(-30, 30, ROWS, dtype=np.float32)[:, None], W),
    "columns of all sizes": (X, W * WIDE[:COLUMNS]),
    "features in units of their own": (X * WIDE, W / WIDE[:, None]),
    "ignored features": (X * np.where(WIDE > 1e5, WIDE**2, 1), W * (WIDE <= 1e5)[:, None]),
    "rows and columns of zeros": (X * (np.arange(ROWS) % 3 > 0)[:, None], W * (np.arange(COLUMNS) % 5 > 0)),
}


@pytest.mark.parametrize("case", CASES)
def test_dense_weights_are_paired_and_accurate(case):
    y, is_paired = multiply(*CASES[case])
    assert is_paired
    assert_accurate(y, *CASES[case])


def test_a_bank_of_filters_keeps_its_bands_apart():
    bands = np.abs(np.arange(DEPTH)[:, None] - 6 * np.arange(COLUMNS)) < 8
    x, w = np.abs(X) * WIDE, np.abs(W) * bands
    y, is_paired = multiply(x, w)
    assert not is_paired
    assert_accurate(y, x, w)


def test_infinities_and_nan_stay_in_their_rows():
    x = X.copy()
    x[3, 5], x[10, 699] = np.inf, np.nan
    y, _ = multiply(x, W)
    np.testing.assert_array_equal(y[3], np.inf * W[5])
    assert np.isnan(y[10]).all()
    assert_accurate(np.delete(y, [3, 10], axis=0), np.delete(x, [3, 10], axis=0), W)


@pytest.mark.parametrize("seed", range(12))
def test_every_tail_stays_in_bounds(seed):
    rng = np.random.default_rng(seed)
    rows, depth, columns = rng.integers((1, 64, 96), (40, 4000, 200)).tolist()

    def layer(b, x, residual):
        product = b.op("Add", b.op("MatMul", x, normal(depth, columns)), normal(columns))
        return b.op("Gelu" if seed % 2 else "Relu", b.op("Add", product, residual))

    check_kernel(layer, x=normal(rows, depth), residual=normal(rows, columns))


@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (70, 2), (70, 1), (300, 2)])
def test_convolutions_gather_their_taps(channels, stride):
    size = 7 if channels == 3 else 3
    attributes = {"strides": [stride] * 2, "pads": [size // 2] * 4}
    filters = normal(100, channels, size, size)
    check_kernel(lambda b, x: b.op("Conv", x, filters, **attributes), x=normal(2, channels, 15, 17))
