"""Every way to run a random graph agrees with the plain reference. SEEDS=5000 makes a long run of it."""

import os

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.options import EXECUTOR_NAMES
from dataflow_rt.passes.rows import find_row_axes
from dataflow_rt.runtime.slicing import take_rows
from dataflow_rt.scheduler import partition
from tests.core.checks import assert_close, assert_owned, reference
from tests.core.random_graphs import random_graph, random_inputs

SEEDS = range(int(os.environ.get("SEEDS", "120")))


def cut_small_graphs_too(monkeypatch, model, rows):
    """Graphs this small would otherwise always be one task."""
    monkeypatch.setattr(partition, "TASK_SECONDS", 1e-9)
    for backend in model.engine.program.backends.values():
        backend.slice_rows = lambda workload: rows


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_agrees_with_the_reference(seed, backend, monkeypatch):
    graph, rng = random_graph(seed), np.random.default_rng(seed)
    cases = [random_inputs(graph, batch, seed) for batch in (1, 5)]
    expected = [reference(graph, inputs) for inputs in cases]
    originals = [{name: array.copy() for name, array in inputs.items()} for inputs in cases]
    for turn, (granularity, poison) in enumerate([("auto", True), ("auto", False), ("op", seed % 2 == 0)]):
        executor, threads = EXECUTOR_NAMES[(seed + turn) % 3], int(rng.integers(1, 6))
        with dfrt.compile(graph, backend, executor, granularity, threads, poison=poison) as model:
            if rng.random() < 0.6:
                cut_small_graphs_too(monkeypatch, model, int(rng.integers(1, 6)))
            for inputs, wanted in zip(cases, expected, strict=True):
                first, second = model.run(inputs), model.run(inputs)
                assert_close(first, wanted)
                assert_close(second, wanted)
                assert_owned(first, *inputs.values(), *second.values())
        monkeypatch.undo()
    for inputs, original in zip(cases, originals, strict=True):
        assert_close(inputs, original, tolerance=0)


def test_wherever_rows_are_proved_independent_each_gives_the_same_alone():
    proved = 0
    for seed in range(5 * len(SEEDS)):
        graph = random_graph(seed)
        if rows := find_row_axes(graph):
            proved += 1
            inputs = random_inputs(graph, 3, seed)
            slices = [take_rows(rows, list(inputs.values()), taken) for taken in (range(1), range(1, 3))]
            results = [reference(graph, dict(zip(inputs, values, strict=True))) for values in slices]
            joined = {
                name: np.concatenate([result[name] for result in results], axis)
                for name, axis in zip(graph.output_names, rows.outputs, strict=True)
            }
            assert_close(joined, reference(graph, inputs))
    assert proved > len(SEEDS) // 2
