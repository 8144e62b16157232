"""Exporters' shape arithmetic is followed symbolically, and unfit operands are refused by name."""

import random

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.ir.dims import Sym, dim_max, dim_min, evaluate, exact_quotient, is_nonnegative, symbol
from dataflow_rt.ops.registry import find_operator
from tests.ops.tensor_cases import BATCH, BEGINNING, END, LENGTH

PAST = symbol("past")


@pytest.fixture
def b():
    return dfrt.GraphBuilder()


def tensor(b, *shape, dtype="float32"):
    return b.input(f"x{len(b.inputs)}", dtype, shape)


def sizes(b, *dims):
    """A list of sizes, put together as exporters do it."""
    parts = [
        b.op("Unsqueeze", b.op("Gather", b.op("Shape", tensor(b, dim)), 0), [0])
        if isinstance(dim, Sym)
        else [dim]
        for dim in dims
    ]
    return b.op("Concat", *parts, axis=0)


@pytest.mark.parametrize(
    ("shape", "target", "expected"),
    [
        ((BATCH, LENGTH, 384), (BATCH, LENGTH, -1, 32), (BATCH, LENGTH, 12, 32)),
        ((BATCH, LENGTH, 384), (0, 0, 12, -1), (BATCH, LENGTH, 12, 32)),
        ((BATCH, 12, LENGTH, 32), (-1, LENGTH, 32), (12 * BATCH, LENGTH, 32)),
        ((BATCH * (PAST + LENGTH), 64), (BATCH, PAST + LENGTH, -1), (BATCH, PAST + LENGTH, 64)),
        ((0, 7, 384), (0, 7, -1, 32), (0, 7, 12, 32)),
    ],
)
def test_reshape(b, shape, target, expected):
    assert b.op("Reshape", tensor(b, *shape), sizes(b, *target)).type.shape == expected


@pytest.mark.parametrize(
    ("size", "start", "end", "step", "expected"),
    [
        (512, 0, LENGTH, 1, dim_min(LENGTH, 512)),
        (LENGTH, 0, END, 1, LENGTH),
        (LENGTH, 0, 2**31 - 1, 1, LENGTH),
        (LENGTH, -1, END, 1, dim_min(LENGTH, 1)),
        (LENGTH, -1, BEGINNING, -1, LENGTH),
        (PAST + LENGTH, PAST, END, 1, LENGTH),
        (PAST + LENGTH, PAST, PAST + LENGTH, 1, LENGTH),
        (2 * LENGTH, 0, END, 2, LENGTH),
    ],
)
def test_slice(b, size, start, end, step, expected):
    sliced = b.op("Slice", tensor(b, BATCH, size), sizes(b, start), sizes(b, end), [1], [step])
    assert sliced.type.shape == (BATCH, expected)


