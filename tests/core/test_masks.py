"""Masks as transformers' exports build them: small, and with their rows proved independent."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.passes.pipeline import optimize
from dataflow_rt.passes.rows import find_row_axes
from tests.core.checks import assert_runs_right, graph_of, normal


def _optimized(graph):
    return optimize(graph, lambda unchanged: unchanged)


def _size(b, x, axis):
    return b.op("Gather", b.op("Shape", x), axis)


def _counter(b, x, axis, new_axes, start=0):
    return b.op("Unsqueeze", b.op("Range", start, b.op("Add", _size(b, x, axis), start), 1), new_axes)


def by_flat_index(b, mask, rows, positions):
    index = b.op("Add", positions, b.op("Mul", rows, _size(b, mask, 1)))
    return b.op("Squeeze", b.op("Gather", b.op("Flatten", mask, axis=2), index), [-1])


def by_coordinates(b, mask, rows, positions):
    shape = b.op("Shape", b.op("Max", rows, positions))
    columns = [b.op("Unsqueeze", b.op("Expand", x, shape), [-1]) for x in (rows, positions)]
    return b.op("GatherND", mask, b.op("Concat", *columns, axis=-1))


def _reading(read, mask_length="length", first_row=0, first_position=0):
    def body(b, mask, x):
        rows, positions = _counter(b, mask, 0, [1, 2], first_row), _counter(b, x, 1, [0, 1], first_position)
        return read(b, mask, rows, positions)

    return graph_of(body, mask=("batch", mask_length), x=("batch", "length"))


@pytest.mark.parametrize("read", [by_flat_index, by_coordinates])
def test_reading_every_position_of_each_row_is_a_view(read):
    graph = _reading(read)
    assert {op.type for op in _optimized(graph).operations} <= {"Dimensions", "Reshape", "Squeeze"}
    assert find_row_axes(_optimized(graph))
    assert_runs_right(graph, {"mask": normal(3, 5), "x": normal(3, 5)}, tolerance=0)


@pytest.mark.parametrize("read", [by_flat_index, by_coordinates])
def test_a_mask_with_a_length_of_its_own_is_cut_or_refused(read):
    graph = _reading(read, "total")
    assert find_row_axes(_optimized(graph))
    assert_runs_right(graph, {"mask": normal(3, 7), "x": normal(3, 5)}, tolerance=0)
    with dfrt.compile(graph) as model, pytest.raises(dfrt.Error, match="out of range"):
        model.run({"mask": normal(3, 4), "x": normal(3, 5)})


@pytest.mark.parametrize(
    ("read", "shift"),
    [
        (by_flat_index, {"first_row": -1}),
        (by_coordinates, {"first_row": -1}),
        (by_flat_index, {"first_position": -1}),
    ],
)
def test_a_read_of_other_rows_is_left_alone(read, shift):
    graph = _reading(read, **shift)
    assert find_row_axes(_optimized(graph)) is None
    assert_runs_right(graph, {"mask": normal(3, 5), "x": normal(3, 5)}, tolerance=0)


def _attend(b, x, bias):
    scores = b.op("Add", b.op("MatMul", x, b.op("Transpose", x, perm=[0, 2, 1])), bias)
    return b.op("MatMul", b.op("Softmax", scores), x)


def test_a_padding_mask_keeps_one_row_for_all_queries():
    def body(b, x, padding):
        every_query = b.op("GreaterOrEqual", _counter(b, x, 1, [0, 2]), 0)
        seen = b.op("And", b.op("And", np.array(True), every_query), b.op("Greater", padding, 0.0))
        return _attend(b, x, b.op("Where", seen, np.float32(0), np.float32(-1e30)))

    graph = graph_of(body, x=("batch", "length", 4), padding=("batch", 1, "length"))
    (where,) = (op for op in _optimized(graph).operations if op.type == "Where")
    assert where.outputs[0].type.shape[1] == 1
    assert_runs_right(graph, {"x": normal(2, 5, 4), "padding": normal(2, 1, 5)})


def test_a_mask_that_hides_nothing_is_dropped():
    def body(b, x):
        ones = b.op("ConstantOfShape", b.op("Shape", x, end=2), value=np.ones(1, np.int64))
        seen = b.op("Cast", b.op("Reshape", ones, [0, 1, -1]), to=np.dtype(bool))
        return _attend(b, x, b.op("Where", seen, np.float32(0), np.float32(-1e30)))

    graph = graph_of(body, x=("batch", "length", 4))
    assert [len(op.operands) for op in _optimized(graph).operations if op.type == "FusedAttention"] == [3]
    assert_runs_right(graph, {"x": normal(2, 5, 4)})


def test_a_bias_that_only_borrows_the_input_s_type_is_folded():
    def body(b, x):
        bias = b.op("Expand", b.op("CastLike", np.float64(0.5), x), [3])
        return b.op("Mul", b.op("Conv", x, normal(3, 2, 1), bias), normal(3, 1))

    graph = graph_of(body, x=("batch", 2, 4))
    assert [op.type for op in _optimized(graph).operations] == ["FusedConv"]
    assert_runs_right(graph, {"x": normal(2, 2, 4)})
