"""Forms that exporters write, which the passes must see through, or must not take for others."""

import pytest

from tests.core.checks import assert_runs_right, graph_of, normal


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
