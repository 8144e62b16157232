"""Forms that exporters write, which the passes must see through, or must not take for others."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.ir.dims import symbol
from tests.core.checks import assert_runs_right, graph_of, normal


def _compiled(graph, inputs):
    """Its operators and whether its rows are independent, once it has been seen to run right."""
    assert_runs_right(graph, inputs)
    with dfrt.compile(graph) as model:
        return [op.type for op in model.engine.graph.operations], model.engine.row_axes is not None


def _size(b, x, axis):
    return b.op("Shape", x, start=axis, end=axis + 1)


def _halves(b, x):
    return b.add("Split", [x], {"axis": -1, "num_outputs": 2}, outputs=2)


def _gated(b, value, gate):
    return b.op("Mul", value, b.op("Sigmoid", gate))


def _gelu_gated(b, value, gate):
    curve = b.op("Erf", b.op("Mul", gate, 0.5**0.5))
    return b.op("Mul", b.op("Mul", value, 0.5), b.op("Add", curve, 1.0))


def _attending(b, v, q):
    return b.op("MatMul", b.op("Softmax", b.op("MatMul", q, normal(2, 4, 4))), v)


@pytest.mark.parametrize("formula", [_gated, _gelu_gated, _attending])
def test_the_second_part_of_a_split_is_not_taken_for_the_first(formula):
    graph = graph_of(lambda b, x: formula(b, *_halves(b, x)), x=(2, 4, 8))
    assert_runs_right(graph, {"x": normal(2, 4, 8)})


def test_attention_takes_a_position_bias_beside_its_mask():
    def body(b, x, mask):
        scores = b.op("Add", b.op("MatMul", x, b.op("Transpose", x, perm=[0, 2, 1])), normal(4, 4))
        return b.op("MatMul", b.op("Softmax", b.op("Add", mask, scores)), x)

    graph = graph_of(body, x=("batch", 4, 3), mask=("batch", 1, 4))
    operators, independent = _compiled(graph, {"x": normal(2, 4, 3), "mask": normal(2, 1, 4)})
    assert "FusedAttention" in operators and independent


def _pick_by_coordinates(b, x, rows, positions):
    return b.op(
        "GatherND", x, b.op("Concat", *(b.op("Unsqueeze", i, [1]) for i in (rows, positions)), axis=1)
    )


def _pick_by_flat_index(b, x, rows, positions):
    return b.op(
        "Gather", b.op("Flatten", x, axis=2), b.op("Add", positions, b.op("Mul", rows, _size(b, x, 1)))
    )


@pytest.mark.parametrize(
    ("pick", "shift", "independent"),
    [(_pick_by_coordinates, 0, True), (_pick_by_flat_index, 0, True), (_pick_by_flat_index, 5, False)],
)
def test_pooling_at_one_token_of_each_row(pick, shift, independent):
    def body(b, x, ids):
        positions = b.op("ArgMax", ids, axis=1, keepdims=0)
        rows = b.op("Range", 0, b.op("Squeeze", _size(b, x, 0)), 1)
        return pick(b, x, rows, b.op("Sub", positions, shift) if shift else positions)

    graph = graph_of(body, x=("batch", "length", 2), ids=("batch", "length"))
    assert _compiled(graph, {"x": normal(3, 5, 2), "ids": normal(3, 5)})[1] == independent


def test_rows_stay_independent_through_a_product_that_is_flattened_time_first():
    def body(b, x):
        time_first = b.op("Transpose", x, perm=[1, 0, 2])
        y = b.op("Gemm", b.op("Reshape", time_first, [-1, 4]), normal(4, 4), normal(4))
        return b.op("Transpose", b.op("Reshape", y, b.op("Shape", time_first)), perm=[1, 0, 2])

    assert _compiled(graph_of(body, x=("batch", "length", 4)), {"x": normal(3, 5, 4)})[1]


def test_rows_stay_independent_beside_a_table_that_is_repeated_for_each():
    def body(b, x):
        table = b.op("Tile", normal(2, 4), b.op("Concat", _size(b, x, 0), [1], axis=0))
        return b.op("Add", b.op("Reshape", x, [-1, 4]), table)

    assert _compiled(graph_of(body, x=("batch", 8)), {"x": normal(3, 8)})[1]


def test_rows_stay_independent_through_a_dropout_that_lists_its_mask():
    graph = graph_of(lambda b, x: b.add("Dropout", [x], outputs=2), x=("batch", 4))
    assert _compiled(graph, {"x": normal(3, 4)})[1]


def test_an_exporter_s_formula_for_a_convolution_s_size_equals_ours():
    b = dfrt.GraphBuilder()
    y = b.op("Conv", b.input("x", "float32", (1, 1, "length")), normal(1, 1, 20), strides=[10])
    assert y.type.shape[2] == symbol("length") // 10 - 1
    cut = b.op("Slice", b.op("Pad", y, [0, 1], None, [2]), [0], [-1], [2])
    assert b.op("Add", y, cut).type.shape == y.type.shape


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("has_states", [False, True])
def test_a_plain_lstm_runs_on_the_tuned_cells(direction, has_states):
    ways = 1 + (direction == "bidirectional")
    weights = normal(ways, 20, 3), normal(ways, 20, 5), normal(ways, 40) if has_states else None

    def body(b, x, h):
        states = (h, b.op("Neg", h)) if has_states else ()
        return b.add("LSTM", [x, *weights, None, *states], {"direction": direction}, outputs=3)

    graph = graph_of(body, x=("steps", "batch", 3), h=(ways, "batch", 5))
    for steps, batch in (4, 3), (1, 1), (0, 2), (2, 0):
        operators, _ = _compiled(graph, {"x": normal(steps, batch, 3), "h": normal(ways, batch, 5)})
    assert operators.count("LSTMCells") == ways


def test_a_float16_layer_runs_on_float32_kernels_and_is_still_rounded():
    w = normal(8, 4, dtype=np.float16)
    graph = graph_of(lambda b, x: b.op("Softmax", b.op("MatMul", x, w)), "float16", x=("batch", 8))
    assert_runs_right(graph, {"x": normal(3, 8, dtype=np.float16)}, 1e-3)
    with dfrt.compile(graph) as model:
        layers = [(op.type, op.outputs[0].type.dtype.itemsize) for op in model.engine.graph.operations]
    casts = [("Cast", 2), ("Cast", 4)]
    assert layers == [casts[1], ("FullyConnected", 4), *casts, ("Softmax", 4), casts[0]]


@pytest.mark.parametrize("executor", ["linear", "parallel"])
def test_rows_stay_independent_beside_a_shared_tensor_of_unknown_size(executor):
    def body(b, x, wanted):
        return b.op("MatMul", x, b.op("Compress", normal(400, 300), b.op("Greater", wanted, 0.0), axis=1))

    graph, inputs = (
        graph_of(body, x=("batch", 400), wanted=(300,)),
        {"x": normal(9000, 400), "wanted": normal(300)},
    )
    assert _compiled(graph, inputs)[1]
    assert_runs_right(graph, inputs, executor=executor, memory_limit="8MB")
