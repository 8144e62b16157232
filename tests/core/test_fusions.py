"""Each fusion happens on its spelled-out forms. On near misses it does not, and the result stays right."""

import math

import numpy as np
import pytest

from dataflow_rt.passes.pipeline import optimize
from tests.core.checks import assert_close, assert_runs_right, graph_of, normal, reference

TOLERANCES = {"float16": 5e-3, "float32": 1e-5, "float64": 1e-12}


def operators(graph):
    return [operation.type for operation in optimize(graph, lambda graph: graph).operations]


@pytest.fixture
def lowered(backend):
    """The operators that are left of a graph, once it has been seen to run right."""

    def check(body, dtype="float32", **shapes):
        inputs = {name: normal(*shape, seed=len(name), dtype=dtype) for name, shape in shapes.items()}
        graph = graph_of(body, **inputs)
        assert_runs_right(graph, inputs, TOLERANCES[dtype], backend=backend)
        return operators(graph)

    return check


def gate(b, x, root=None, one=1.0):
    return b.op("Add", b.op("Erf", b.op("Div", x, root or math.sqrt(2))), one)


def tanh_gelu(b, x, cube, coefficient=0.044715):
    inner = b.op("Mul", b.op("Add", x, b.op("Mul", cube, coefficient)), math.sqrt(2 / math.pi))
    return b.op("Mul", b.op("Mul", x, 0.5), b.op("Add", b.op("Tanh", inner), 1.0))


ACTIVATIONS = [
    ("Gelu", lambda b, x: b.op("Mul", b.op("Mul", x, gate(b, x)), 0.5)),
    ("Gelu", lambda b, x: b.op("Mul", gate(b, x), b.op("Mul", 0.5, x))),
    ("Gelu", lambda b, x: b.op("Mul", x, b.op("Div", gate(b, x), 2.0))),
    ("Gelu", lambda b, x: tanh_gelu(b, x, b.op("Pow", x, 3.0))),
    ("Gelu", lambda b, x: tanh_gelu(b, x, b.op("Mul", x, b.op("Mul", x, x)))),
    ("Swish", lambda b, x: b.op("Mul", b.op("Sigmoid", x), x)),
    ("Swish", lambda b, x: b.op("Mul", x, b.op("Sigmoid", b.op("Mul", x, 1.702)))),
    ("HardSwish", lambda b, x: b.op("Mul", x, b.op("HardSigmoid", x, alpha=1 / 6))),
]
NOT_ACTIVATIONS = [
    lambda b, x: b.op("Mul", b.op("Mul", x, gate(b, x)), 0.51),
    lambda b, x: b.op("Mul", b.op("Mul", x, gate(b, x, root=1.4)), 0.5),
    lambda b, x: b.op("Mul", b.op("Mul", x, gate(b, x, one=2.0)), 0.5),
    lambda b, x: b.op("Mul", b.op("Mul", b.op("Neg", x), gate(b, x)), 0.5),
    lambda b, x: b.op("Mul", b.op("Mul", x, gate(b, x)), np.full((1, 1, 1), 0.5, np.float32)),
    lambda b, x: (shared := gate(b, x), b.op("Mul", b.op("Mul", x, shared), 0.5)),
    lambda b, x: tanh_gelu(b, x, b.op("Pow", x, 2.0)),
    lambda b, x: tanh_gelu(b, x, b.op("Pow", x, 3.0), coefficient=0.05),
    lambda b, x: b.op("Mul", x, b.op("Sigmoid", b.op("Abs", x))),
    lambda b, x: b.op("Mul", x, b.op("HardSigmoid", x)),
]


@pytest.mark.parametrize(("name", "body"), ACTIVATIONS)
def test_a_spelled_out_activation_becomes_one_operator(lowered, name, body):
    assert lowered(body, x=(3, 7)) == [name]


@pytest.mark.parametrize("body", NOT_ACTIVATIONS)
def test_a_formula_that_is_nearly_an_activation_is_left(lowered, body):
    assert not {"Gelu", "Swish", "HardSwish"} & set(lowered(body, x=(3, 7)))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("body", [body for _, body in ACTIVATIONS])
def test_activations_keep_the_precision_of_other_floats(lowered, body, dtype):
    assert lowered(body, dtype, x=(3, 7))


def test_a_rounded_constant_is_the_formula_in_float32_but_not_in_float64(lowered):
    def body(b, x):
        return b.op("Mul", b.op("Mul", x, gate(b, x, root=1.41421)), 0.5)

    assert lowered(body, x=(3, 7)) == ["Gelu"]
    assert "Gelu" not in lowered(body, "float64", x=(3, 7))


