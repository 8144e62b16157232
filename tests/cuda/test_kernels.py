"""Each kind of kernel against the plain reference, on awkward sizes and at every precision."""

import ml_dtypes
import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.options import PRECISIONS
from tests.core.checks import assert_close, assert_runs_right, graph_of, normal, reference

# Of the largest output: a few roundings of the type that operands are stored in.
TOLERANCES = {"float32": 1e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 2e-2}


def check(body, precision="float32", **inputs):
    graph = graph_of(body, **inputs)
    assert_runs_right(graph, inputs, TOLERANCES[precision], backend="cuda", precision=precision, poison=True)


def weights(*shape):
    return normal(*shape, seed=1) / np.float32(np.prod(shape[1:]) ** 0.5)


def conv_case(x, filters, kernel, activation="Relu", residual=False, **attributes):
    def body(b, x_, *rest):
        y = b.op(
            "Conv",
            x_,
            weights(filters, x[1] // attributes.get("group", 1), *kernel),
            normal(filters),
            **attributes,
        )
        y = b.op("Add", y, rest[0]) if rest else y
        return b.op(activation, y) if activation else y

    inputs = {"x": normal(*x)}
    return body, inputs | ({"r": normal(*graph_of(body, **inputs).outputs[0].type.shape)} if residual else {})


def dense_case(x, width, activation=None, residual=False):
    def body(b, x_, *rest):
        y = b.op("Add", b.op("MatMul", x_, weights(width, x[-1]).T), normal(width))
        y = b.op("Add", y, rest[0]) if rest else y
        return b.op(activation, y) if activation else y

    return body, {"x": normal(*x)} | ({"r": normal(*x[:-1], width)} if residual else {})


def running_sum_case(x):
    """Two layers of one shape, whose residuals are float32 at every precision."""

    def body(b, total):
        for _ in range(2):
            y = b.op("MatMul", b.op("Tanh", total), weights(x[-1], x[-1]).T)
            total = b.op("Add", b.op("Add", y, normal(x[-1])), total)
        return total

    return body, {"x": normal(*x)}


PRODUCTS = {
    "stem": conv_case((2, 3, 37, 41), 64, (7, 7), strides=(2, 2), pads=(3, 3, 3, 3)),
    "patches": conv_case((2, 3, 32, 48), 72, (16, 16), None, strides=(16, 16)),
    "dilated stem": conv_case((1, 1, 19, 20), 5, (3, 2), "Sigmoid", dilations=(2, 3), strides=(1, 2)),
    "3x3": conv_case((3, 128, 9, 11), 136, (3, 3), residual=True, pads=(1, 1, 1, 1)),
    "uneven": conv_case(
        (2, 72, 15, 12), 40, (3, 2), "HardSwish", strides=(2, 1), pads=(0, 2, 1, 0), dilations=(1, 2)
    ),
    "unpadded": conv_case((2, 24, 15, 17), 32, (3, 3), strides=(1, 2)),
    "strided 1x1": conv_case((2, 64, 14, 14), 128, (1, 1), None, strides=(2, 2)),
    "many tiles": conv_case((9, 64, 56, 57), 264, (1, 1), residual=True),
    "depthwise": conv_case((2, 24, 13, 13), 24, (5, 5), "HardSwish", group=24, pads=(2, 2, 2, 2)),
    "grouped": conv_case((2, 18, 8, 8), 15, (3, 3), residual=True, group=3),
    "line": conv_case((2, 80, 50), 48, (3,), "Gelu", strides=(2,), pads=(1, 1)),
    "volume": conv_case((2, 6, 5, 6, 7), 8, (2, 3, 3), pads=(1, 0, 1, 0, 1, 1)),
    "gelu": dense_case((2, 77, 384), 520, "Gelu"),
    "deep": dense_case((70, 2056), 96, residual=True),
    "running sum": running_sum_case((2, 77, 520)),
    "long running sum": running_sum_case((20000, 264)),
    "one row": dense_case((1, 512), 1000, "Tanh"),
    "odd": dense_case((5, 33), 7, "Relu", residual=True),
    "one column": dense_case((5, 1), 1),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_candidate_for_a_product_is_right(name, precision, monkeypatch):
    from dataflow_rt.backends.cuda import products, tuning

    body, inputs = PRODUCTS[name]
    graph = graph_of(body, **inputs)
    expected, find, found, wrong = reference(graph, inputs), products.candidates_for, [], {}

    def only_the_next(product):
        found[:] = found or find(product)
        return [found[turn]]

    monkeypatch.setattr(products, "candidates_for", only_the_next)
    turn = 0
    while turn < max(len(found), 1):
        monkeypatch.setattr(tuning, "_chosen", type(tuning._chosen)())
        with dfrt.compile(graph, "cuda", precision=precision, poison=True) as model:
            outputs = model.run(inputs)
        try:
            assert_close(outputs, expected, TOLERANCES[precision])
        except AssertionError:
            wrong[found[turn].name] = np.abs(outputs["y"] - expected["y"]).max()
        turn += 1
    assert found and not wrong


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("a", "b"),
    [((2, 3, 9, 16), (2, 3, 16, 5)), ((3, 1, 7, 9), (2, 9, 8)), ((9,), (4, 9, 3)), ((4, 9, 16), (16,))],
)
def test_stacks_of_matrices(a, b, precision):
    check(lambda g, x, y: g.op("MatMul", x, y), precision, x=normal(*a), y=normal(*b, seed=1))


def attention(b, qkv, *mask, guarded=False):
    q, k, v = (b.op("Gather", qkv, index, axis=2) for index in range(3))
    q, v = (b.op("Transpose", x, perm=(0, 2, 1, 3)) for x in (q, v))
    scores = b.op("Mul", b.op("MatMul", q, b.op("Transpose", k, perm=(0, 2, 3, 1))), 0.125)
    shares = b.op("Softmax", b.op("Add", scores, *mask) if mask else scores)
    return b.op("MatMul", b.op("Where", b.op("IsNaN", shares), 0.0, shares) if guarded else shares, v)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("length", "depth"), [(1, 16), (77, 32), (128, 64), (197, 80), (300, 128), (20, 12)])
