"""Values that the standard's cases leave out: extremes, narrow types, large inputs and bad indices."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import dataflow_rt as dfrt
from dataflow_rt.ir.interpreter import interpret
from dataflow_rt.ops.registry import all_operators

LARGE = np.random.default_rng(0).standard_normal((40, 300, 8), np.float32)


def run(operator, *values, outputs=1, **attributes):
    builder, values = dfrt.GraphBuilder(), [np.asarray(value) for value in values]
    inputs = [builder.input(f"x{i}", value.dtype, value.shape) for i, value in enumerate(values)]
    for i, operand in enumerate(builder.add(operator, inputs, attributes, outputs=outputs, name="node")):
        builder.output(f"y{i}", operand)
    graph = builder.build()
    results = interpret(graph, values)
    assert [result.dtype for result in results] == [operand.type.dtype for operand in graph.outputs]
    return results[0] if outputs == 1 else results


def cast(x, to, **attributes):
    return run("Cast", x, to=np.dtype(to), **attributes)


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.int8, np.uint64]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_elementwise_operators_keep_their_declared_type_and_shape(dtype, shape):
    checked = set()
    for name, operator in all_operators().items():
        for count in (1, 2) if operator.elementwise else ():
            try:
                result = run(name, *[np.ones(shape, dtype)] * count)
            except dfrt.ModelError:
                continue
            assert result.shape == shape, name
            checked.add(name)
    assert {"Add", "Div", "Pow", "Relu", "Clip", "Erf", "Sign", "Less"} <= checked


def test_integer_division_truncates():
    assert run("Div", [7, -7, 7, -7, 2**62 + 1], [2, 2, -2, -2, 1]).tolist() == [3, -3, -3, 3, 2**62 + 1]


def test_integer_powers_are_exact():
    assert run("Pow", [3, 2, 1, -1, -1], [39, -1, -5, -3, -2]).tolist() == [3**39, 0, 1, -1, 1]


def test_erf_is_accurate_over_all_of_float32():
    x = np.concatenate([np.linspace(0, 6, 200_000), np.logspace(-37, 38, 2000), [np.inf, np.nan]])
    x = np.concatenate([x, -x]).astype(np.float32)
    assert_allclose(run("Erf", x), scipy.special.erf(x.astype(np.float64)), rtol=4e-7)


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        ("Sigmoid", [0, 1]),
        *(
            (name, [0, 1e30])
            for name in ("Softplus", "Mish", "Swish", "Gelu", "HardSwish", "ThresholdedRelu")
        ),
        ("Elu", [-1, 1e30]),
    ],
)
def test_activations_do_not_overflow(operator, expected):
    assert_allclose(run(operator, np.float32([-1e30, 1e30])), expected, rtol=1e-6)


def test_large_strided_activations_equal_small_ones():
    x = LARGE.transpose(1, 0, 2)[::-1]
    assert_allclose(run("Gelu", x), [run("Gelu", row) for row in x], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    ones = np.ones((4096, 2), dtype)
    assert run("ReduceSum", ones, [0]).tolist() == [[4096, 4096]]
    assert run("CumSum", ones, 0)[-1].tolist() == [4096, 4096]
    assert run("Einsum", ones, ones, equation="ij,ij->j").tolist() == [4096, 4096]
    assert run("ReduceMean", ones * dtype(256)).item() == 256


@pytest.mark.parametrize(("operator", "expected"), [("ReduceSum", np.sum), ("ReduceMax", np.max)])
def test_many_short_rows_reduce(operator, expected):
    assert_allclose(run(operator, LARGE, [-1]), expected(LARGE, -1, keepdims=True), atol=1e-5)


def test_wide_running_sums():
    expected = np.cumsum(LARGE[::-1], 0)[::-1] - LARGE
    assert_allclose(run("CumSum", LARGE, 0, exclusive=1, reverse=1), expected, atol=1e-5)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8])
def test_top_k_gives_ties_to_the_earlier_element(dtype, largest):
    x = (LARGE * 2).astype(np.int8).astype(dtype)
    expected = np.argsort(x.astype(int) * (-1) ** largest, 1, kind="stable")[:, :7]
    values, positions = run("TopK", x, [7], axis=1, largest=largest, outputs=2)
    assert_array_equal(positions, expected)
    assert_array_equal(values, np.take_along_axis(x, expected, 1))


def test_top_k_takes_nan_last():
    assert run("TopK", [np.nan, np.nan, 1, np.nan, np.nan], [2], outputs=2)[1].tolist() == [2, 0]


def test_trilu_clears_infinities():
    assert run("Trilu", np.full((2, 2), -np.inf, np.float32), 1).tolist() == [[0, -np.inf], [0, 0]]


def test_strings_become_numbers_and_back():
    texts = np.array(["9007199254740993", "-7", "1e3", "100.5"], object)
    assert cast(texts, np.int64).tolist() == [9007199254740993, -7, 1000, 100]
    assert_array_equal(cast(np.array(["+INF", "-inf", "NaN"], object), np.float32), [np.inf, -np.inf, np.nan])
    assert cast(np.float32([0.1, -2]), object).tolist() == ["0.1", "-2.0"]
    assert cast(np.int64(12), object).item() == "12"


def test_strings_move_like_any_element():
    texts = np.array([["b", "a"], ["b", "a"]], object)
    assert run("Gather", texts[0], 1).dtype == object
    assert run("Pad", texts[0], [1, 0]).tolist() == ["", "b", "a"]
    assert run("Unique", texts, axis=0).tolist() == [["b", "a"]]
    assert run("OneHot", [1], 2, texts[0]).tolist() == [["b", "a"]]
    assert run("Where", True, texts[0, :1].reshape(()), texts[0, 1:].reshape(())).item() == "b"


def test_small_types_convert_to_each_other():
    names = [
        "float8_e4m3fn",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float4_e2m1fn",
        "int4",
        "uint4",
        "bfloat16",
    ]
    dtypes = [getattr(ml_dtypes, name) for name in names] + [np.int64, np.uint8, np.float16, object]
    for source in dtypes:
        for target in dtypes:
            assert cast(cast(cast([1, 2, 4], source), target), np.float32).tolist() == [1, 2, 4]


def test_integers_saturate_into_float8():
    assert cast(np.int32([-(10**6), 10**6]), ml_dtypes.float8_e4m3fn).tolist() == [-448, 448]


@pytest.mark.parametrize(
    ("operator", "inputs", "message"),
    [
        ("Gather", [np.zeros(3), [3]], "index 3 is out of range"),
        ("Gather", [np.zeros(3), [-4]], "index -4 is out of range"),
        ("GatherElements", [np.zeros((2, 3)), [[2]]], "index 2 is out of range"),
        ("GatherND", [np.zeros((2, 3)), [[0, 3]]], "index 3 is out of range"),
        ("ScatterElements", [np.zeros((2, 3)), [[-3]], [[1.0]]], "index -3 is out of range"),
        ("ScatterND", [np.zeros((2, 3)), [[0, 3]], [1.0]], "index 3 is out of range"),
        ("TensorScatter", [np.zeros((1, 4, 1)), np.zeros((1, 2, 1)), [3]], "outside the cache"),
        ("ReverseSequence", [np.zeros((2, 1)), [3]], "sequence_lens"),
        ("Compress", [np.zeros(1), [False, True]], "past the 1"),
        ("Div", [[1], [0]], "divided by zero"),
    ],
)
def test_bad_data_names_the_node(operator, inputs, message):
    with pytest.raises(dfrt.ExecutionError, match=f"{operator} node 'node'.*{message}"):
        run(operator, *inputs)


def test_text_that_is_no_number_names_the_node():
    with pytest.raises(dfrt.ExecutionError, match=r"Cast node 'node'.*'many'"):
        cast(np.array(["many"], object), np.int32)


def test_random_operators_follow_their_distributions():
    like = np.zeros(50_000, np.float32)
    normal = run("RandomNormalLike", like, mean=2.0, scale=3.0, seed=1.0)
    assert_allclose([normal.mean(), normal.std()], [2, 3], atol=0.05)
    uniform = run("RandomUniform", shape=like.shape, low=-1.0, high=3.0, seed=1.0)
    assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [-1, 1, 3], atol=0.05)
    assert_allclose(run("Bernoulli", like + 0.3, seed=1.0).mean(), 0.3, atol=0.01)
    logits = np.float32([[0, -np.inf, np.log(3)], [-np.inf, 5, -np.inf]])
    samples = run("Multinomial", logits, sample_size=len(like), seed=1.0)
    shares = [np.bincount(row, minlength=3) / len(like) for row in samples]
    assert_allclose(shares, [[0.25, 0, 0.75], [0, 1, 0]], rtol=0.03)


def test_only_a_seed_repeats_the_numbers():
    assert_array_equal(run("RandomNormal", shape=(9,), seed=0.5), run("RandomNormal", shape=(9,), seed=0.5))
    assert (run("RandomNormal", shape=(9,)) != run("RandomNormal", shape=(9,))).any()


@pytest.mark.parametrize(
    ("reduction", "combine"), [("add", np.add), ("mul", np.multiply), ("min", np.minimum)]
)
def test_long_slices_are_scattered_with_every_repeat(reduction, combine):
    x, updates, rows = LARGE[:5], LARGE[5:9], [3, -5, 3, -2]
    combine.at(expected := x.copy(), rows, updates)
    assert_array_equal(run("ScatterND", x, np.array(rows)[:, None], updates, reduction=reduction), expected)
