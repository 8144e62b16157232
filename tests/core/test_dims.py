"""Whatever is claimed of an expression must hold for every value of its names."""

import itertools
import operator
import pickle
import random
from contextlib import suppress

import pytest

from dataflow_rt.ir import dims
from dataflow_rt.ir.dims import Undecided, evaluate, symbol

A, B = symbol("a"), symbol("b")
SIZES = [{"a": a, "b": b} for a, b in itertools.product([0, 1, 2, 3, 7, 24], repeat=2)]
FUNCTIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (dims.dim_min, min),
    (dims.dim_max, max),
]


def expression(rng, depth):
    """A dimension, and its value in plain integers at each of the sizes: None after a division by zero."""
    if depth == 0 or rng.random() < 0.2:
        leaf = rng.choice(["a", "a", "b", 1, 2, 3, 6, -2])
        return symbol(leaf) if isinstance(leaf, str) else leaf, [sizes.get(leaf, leaf) for sizes in SIZES]
    (left, lefts), (right, rights) = expression(rng, depth - 1), expression(rng, depth - 1)
    symbolic, plain = rng.choice(FUNCTIONS)
    divides = plain in (operator.floordiv, operator.mod)
    if divides and right == 0:
        return left, lefts
    pairs = zip(lefts, rights, strict=True)
    return symbolic(left, right), [
        None if None in (x, y) or (divides and not y) else plain(x, y) for x, y in pairs
    ]


def expressions(count):
    rng = random.Random(0)
    made = (expression(rng, rng.randint(1, 3)) for _ in range(count))
    return [(dim, values) for dim, values in made if dims.names_in([dim]) <= {"a", "b"}]


def test_an_expression_evaluates_as_plain_integers_do():
    for dim, values in expressions(1500):
        for sizes, value in zip(SIZES, values, strict=True):
            assert value is None or evaluate(dim, sizes) == value, (dim, sizes)


def test_a_claim_about_two_expressions_holds_at_all_sizes():
    for (x, xs), (y, ys) in itertools.pairwise(expressions(3000)):
        pairs = [pair for pair in zip(xs, ys, strict=True) if None not in pair]
        for relation in operator.ge, operator.gt, operator.le, operator.lt, lambda x, _: bool(x):
            with suppress(Undecided):
                claim = relation(x, y)
                assert all(relation(*pair) == claim for pair in pairs), (x, relation, y)
        assert x != y or all(p == q for p, q in pairs)
        assert not dims.differ(x, y) or all(p != q for p, q in pairs)
        if (quotient := dims.exact_quotient(x, y)) is not None:
            assert quotient * y == x


def test_broadcasting_gives_the_right_size_wherever_it_is_allowed():
    candidates = [1, 3, A, B, 2 * A, A + 1, dims.dim_min(A, 3), dims.dim_min(A, B), dims.broadcast_dims(A, B)]
    for x, y, sizes in itertools.product(candidates, candidates, SIZES):
        p, q = evaluate(x, sizes), evaluate(y, sizes)
        if p == q or 1 in (p, q):
            assert evaluate(dims.broadcast_dims(x, y), sizes) == (q if p == 1 else p), (x, y, sizes)


def test_equal_expressions_are_equal_however_they_were_written():
    assert (A + B) * (A - B) == A * A - B * B
    assert hash(A * 2 + B) == hash(B + A + A)
    assert (A * 384 * B) // (12 * B) == 32 * A
    assert ((A - 1) // 2 + 1 - 1) // 2 == (A - 1) // 4
    assert pickle.loads(pickle.dumps(dims.dim_min(A, B) + 1)) == 1 + dims.dim_min(B, A)
    assert dims.unknown() != dims.unknown()


@pytest.mark.parametrize("question", [int, bool, lambda dim: dim > 5, lambda dim: dim >= B])
def test_what_depends_on_the_size_is_undecided(question):
    with pytest.raises(Undecided):
        question(A)


def test_an_expression_that_keeps_doubling_is_forgotten():
    dim = A
    for _ in range(200):
        dim = dims.dim_max(dim * dim, dim // B)
    assert len(repr(dim)) < 1000
