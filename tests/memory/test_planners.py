"""Planners, the verifier and ordering, on lifetimes and graphs drawn by hand or at random."""

import itertools
import random

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.options import PLANNER_NAMES
from dataflow_rt.scheduler import planners
from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.lifetimes import Lifetime, live_bytes
from dataflow_rt.scheduler.ordering import Node, lowest_peak_order, peak_bytes
from dataflow_rt.scheduler.planners import PLANNERS, aligned, place
from dataflow_rt.scheduler.tensors import Tensor
from dataflow_rt.scheduler.verifier import PlanError, verify
from tests.memory.graphs import assert_right, layers, rows


def random_lifetimes(seed):
    draw = random.Random(seed)
    firsts = [draw.randrange(25) for _ in range(draw.randrange(40))]
    return [
        Lifetime(x, x + draw.choice([0, 1, 1, 2, 9]), draw.choice([0, 1, 64, 100, 700, 4096])) for x in firsts
    ]


@pytest.mark.parametrize("planner", PLANNER_NAMES)
def test_buffers_that_are_live_together_never_overlap(planner):
    for seed in range(100):
        lifetimes = random_lifetimes(seed)
        _, offsets, nbytes = place(lifetimes, planner)
        for step in range(35):
            users = np.zeros(nbytes, np.int8)
            for (first, last, size), offset in zip(lifetimes, offsets, strict=True):
                assert offset % 64 == 0 and offset + size <= nbytes
                users[offset : offset + size] += first <= step <= last
            assert users.max(initial=0) <= 1


def test_the_smallest_plan_wins_and_is_near_the_lower_bound():
    planned = bound = 0
    for lifetimes in map(random_lifetimes, range(100)):
        assert place(lifetimes).nbytes == min(place(lifetimes, name).nbytes for name in PLANNERS)
        planned += place(lifetimes).nbytes
        bound += max(live_bytes(x._replace(nbytes=aligned(x.nbytes)) for x in lifetimes), default=0)
    assert bound <= planned <= 1.01 * bound


def test_first_fit_joins_the_gaps_that_neighbours_leave():
    lifetimes = [Lifetime(0, 1, 64), Lifetime(0, 0, 64), Lifetime(0, 3, 64), Lifetime(2, 3, 128)]
    assert place(lifetimes, "first-fit").offsets == [0, 64, 128, 0]


@pytest.mark.parametrize("planner", PLANNER_NAMES)
def test_a_model_runs_on_each_planner(planner, backend):
    with dfrt.compile(layers(), backend, planner=planner, poison=True) as model:
        assert_right(model.run(rows(4)), rows(4))
        plan = model.plan({"x": (4, 64)})
    assert plan.peak_bytes >= (plan.unshared_bytes if planner == "bump" else plan.lower_bound_bytes) > 0


A, B, C = (Tensor.contiguous(name, np.float32, [32]) for name in "abc")
CHAIN = [Step(None, (), (A,)), Step(None, (A,), (B,)), Step(None, (B,), (C,))]


@pytest.mark.parametrize(
    ("steps", "offsets", "fault"),
    [
        (CHAIN, (0, 64, 256), "'b' overlaps 'a'"),
        (CHAIN, (0, 128, 128), "'c' overlaps 'b'"),
        (CHAIN, (64, 0, 256), "'b' overlaps 'a'"),
        ([*CHAIN, Step(None, (A,), ())], (0, 128, 0), "'c' overlaps 'a'"),
        ([Step(None, (), (A,), (B,))], (0, 0, 0), "'b' overlaps 'a'"),
        (CHAIN, (0, 320, 0), "outside 384 bytes"),
        (CHAIN, (0, 132, 0), "not aligned"),
        (CHAIN[1:], (0, 128, 0), "'a' is read before it is written"),
        ([Step(None, (A,), (A,))], (0, 0, 0), "'a' is read before it is written"),
        ([Step(None, (), (A.narrowed(0, 1, 32),))], (0, 0, 0), "reaches outside"),
    ],
)
def test_the_verifier_finds(steps, offsets, fault):
    verify(CHAIN, {A.buffer: 0, B.buffer: 128, C.buffer: 0}, 256)
    with pytest.raises(PlanError, match=fault):
        verify(steps, dict(zip((A.buffer, B.buffer, C.buffer), offsets, strict=True)), 384)


