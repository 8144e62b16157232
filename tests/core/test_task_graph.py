"""The graph that `task_graph` returns, on each of Dask's schedulers, and what a run holds meanwhile."""

import pickle
import tracemalloc

import dask
import dask.threaded
import numpy as np
import psutil
import pytest

import dataflow_rt as dfrt
from dataflow_rt.scheduler.clusters import local_cluster
from tests.core.checks import assert_close, assert_owned, graph_of, normal, reference
from tests.core.models import layers, layers_inputs


@pytest.fixture(scope="module")
def client():
    with local_cluster([1, 1]) as client:
        yield client


@pytest.fixture(params=["synchronous", "threaded", "distributed"])
def get(request):
    if request.param == "distributed":
        return request.getfixturevalue("client").get
    return dask.get if request.param == "synchronous" else dask.threaded.get


@pytest.mark.parametrize(("granularity", "batch"), [("auto", 3), ("auto", 40_000), ("op", 3)])
def test_every_scheduler_gives_each_call_its_own_result(get, backend, granularity, batch):
    graph, seen = layers(), set()
    with dfrt.compile(graph, backend, granularity=granularity) as model:
        for seed in range(3):
            inputs = layers_inputs(batch, seed)
            tasks, keys = model.task_graph(inputs)
            assert seen.isdisjoint(tasks)
            seen.update(tasks)
            outputs = dict(zip(graph.output_names, get(tasks, keys), strict=True))
            assert_close(outputs, reference(graph, inputs))
            assert_owned(outputs, *inputs.values())


def test_a_failure_arrives_as_our_error(get):
    with (
        dfrt.compile(layers(), granularity="op") as model,
        pytest.raises(dfrt.ExecutionError, match="Gather"),
    ):
        get(*model.task_graph(layers_inputs(2) | {"ids": [0, 10]}))


def test_weights_do_not_travel_with_tasks():
    with dfrt.compile(graph_of(lambda b, x: b.op("MatMul", x, normal(8, 100_000)), x=(1, 8))) as model:
        assert len(pickle.dumps(model.task_graph({"x": normal(1, 8)}))) < 10_000


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_values_between_tasks_are_read_only_and_any_task_can_be_run_again(backend):
    def body(b, x):
        first, second = b.add("Split", [b.op("Sin", x), [1, 2]], outputs=2)
        return b.op("Softmax", b.op("Relu", first)), b.op("Neg", b.op("NonZero", second))

    graph, inputs, values = graph_of(body, x=(3, 4)), {"x": normal(3, 4)}, {}
    with dfrt.compile(graph, backend, granularity="op") as model:
        tasks, keys = model.task_graph(inputs)
        for key, task in [*tasks.items(), *reversed(tasks.items())]:
            values[key] = task(values)
    between = [value for key, value in values.items() if key not in keys and isinstance(value, np.ndarray)]
    assert len(between) >= 5 and not any(value.flags.writeable for value in between)
    outputs = {name: values[key] for name, key in zip(graph.output_names, keys, strict=True)}
    assert_close(outputs, reference(graph, inputs))
    assert_owned(outputs, *between)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_chain_of_a_hundred_large_tensors_holds_only_a_few(backend, executor):
    def body(b, x):
        for _ in range(50):  # No pass joins these.
            x = b.op("Neg", b.op("Slice", x, [-1], [-(2**62)], [0], [-1]))
        return x

    x = normal(4, 1 << 20)
    with dfrt.compile(graph_of(body, x=x), backend, executor, "op", threads=4) as model:
        assert len(model.task_graph({"x": x})[0]) == 100
        assert model.plan().peak_bytes <= 3 * x.nbytes
        tracemalloc.start()
        try:
            y = model.run({"x": x})["y"]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert 2 * x.nbytes <= peak < 3.5 * x.nbytes
    assert np.array_equal(y, x)


def resident_bytes(folder):
    """Of each file that is mapped from a folder."""
    maps = [entry for entry in psutil.Process().memory_maps() if entry.path.startswith(str(folder))]
    return {entry.path.rpartition("/")[2]: entry.rss for entry in maps}


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="this system does not list mappings")
def test_a_weight_is_resident_only_as_its_packing_and_not_at_all_after_close():
    w = normal(2048, 2048)
    with dfrt.compile(graph_of(lambda b, x: b.op("MatMul", x, w), x=("n", 2048))) as model:
        folder = model.engine.artifact.folder
        for batch in 1, 9, 1:
            assert_close(model.run({"x": normal(batch, 2048)}), {"y": normal(batch, 2048) @ w})
            resident = resident_bytes(folder)
            assert resident.pop("constants") < w.nbytes / 8
            assert 0.9 * w.nbytes < sum(resident.values()) < 1.2 * w.nbytes
    assert sum(resident_bytes(folder).values()) < w.nbytes / 8