def norm(b, x, centre=(-1,), spread=(-1,), keepdims=1, form="Div", power=2.0):
    d = b.op("Sub", x, b.op("ReduceMean", x, list(centre), keepdims=keepdims)) if centre else x
    squares = b.op("Pow", d, power) if form == "Div" else b.op("Mul", d, d)
    root = b.op("Sqrt", b.op("Add", b.op("ReduceMean", squares, list(spread), keepdims=keepdims), 1e-3))
    y = b.op("Div", d, root) if form == "Div" else b.op("Mul", b.op("Reciprocal", root), d)
    return b.op("Mul", y, normal(5, dtype=x.type.dtype))


@pytest.mark.parametrize("form", ["Div", "Reciprocal"])
def test_spelled_out_normalisations_become_one_operator(lowered, form):
    with_bias = lowered(lambda b, x: b.op("Add", norm(b, x, form=form), normal(5)), x=(5, 5))
    assert with_bias == ["LayerNormalization"]
    assert lowered(lambda b, x: norm(b, x, centre=(), form=form), x=(5, 5)) == ["RMSNormalization"]


@pytest.mark.parametrize(
    "change", [{"centre": [0]}, {"spread": [0]}, {"spread": [0, 1]}, {"keepdims": 0}, {"power": 4.0}], ids=str
)
def test_a_formula_that_is_nearly_layer_normalisation_is_not_taken_for_it(lowered, change):
    assert "LayerNormalization" not in lowered(lambda b, x: norm(b, x, **change), x=(5, 5))


def test_normalisation_keeps_the_precision_of_other_floats(lowered):
    assert "LayerNormalization" not in lowered(norm, "float64", x=(5, 5))
    assert lowered(norm, "float16", x=(5, 5)) == ["LayerNormalization"]


@pytest.mark.parametrize("shape", [(5, 1), (5, 5), (2, 1, 5)])
def test_only_a_factor_for_each_column_joins_a_normalisation(lowered, shape):
    left = lowered(lambda b, x: b.op("Mul", norm(b, x), normal(*shape)), x=(5, 5))
    assert left == ["LayerNormalization", "Mul"]


def attention(b, q, keys, v, mask=None, on="scores", axis=-1, guard=None, show=False):
    if on == "factors":
        q, keys = b.op("Mul", q, 0.125), b.op("Mul", keys, 0.125)
    scores = b.op("MatMul", q, keys)
    scores = b.op("Div", scores, 3.0) if on == "scores" else scores
    weights = b.op("Softmax", b.op("Add", mask, scores) if mask else scores, axis=axis)
    if guard is not None:
        weights = b.op("Where", b.op("IsNaN", weights), guard, weights)
    return (b.op("MatMul", weights, v), *[weights] * show)


HEADS = {"q": (2, 3, 4, 6), "keys": (2, 3, 6, 4), "values": (2, 3, 4, 5)}


@pytest.mark.parametrize("mask", [{}, {"mask": (2, 1, 1, 4)}, {"mask": (4, 4)}, {"mask": (4, 1)}], ids=str)
@pytest.mark.parametrize("form", [{}, {"on": "factors", "guard": 0.0}, {"on": "nothing", "axis": 3}], ids=str)
def test_spelled_out_attention_becomes_one_operator(lowered, form, mask):
    assert lowered(lambda *xs: attention(*xs, **form), **HEADS, **mask) == ["FusedAttention"]


@pytest.mark.parametrize(
    ("form", "shapes"),
    [
        ({"axis": 2}, {}),
        ({"guard": 1.0}, {}),
        ({"show": True}, {}),
        ({}, {"mask": (7, 1, 1, 4, 4)}),
        ({}, {"q": (2, 3, 1, 6), "mask": (4, 4)}),
        ({}, {"values": (4, 5)}),
    ],
    ids=str,
)
def test_a_formula_that_is_nearly_attention_is_left(lowered, form, shapes):
    assert "FusedAttention" not in lowered(lambda *xs: attention(*xs, **form), **HEADS | shapes)


@pytest.mark.parametrize(("rows", "count"), [("queries", 1), ("rows", 2)])
def test_a_mask_may_widen_scores_whose_sizes_are_free(backend, rows, count):
    shapes = {"q": ("n", "queries", 6), "keys": ("n", 6, 4), "v": ("n", 4, 5), "mask": ("m", rows, 4)}
    inputs = {
        "q": normal(1, 1, 6),
        "keys": normal(1, 6, 4),
        "v": normal(1, 4, 5),
        "mask": normal(3, count, 4),
    }
    assert assert_runs_right(graph_of(attention, **shapes), inputs, backend=backend)["y"].shape == (
        3,
        count,
        5,
    )