@pytest.mark.parametrize("mask", ["none", "keys", "causal"])
def test_attention(length, depth, mask, precision):
    inputs = {"qkv": normal(2, length, 3, 3, depth)}
    if mask == "keys":  # The second row is hidden wholly, by a number that float16 cannot hold.
        kept = np.arange(length) < np.array([length // 2 + 1, 0]).reshape(2, 1, 1, 1)
        inputs["mask"] = np.where(kept, 0, np.finfo(np.float32).min).astype(np.float32)
    elif mask == "causal":  # The first query sees nothing.
        inputs["mask"] = np.where(np.tri(length, k=-1), 0, -np.inf).astype(np.float32)
    check(lambda b, *operands: attention(b, *operands, guarded=mask == "causal"), precision, **inputs)


def test_cudnn_attention(monkeypatch):
    from dataflow_rt.backends.cuda import tuning

    chosen = []
    monkeypatch.setattr(tuning, "_fastest", lambda found, _: chosen.append(found[-1].name) or found[-1])
    check(attention, "float16", qkv=normal(2, 321, 3, 4, 64))
    assert chosen == ["cuDNN 0"]


@pytest.mark.parametrize("width", [1, 7, 384, 768, 1025, 9000, 20000])
@pytest.mark.parametrize("operator", ["LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax"])
def test_rows(operator, width):
    parameters = {"LayerNormalization": 2, "RMSNormalization": 1}.get(operator, 0)

    def body(b, x, y):
        scaled = [normal(width, seed=seed) for seed in range(parameters)]
        return b.op("Neg", b.op(operator, b.op("Add", x, y), *scaled))

    check(body, x=normal(3, 2, width), y=normal(3, 1, width) + 3)


def test_sums_stay_in_float32_where_float16_would_overflow():
    def body(b, x):
        y = b.op("MatMul", x, np.eye(512, dtype=np.float32))
        norm = b.op("LayerNormalization", y, np.ones(512, np.float32))
        return norm, b.op("ReduceSum", b.op("Mul", y, y), [1]), b.op("ReduceMean", y, [1])

    check(body, "float16", x=normal(4, 512).round() * 512 + 4096)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_embeddings_are_one_kernel(precision):
    def body(b, words, kinds):
        total = b.op("Add", b.op("Gather", normal(3000, 48), words), b.op("Gather", normal(2, 48), kinds))
        return b.op("LayerNormalization", total, normal(48), normal(48, seed=1))

    inputs = {"words": np.arange(-9, 9).reshape(2, 9) * 300, "kinds": np.arange(9, dtype=np.int32) % 2}
    check(body, precision, **inputs)
    with dfrt.compile(graph_of(body, **inputs), "cuda", precision=precision) as model:
        assert [op.type for op in model.engine.graph.operations if op.type != "Identity"] == ["Chain"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("operator", "parameters", "attributes"),
    [
        ("MaxPool", [], {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1), "ceil_mode": 1}),
        ("AveragePool", [], {"kernel_shape": (2, 3), "pads": (1, 0, 1, 2), "count_include_pad": 1}),
        ("AveragePool", [], {"kernel_shape": (3, 2), "pads": (2, 1, 0, 1), "dilations": (2, 1)}),
        ("GlobalAveragePool", [], {}),
        ("GlobalMaxPool", [], {}),
        ("ReduceSum", [[0, 2]], {"keepdims": 0}),
        ("ReduceMean", [[1]], {}),
        ("ReduceMax", [], {}),
    ],
)
def test_pools_and_reductions(operator, parameters, attributes, dtype):
    inputs = {"x": normal(3, 24, 29, 30, dtype=dtype)}
    graph = graph_of(lambda b, x: b.op(operator, x, *parameters, **attributes), **inputs)
    with dfrt.compile(graph, "cuda", poison=True) as model:
        actual, expected = model.run(inputs)["y"], reference(graph, inputs)["y"]
    assert actual.dtype == dtype
    rounding = float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rounding, atol=2e-5)


@pytest.mark.parametrize(
    "operator", ["Relu", "Gelu", "Sigmoid", "Softplus", "Mish", "HardSwish", "Sign", "Elu"]
)
def test_activations_at_the_edges(operator):
    x = np.array([np.nan, np.inf, -1e30, 1e30, -100, 100, -0.0, 1e-30, *np.linspace(-9, 9, 999)], np.float32)
    graph = graph_of(lambda b, x: b.op(operator, x), x=x)
    with dfrt.compile(graph, "cuda") as model:
        np.testing.assert_allclose(model.run({"x": x})["y"], reference(graph, {"x": x})["y"], 2e-6, 1e-6)
