"""Views, Concat parts and in-place writes save memory, and never spoil a value that is still to be read."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.lowering.binding import signature_of
from tests.core.checks import assert_owned, assert_runs_right, graph_of, normal


def task_plan(body, x, backend):
    with dfrt.compile(graph_of(body, x=x), backend, "linear") as model:
        (part,) = model.engine.parts(signature_of([x]))
    return part.binding.tasks[0].plan


def test_producers_write_into_their_concat_and_views_copy_nothing(backend):
    def body(b, x):
        rows = b.op("Slice", b.op("Reshape", x, [8, 6]), [2], [6])
        return b.op("Concat", b.op("Sin", rows), b.op("Cos", rows), axis=1)

    plan = task_plan(body, normal(48), backend)
    assert (len(plan.steps), plan.arena_bytes) == (2, 0)


def test_a_kernel_overwrites_what_it_is_last_to_read():
    def body(b, x):
        return b.op("Softmax", b.op("LayerNormalization", b.op("Softmax", x), normal(64)))

    assert task_plan(body, normal(64, 64), "cpu").arena_bytes == 0


def copy_read_again(b, x):
    """The first Reshape has to copy, and the second could reuse the copy if Relu had not overwritten it."""
    turned = b.op("Transpose", x)
    first = b.op("Relu", b.op("Reshape", turned, [2, 8]))
    return first, b.op("MatMul", b.op("Reshape", turned, [8, 2]), first)


def copy_multiplied_again(b, x):
    turned = b.op("Transpose", x)
    return b.op("MatMul", turned, b.op("Reshape", b.op("Softmax", b.op("Reshape", turned, [16])), [4, 4]))


HAZARDS = [
    copy_read_again,
    copy_multiplied_again,
    lambda b, x: b.op("Add", y := b.op("Sin", x), b.op("Transpose", y)),
    lambda b, x: b.op("Add", y := b.op("Sin", x), b.op("Slice", y, [0], [1])),
    lambda b, x: b.op("Add", b.op("MatMul", y := b.op("Sin", x), normal(4, 4)), y),
    lambda b, x: (b.op("Reshape", y := b.op("Sin", x), [16]), b.op("Relu", y)),
    lambda b, x: (y := b.op("Sin", x), b.op("Relu", b.op("Concat", y, axis=0))),
    lambda b, x: b.op("Concat", y := b.op("Sin", x), b.op("Relu", y), y, axis=1),
    lambda b, x: b.op("Relu", b.op("Reshape", x, [16])),
    lambda b, x: (x, x, y := b.op("Sin", x), y, b.op("Transpose", y), b.constant(normal(4))),
]


@pytest.mark.parametrize("granularity", ["auto", "op"])
@pytest.mark.parametrize("body", HAZARDS)
def test_shared_memory_never_shows(backend, body, granularity):
    x = normal(4, 4)
    assert_owned(
        assert_runs_right(graph_of(body, x=x), {"x": x}, backend=backend, granularity=granularity), x
    )
    np.testing.assert_array_equal(x, normal(4, 4))