def test_float16_attention_does_not_overflow_where_its_factors_were_scaled_first(backend):
    inputs = {name: 200 * normal(*shape, dtype=np.float16) for name, shape in HEADS.items()}
    graph = graph_of(lambda *xs: attention(*xs, on="factors"), **inputs)
    assert np.isfinite(assert_runs_right(graph, inputs, 5e-3, backend=backend)["y"]).all()


def conv(b, x, **attributes):
    return b.op("Conv", x, normal(4, 4, 3, 3, dtype=x.type.dtype) / 6, **{"pads": [1] * 4} | attributes)


def batch_norm(b, x):
    scale, bias, mean = normal(3, 4, dtype=x.type.dtype)
    return b.op("BatchNormalization", x, scale, bias, mean, mean**2 + 1)


def dense(b, x, seed=0):
    return b.op("MatMul", x, normal(4, 4, seed=seed, dtype=x.type.dtype))


def channels_last(b, x):
    return b.op("Transpose", x, perm=[0, 2, 3, 1])


def through_rows(b, x):
    return b.op("Reshape", dense(b, b.op("Reshape", x, [-1, 4])), [2, 16, 4])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda b, x: b.op("Relu", b.op("Add", batch_norm(b, conv(b, x)), x)), "FusedConv"),
        (lambda b, x: b.op("Clip", b.op("Mul", normal(4, 1, 1), conv(b, x)), 0.0, 1.0), "FusedConv"),
        (lambda b, x: b.op("Add", conv(b, x), conv(b, x, pads=[2, 2, 0, 0])), "FusedConv FusedConv"),
        (lambda b, x: conv(b, b.op("Pad", x, [0, 0, 1, 2, 0, 0, 0, 3])), "FusedConv"),
        (lambda b, x: b.op("Gelu", b.op("Add", b.op("Add", dense(b, x), normal(4)), x)), "FullyConnected"),
        (
            lambda b, x: b.op("Relu", b.op("Add", channels_last(b, conv(b, x)), normal(4))),
            "FusedConv Transpose",
        ),
        (lambda b, x: b.op("Relu", through_rows(b, x)), "Reshape FullyConnected"),
        # The rest are near misses.
        (lambda b, x: b.op("Add", conv(b, x), normal(4)), "FusedConv Add"),
        (lambda b, x: b.op("Mul", dense(b, x), normal(4, 1)), "FullyConnected Mul"),
        (lambda b, x: b.op("Add", dense(b, x), normal(1, 1, 1, 1, 4)), "FullyConnected Add"),
        (lambda b, x: b.op("Add", b.op("Relu", conv(b, x)), normal(4, 1, 1)), "FusedConv Add"),
        (lambda b, x: b.op("Mul", b.op("Add", conv(b, x), x), normal(4, 1, 1)), "FusedConv Mul"),
        (lambda b, x: b.op("Add", b.op("Add", conv(b, x), x), x), "FusedConv Add"),
        (lambda b, x: b.op("Tanh", b.op("Relu", conv(b, x))), "FusedConv Tanh"),
        (lambda b, x: b.op("Add", y := conv(b, x), y), "FusedConv Add"),
        (lambda b, x: (y := conv(b, x), b.op("Relu", y)), "FusedConv Relu"),
        (lambda b, x: b.op("Mul", dense(b, x), math.inf), "FullyConnected Mul"),
        (
            lambda b, x: b.op("Clip", dense(b, x), b.op("ReduceMean", x, keepdims=0)),
            "FullyConnected ReduceMean Clip",
        ),
        (lambda b, x: conv(b, b.op("Pad", x, [0, 0, 1, 1] * 2, np.float32(1))), "Pad FusedConv"),
        (lambda b, x: conv(b, b.op("Pad", x, [0, 0, 1, 1] * 2, mode="edge")), "Pad FusedConv"),
        (lambda b, x: conv(b, b.op("Pad", x, [1, 0, 1, 1] * 2)), "Pad FusedConv"),
        (lambda b, x: conv(b, b.op("Pad", x, [0, 0, -1, 1] * 2)), "Pad FusedConv"),
    ],
)
def test_a_product_takes_only_the_epilogues_that_it_can(lowered, body, expected):
    assert lowered(body, x=(2, 4, 4, 4)) == expected.split()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_epilogues_keep_the_precision_of_other_floats(lowered, dtype):
    def body(b, x):
        return b.op("Clip", dense(b, b.op("Relu", batch_norm(b, conv(b, x)))), -0.1, 10.1)

    assert "Clip" not in lowered(body, dtype, x=(2, 4, 4, 4))