def test_torch_expand_replaces_minus_one(b):
    target = sizes(b, BATCH, -1, (LENGTH - 1) // 2 + 1)
    ones = b.op("ConstantOfShape", b.op("Shape", target), value=np.ones(1, np.int64))
    target = b.op("Where", b.op("Equal", target, b.op("Mul", ones, -1)), ones, target)
    assert b.op("Expand", tensor(b, 1, 5, 1), target).type.shape == (BATCH, 5, (LENGTH - 1) // 2 + 1)


def test_a_comparison_that_depends_on_the_size_is_left_to_the_run(b):
    assert b.op("Equal", sizes(b, BATCH), 1).type.value is None
    assert b.op("Squeeze", tensor(b, BATCH, 1)).type.known_shape is None


def test_positions_after_a_cache(b):
    start, limit = (b.op("Squeeze", sizes(b, dim)) for dim in (PAST, PAST + LENGTH))
    assert b.op("Range", start, limit, np.int64(1)).type.shape == (LENGTH,)


def test_sizes_pass_through_wide_casts_products_and_splits(b):
    shape = b.op("Cast", b.op("Shape", tensor(b, BATCH, LENGTH, 6)), to=np.dtype(np.int32))
    head, tail = b.add("Split", [shape, [1, 2]], outputs=2)
    assert head.type.dims() == [BATCH]
    assert b.op("Div", b.op("ReduceProd", tail), 3).type.dims() == [2 * LENGTH]
    assert b.op("Cast", shape, to=np.dtype(np.int8)).type.symbolic is None


def test_unknown_sizes_keep_the_rank(b):
    x, unknown = tensor(b, BATCH, 8), tensor(b, 1, dtype="int64")
    assert b.op("Slice", x, unknown, unknown, [1]).type.shape[0] == BATCH
    assert b.op("Reshape", x, tensor(b, 3, dtype="int64")).type.rank == 3
    assert b.op("NonZero", x).type.shape[0] == 2


@pytest.mark.parametrize(
    ("target", "independent"), [((BATCH, LENGTH, 4), True), ((LENGTH, BATCH, 4), False), ((2, -1), False)]
)
def test_unfolding_a_batch_keeps_rows_only_if_it_stays_outermost(b, target, independent):
    reshape = find_operator("Reshape")
    arguments = ([0, None], tensor(b, BATCH * LENGTH, 4).type, sizes(b, *target).type)
    assert reshape.apply(reshape.rows, arguments, {"allowzero": 0, "batch": BATCH}, 1) is independent


def test_dimension_arithmetic_is_integer_arithmetic():
    steps = [
        lambda dim, k: dim + k - 3,
        lambda dim, k: dim // k,
        lambda dim, k: dim // -k,
        lambda dim, k: dim * (k - 2),
        lambda dim, k: dim_min(dim, k - 2),
        lambda dim, k: dim_max(dim, k - 2),
    ]
    r = random.Random(0)
    for _ in range(500):
        dim, values = LENGTH, list(range(12))
        for step in r.choices(steps, [3, 3, 1, 1, 1, 1], k=5):
            k = r.randint(1, 4)
            dim, values = step(dim, k), [step(value, k) for value in values]
            assert [evaluate(dim, {"length": n}) for n in range(12)] == values
            assert min(values) >= 0 or not is_nonnegative(dim)
    assert exact_quotient(BATCH * PAST + LENGTH, PAST + LENGTH) is None


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Add", [(3,), (4,)], {}, "do not broadcast"),
        ("Add", [(3,), np.zeros(3, np.int64)], {}, "one type"),
        ("Sqrt", [np.zeros(3, np.int64)], {}, "floating-point"),
        ("Gelu", [(3,)], {"approximate": "fast"}, "approximate must be"),
        ("Clip", [(3,), (3,)], {}, "one number"),
        ("BitCast", [(3,)], {"to": np.dtype(np.int64)}, "different widths"),
        ("Reshape", [(2, 3), [4, -1]], {}, "cannot be reshaped"),
        ("Reshape", [(2, 3), [-1, -1]], {}, "only one size"),
        ("Reshape", [(1,), [1] * 65], {}, "at most 64 axes"),
        ("Expand", [(1,), [-2]], {}, "would have shape"),
        ("Squeeze", [(2, 3), [0]], {}, "must have size 1"),
        ("Transpose", [(2, 3)], {"perm": (0, 0)}, "twice"),
        ("Slice", [(4,), [0], [4], [0], [0]], {}, "step"),
        ("Concat", [(2, 3), (3, 3)], {"axis": 1}, "must match"),
        ("Split", [(5,), [2, 2]], {}, "cannot be split"),
        ("Gather", [(5,), [5]], {}, "index 5 is out of range"),
        ("Gather", [(5,), [1.0]], {}, "integers"),
        ("TopK", [(5,), [6]], {}, "K must lie"),
        ("Einsum", [(2, 3), (4, 5)], {"equation": "ij,jk"}, "do not broadcast"),
        ("Einsum", [(2, 3)], {"equation": "ij->k"}, "inputs' letters"),
        ("Range", [0, 5, 0], {}, "delta"),
    ],
)
def test_unfit_operands_are_refused(b, operator, inputs, attributes, message):
    operands = [tensor(b, *x) if isinstance(x, tuple) else x for x in inputs]
    with pytest.raises(dfrt.ModelError, match=f"{operator} node 'culprit'.*{message}"):
        b.op(operator, *operands, name="culprit", **attributes)
