"""Folding, dead code, duplicates, simplifications, elementwise chains and the proof about rows."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.passes.fuse_elementwise import MOST_INPUTS, MOST_STEPS, fuse_elementwise
from dataflow_rt.passes.pipeline import optimize
from dataflow_rt.passes.rows import RowAxes, find_row_axes
from tests.core.checks import assert_close, assert_runs_right, graph_of, normal, reference


def optimized(graph):
    return optimize(graph, lambda graph: graph)


def flattened_by_shape(b, x):
    batch = b.op("Unsqueeze", b.op("Gather", b.op("Shape", x), 0), [0])
    return b.op("Reshape", x, b.op("Concat", batch, [-1], axis=0))


def branches(shape=None):
    return {
        "then_branch": graph_of(lambda b, x: b.op("Neg", x), x=shape),
        "else_branch": graph_of(lambda b, x: b.op("Abs", x), x=shape),
    }


def swapped(b, x, order=(0, 2, 1)):
    return b.op("Transpose", x, perm=order)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda b, x: b.op("Add", x, b.op("Exp", b.op("Neg", normal(3)))), "Add"),
        (lambda b, x: [b.op("Sin", x), b.op("Neg", x)][1], "Neg"),
        (flattened_by_shape, "Dimensions Reshape"),
        (lambda b, x: b.op("If", np.array(False), x, **branches()), "Abs"),
        (
            lambda b, x: b.op("Add", x, b.op("ReduceSum", b.op("Expand", 1.0, [1 << 21]))),
            "Expand ReduceSum Add",
        ),
        (lambda b, x: b.op("Sub", b.op("Add", x, 2.0), b.op("Add", x, 2.0)), "Add Sub"),
        (lambda b, x: b.op("Sub", b.op("Add", x, 2.0), b.op("Add", x, 3.0)), "Add Add Sub"),
        (lambda b, x: b.op("Sub", b.op("Softmax", x), b.op("Softmax", x, axis=1)), "Softmax Softmax Sub"),
        (lambda b, x: b.op("Dropout", b.op("Identity", b.op("Mul", x, 1.0))), ""),
        (lambda b, x: b.op("Mul", x, np.ones((1, 1, 1, 1), np.float32)), "Mul"),
        (lambda b, x: b.op("Div", 1.0, x), "Div"),
        (lambda b, x: b.op("Cast", x, to=np.dtype("float32")), ""),
        (lambda b, x: b.op("CastLike", b.op("Cast", x, to=np.dtype("int32")), x), "Cast Cast"),
        (lambda b, x: swapped(b, swapped(b, x)), ""),
        (lambda b, x: swapped(b, swapped(b, x), (1, 0, 2)), "Transpose"),
        (lambda b, x: b.op("Reshape", b.op("Flatten", x), [-1, 3, 3]), ""),
        (lambda b, x: b.op("Expand", x, [3, 1]), ""),
    ],
)
def test_what_changes_nothing_goes_and_the_rest_stays(backend, body, expected):
    graph = graph_of(body, x=("batch", 3, 3))
    assert [operation.type for operation in optimized(graph).operations] == expected.split()
    assert_runs_right(graph, {"x": normal(2, 3, 3)}, backend=backend)


def test_random_numbers_are_neither_folded_nor_merged(backend):
    def noise(b):
        return b.op("RandomNormalLike", np.zeros(50, np.float32))

    with dfrt.compile(graph_of(lambda b: (noise(b), noise(b))), backend) as model:
        draws = [y.tobytes() for _ in range(2) for y in model.run({}).values()]
    assert len(set(draws)) == 4


def test_branches_that_draw_random_numbers_are_not_merged(backend):
    noisy = graph_of(lambda b, x: b.op("RandomNormalLike", x), x=(50,))

    def body(b, condition, x):
        return [b.op("If", condition, x, then_branch=noisy, else_branch=noisy) for _ in range(2)]

    inputs = {"condition": np.array(True), "x": normal(50)}
    with dfrt.compile(graph_of(body, **inputs), backend) as model:
        assert not np.array_equal(*model.run(inputs).values())


def test_an_inlined_branch_may_use_sizes_under_names_of_its_own(backend):
    flat = graph_of(lambda b, x: b.op("Reshape", x, b.dimensions([3 * x.type.shape[0]])), x=("rows", 3))
    graph = graph_of(
        lambda b, x: b.op("If", np.array(True), x, then_branch=flat, else_branch=flat), x=("n", 3)
    )
    assert_runs_right(graph, {"x": normal(2, 3)}, backend=backend)


def chains(body, **inputs):
    graph = graph_of(body, **inputs)
    fused = fuse_elementwise(graph, lambda operation: operation.type != "Sin")
    assert_close(reference(fused, inputs), reference(graph, inputs), tolerance=0)
    return [
        (len(op.attributes["steps"]), len(op.inputs)) for op in fused.operations if op.type == "Elementwise"
    ]


def test_a_chain_ends_at_what_is_shared_smaller_or_refused():
    x, row = normal(3, 4), normal(4)
    assert chains(lambda b, x: b.op("Add", b.op("Exp", x), b.op("Neg", x)), x=x) == [(3, 1)]
    assert chains(lambda b, x: (y := b.op("Exp", x), b.op("Neg", y)), x=x) == [(1, 1), (1, 1)]
    assert chains(lambda b, x, row: b.op("Add", x, b.op("Exp", row)), x=x, row=row) == [(1, 1), (1, 2)]
    assert chains(lambda b, x: b.op("Neg", b.op("Sin", b.op("Exp", x))), x=x) == [(1, 1), (1, 1)]


def test_a_long_chain_is_cut_to_what_a_kernel_takes():
    def body(b, x):
        for step in range(60):
            x = b.op("Add", x, normal(4, seed=step)) if step < 20 else b.op("Tanh", x)
        return x

    steps, inputs = zip(*chains(body, x=normal(3, 4)), strict=True)
    assert (sum(steps), max(steps), max(inputs)) == (60, MOST_STEPS, MOST_INPUTS)


def row_axes(body):
    return find_row_axes(optimized(graph_of(body, x=("batch", 4, 6))))


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        (lambda b, x: b.op("Softmax", b.op("MatMul", x, normal(6, 2))), 0),
        (lambda b, x: b.op("MatMul", x, swapped(b, x)), 0),
        (lambda b, x: b.op("Conv", x, normal(2, 4, 3)), 0),
        (lambda b, x: b.op("Concat", x, x, axis=1), 0),
        (lambda b, x: b.op("Reshape", x, [-1, 6]), 0),
        (lambda b, x: b.op("ReduceSum", swapped(b, x, (1, 2, 0)), [0], keepdims=0), 1),
        (flattened_by_shape, 0),
    ],
)
def test_independent_rows_are_proved_so(body, axis):
    assert row_axes(body) == RowAxes((0,), (axis,))


def batch_size(b, x):
    return b.op("Gather", b.op("Shape", x), 0)


def row_numbers(b, x):
    return b.op("Cast", b.op("Range", 0, batch_size(b, x), 1), to=np.dtype("float32"))


ROWS_MIX = {
    "softmax": lambda b, x: b.op("Softmax", x, axis=0),
    "centring": lambda b, x: b.op("Sub", x, b.op("ReduceMean", x, [0])),
    "running sum": lambda b, x: b.op("CumSum", x, 0),
    "normalisation": lambda b, x: b.op("LayerNormalization", x, normal(6), axis=0),
    "concatenation": lambda b, x: b.op("Concat", x, x, axis=0),
    "tiling": lambda b, x: b.op("Tile", x, [2, 1, 1]),
    "reversal": lambda b, x: b.op("Slice", x, [-1], [-(2**62)], [0], [-1]),
    "shift": lambda b, x: b.op("Pad", x, [1, 0, 0, -1, 0, 0]),
    "first row": lambda b, x: b.op("Add", x, b.op("Gather", x, 0)),
    "all pairs": lambda b, x: b.op("Gemm", flat := b.op("Flatten", x), flat, transB=1),
    "sum over rows": lambda b, x: b.op("MatMul", x, b.op("ReduceSum", swapped(b, x), [0])),
    "batch made inner": lambda b, x: b.op("Reshape", swapped(b, x, (1, 0, 2)), [-1, 6]),
    "batch flattened inner": lambda b, x: b.op("Flatten", swapped(b, x, (1, 2, 0))),
    "reshaped across rows": lambda b, x: b.op("Reshape", x, [4, -1, 6]),
    "window along the batch": lambda b, x: b.op(
        "Conv", swapped(b, x, (1, 2, 0)), normal(2, 6, 3), pads=[1, 1]
    ),
    "attention along it": lambda b, x: b.op(
        "FusedAttention", q := swapped(b, x, (1, 0, 2)), swapped(b, q), q, scale=1.0
    ),
    "triangle": lambda b, x: b.op("Trilu", swapped(b, x, (1, 0, 2))),
    "batch size as a number": lambda b, x: b.op("Div", x, b.op("CastLike", batch_size(b, x), x)),
    "row numbers": lambda b, x: b.op("Add", x, b.op("Unsqueeze", row_numbers(b, x), [1, 2])),
    "one scale for all rows": lambda b, x: b.op("DynamicQuantizeLinear", x),
    "positions": lambda b, x: b.op("NonZero", x),
    "noise": lambda b, x: b.op("Add", x, b.op("RandomNormalLike", normal(6))),
    "an output without rows": lambda b, x: (x, b.constant(normal(3))),
    "a branch": lambda b, x: b.op("If", b.op("Less", b.op("ReduceSum", x), 0.0), x, **branches(x.type.shape)),
}


@pytest.mark.parametrize("name", ROWS_MIX)
def test_nothing_is_proved_where_rows_mix(name):
    assert row_axes(ROWS_MIX[name]) is None


def test_inputs_with_batches_of_their_own_are_not_sliced_together():
    assert find_row_axes(graph_of(lambda b, *xs: b.op("Add", *xs), x=("n", 3), y=("m", 3))) is None
    assert find_row_axes(graph_of(lambda b, *xs: b.op("Add", *xs), x=("n", 3), y=(1, 3))) == RowAxes(
        (0, None), (0,)
    )