@pytest.mark.parametrize(("weight", "factor"), [(1e-4, 1e-4), (300, 300)])
def test_a_factor_stays_out_of_float16_weights_that_it_would_take_out_of_range(backend, weight, factor):
    x = np.full((2, 64), 0.5 / weight / 64 if weight > 1 else 1 / weight, np.float16)
    w = np.full((64, 3), weight, np.float16)
    graph = graph_of(lambda b, x: b.op("Mul", b.op("MatMul", x, w), factor), x=x)
    y = assert_runs_right(graph, {"x": x}, 5e-3, backend=backend)["y"]
    np.testing.assert_allclose(y, reference(graph, {"x": x})["y"], rtol=5e-3)


@pytest.mark.parametrize("addend", [None, (), (4,), (1, 4), (4, 1), (4, 4)], ids=str)
@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "alpha": 0.5}, {"transB": 1, "beta": 2.0}], ids=str)
def test_gemm_is_fully_connected_where_its_addend_is_a_bias(lowered, addend, attributes):
    c = None if addend is None else np.asarray(normal(*addend))
    left = lowered(lambda b, x: b.op("Gemm", x, normal(4, 4, seed=9), c, **attributes), x=(4, 4))
    is_bias = addend is None or (addend in [(), (4,), (1, 4)] and "beta" not in attributes)
    assert left[-1] == ("FullyConnected" if is_bias else "Gemm")


def test_integer_arithmetic_is_never_regrouped(backend):
    def body(b, x):
        y = b.op("MatMul", x, np.int64([[2**40, 1], [3, -5]]))
        return b.op("Relu", b.op("Add", b.op("Mul", b.op("Div", y, 7), 3), 1))

    inputs = {"x": np.int64([[2**20 + 1, 9], [-4, 11]])}
    graph = graph_of(body, **inputs)
    assert_runs_right(graph, inputs, backend=backend)
    assert operators(graph) == ["MatMul", "Div", "Mul", "Add", "Relu"]


def test_complex_constants_are_not_taken_for_real_ones():
    inputs = {"x": np.complex64([1 + 2j, 3])}
    graph = graph_of(lambda b, x: b.op("Mul", x, np.complex64(1 + 1j)), **inputs)
    assert_close(
        reference(optimize(graph, lambda graph: graph), inputs), {"y": np.complex64([-1 + 3j, 3 + 3j])}
    )


@pytest.mark.parametrize(("count", "products"), [(1, 1), (3, 1), (4, 4)])
def test_up_to_three_projections_into_heads_are_one_product(lowered, count, products):
    def body(b, x):
        projections = [b.op("Add", dense(b, x, 1), normal(4)), *(dense(b, x, 1 + n) for n in range(1, count))]
        return [b.op("Reshape", y, [3, 2, 2]) for y in projections]

    assert lowered(body, x=(3, 4)).count("FullyConnected") == products


@pytest.mark.parametrize(
    ("index", "axis", "shown", "moves"),
    [
        (0, 1, False, True),
        (-1, -2, False, True),
        (1, 0, False, True),
        (0, 2, False, False),
        ([0], 1, False, False),
        (0, 1, True, False),
    ],
)
def test_one_position_is_selected_before_the_layers_that_treat_each_alone(backend, index, axis, shown, moves):
    def body(b, x):
        first = b.op("Add", b.op("MatMul", x, normal(8, 8)), x)
        inner = b.op(
            "Relu", b.op("MatMul", b.op("LayerNormalization", first, normal(8), axis=2), normal(8, 16))
        )
        last = b.op("RMSNormalization", b.op("Add", b.op("MatMul", inner, normal(16, 8)), first), normal(8))
        return b.op("Gather", last, index, axis=axis), *[last] * shown

    graph = graph_of(body, x=("batch", "length", 8))
    layers = [op for op in optimize(graph, lambda same: same).operations if op.type == "FullyConnected"]
    assert [op.outputs[0].type.rank for op in layers] == [2 if moves else 3] * 3
    assert_runs_right(graph, {"x": normal(2, 5, 8)}, backend=backend)