def test_a_faulty_planner_never_gets_to_run(monkeypatch):
    monkeypatch.setitem(planners.PLANNERS, "bump", lambda lifetimes: [0] * len(lifetimes))
    with dfrt.compile(layers(), "numpy") as model, pytest.raises(dfrt.Error, match="overlaps"):
        model.run(rows(4))


def test_orders_can_run_and_are_near_the_best_of_all():
    given = chosen = best = 0
    for draw in map(random.Random, range(60)):
        before = [draw.sample(range(index), min(index, draw.randrange(3))) for index in range(7)]
        nodes = [Node(own, [*own, index]) for index, own in enumerate(before)]
        sizes = [draw.choice([1, 10, 100]) for _ in nodes]

        def can_run(order, before=before):
            return all(set(before[index]) <= set(order[:at]) for at, index in enumerate(order))

        order = lowest_peak_order(nodes, sizes)
        assert sorted(order) == list(range(7)) and can_run(order)
        assert peak_bytes(nodes, sizes, order) <= peak_bytes(nodes, sizes, range(7))
        given += peak_bytes(nodes, sizes, range(7))
        chosen += peak_bytes(nodes, sizes, order)
        best += min(peak_bytes(nodes, sizes, x) for x in filter(can_run, itertools.permutations(range(7))))
    assert chosen <= 1.05 * best < given


def test_branches_given_breadth_first_run_one_after_another(backend):
    builder = dfrt.GraphBuilder()
    x = builder.input("x", np.float32, (256, 1))
    factors = np.arange(8 * 256, dtype=np.float32).reshape(8, 1, 256)
    squares = [builder.op("Mul", x, factor) for factor in factors]
    peaks = [builder.op("ReduceMax", square, [1]) for square in squares]
    builder.output("y", builder.op("Concat", *peaks, axis=1))
    with dfrt.compile(builder.build(), backend, "linear", poison=True) as model:
        assert 1 <= model.plan().peak_bytes / (256 * 256 * 4) < 2
        y = model.run({"x": np.ones((256, 1), np.float32)})["y"]
    np.testing.assert_array_equal(y, np.broadcast_to(factors.max(2).T, (256, 8)))


def test_views_concat_parts_and_work_in_place_take_no_memory_of_their_own():
    builder = dfrt.GraphBuilder()
    x = builder.input("x", np.float32, (512, 256))
    joined = builder.op("Concat", builder.op("Relu", x), builder.op("Neg", x), axis=0)
    scores = builder.op("Softmax", builder.op("Reshape", joined, [256, 1024]))
    builder.output("y", builder.op("ReduceMax", scores, [1]))
    with dfrt.compile(builder.build(), "cpu", "linear", threads=1) as model:
        assert 1 <= model.plan().peak_bytes / (1024 * 256 * 4) < 1.2


def test_branches_stay_in_one_task_where_side_by_side_they_would_take_much_more():
    builder = dfrt.GraphBuilder()
    x = builder.input("x", np.float32, (1024, 1024))
    peaks = [builder.op("ReduceMax", builder.op(name, x), [1]) for name in ("Sin", "Cos", "Exp", "Abs")]
    builder.output("y", builder.op("Concat", *peaks, axis=1))
    linear, parallel = (
        dfrt.compile(builder.build(), "numpy", executor, threads=4).plan()
        for executor in ("linear", "parallel")
    )
    assert parallel.peak_bytes <= 1.5 * linear.peak_bytes
