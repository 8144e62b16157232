"""`memory_limit`, and memory that stays flat without one. Arenas are counted as they are allocated."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import dask.threaded
import numpy as np
import psutil
import pytest

import dataflow_rt as dfrt
from dataflow_rt.scheduler.memory import HostMemory
from dataflow_rt.sizes import parse_size
from tests.memory.graphs import WIDTH, assert_right, layers, rows


class Arenas:
    def __init__(self):
        self.peak = 0
        self._blocks = []
        self._lock = Lock()

    @property
    def held(self):
        return sum(nbytes for block, nbytes in self._blocks if block() is not None)

    def add(self, block, nbytes):
        with self._lock:
            self._blocks.append((weakref.ref(block), nbytes))
            self.peak = max(self.peak, self.held)
        return block


@pytest.fixture
def arenas(monkeypatch):
    counted, allocate = Arenas(), HostMemory.allocate_arena
    monkeypatch.setattr(HostMemory, "allocate_arena", lambda self, n: counted.add(allocate(self, n), n))
    return counted


def least_limit(graph, inputs, **options):
    with (
        dfrt.compile(graph, memory_limit=1, **options) as model,
        pytest.raises(dfrt.MemoryLimitError) as caught,
    ):
        model.run(inputs)
    assert f"at least {caught.value.needed_bytes} bytes" in str(caught.value)
    return caught.value.needed_bytes


@pytest.mark.parametrize("granularity", ["auto", "op"])
@pytest.mark.parametrize("batch", ["batch", 30])
def test_a_refusal_names_the_least_that_would_do(backend, executor, granularity, batch, arenas):
    options = {"backend": backend, "executor": executor, "granularity": granularity, "threads": 4}
    least = least_limit(layers(batch=batch), rows(30), **options)
    assert arenas.peak == 0
    with dfrt.compile(layers(batch=batch), memory_limit=least, **options) as model:
        assert_right(model.run(rows(30)), rows(30))
        assert arenas.peak <= model.plan({"x": (30, WIDTH)}).peak_bytes == least
    with dfrt.compile(layers(batch=batch), memory_limit=least - 1, **options) as model:
        for refused in lambda: model.plan({"x": (30, WIDTH)}), lambda: model.submit(rows(30)).result():
            with pytest.raises(dfrt.Error, match=f"at least {least} bytes"):
                refused()


def test_slices_shrink_before_concurrency_does():
    def plan(limit):
        return dfrt.compile(layers(), "numpy", threads=4, memory_limit=limit).plan({"x": (64, WIDTH)})

    row = 2 * WIDTH * 4
    assert plan("1GB") == plan(None)
    assert [(p.slices, p.slices_at_once) for p in map(plan, (32 * row, 4 * row, 2 * row, row))] == [
        (8, 4),
        (64, 4),
        (64, 2),
        (64, 1),
    ]


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_the_limit_holds_across_callers_shapes_and_schedulers(backend, executor, arenas):
    limit = 3 * least_limit(layers(), rows(50), backend=backend, executor=executor, threads=4)

    def call(count):
        inputs = rows(count)
        if count % 3 == 0:
            return assert_right({"y": dask.threaded.get(*model.task_graph(inputs), num_workers=8)[0]}, inputs)
        assert_right(model.run(inputs) if count % 3 == 1 else model.submit(inputs).result(), inputs)

    model = dfrt.compile(layers(), backend, executor, threads=4, memory_limit=limit)
    with model, ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(1, 41)))
    assert 0 < arenas.peak <= limit
    assert arenas.held == 0


def test_the_limit_travels_with_a_pickled_task_graph(arenas):
    with dfrt.compile(layers(), "numpy", granularity="op", memory_limit=2048) as model:
        graph, keys = pickle.loads(pickle.dumps(model.task_graph(rows(20))))
    assert len(graph) > 5
    assert_right({"y": dask.threaded.get(graph, keys)[0]}, rows(20))


def test_a_failed_task_gives_its_room_back():
    builder = dfrt.GraphBuilder()
    found = builder.op("Gather", np.eye(WIDTH, dtype=np.float32), builder.input("i", np.int64, ("batch",)))
    builder.output("y", builder.op("ReduceSum", found, [1]))
    with dfrt.compile(builder.build(), "numpy", memory_limit=WIDTH * 4) as model:
        with pytest.raises(dfrt.ExecutionError):
            model.run({"i": [0, 1, 999, 2]})
        assert model.run({"i": [0, 1, 2]})["y"].tolist() == [[1]] * 3


def test_dynamic_tensors_count_as_they_are_made():
    builder = dfrt.GraphBuilder()
    y = builder.op("Range", np.int64(0), builder.input("count", np.int64, ()), np.int64(1))
    for name in "Neg", "Abs", "Neg", "Abs":
        y = builder.op(name, y)
    builder.output("y", builder.op("ReduceSum", y, keepdims=0))
    with dfrt.compile(builder.build(), "numpy", memory_limit=20_000) as model:
        with pytest.raises(dfrt.MemoryLimitError, match="has come to need 32,000"):
            model.run({"count": 2000})
        assert model.run({"count": 1000})["y"] == 999 * 500  # Five of 8,000 bytes, but only two at once.


def test_subgraphs_share_the_limit_and_never_wait_for_each_other(arenas):
    builder = dfrt.GraphBuilder()
    x = builder.op("Identity", builder.input("x", np.float32, (30, WIDTH)))
    branch = layers(batch=30)
    condition = builder.input("c", bool, ())
    builder.output("y", builder.op("If", condition, x, then_branch=branch, else_branch=branch))
    inputs, need = {**rows(30), "c": True}, 2 * 30 * WIDTH * 4
    with dfrt.compile(builder.build(), "numpy", threads=4, memory_limit=need * 3 // 2) as model:
        for future in [model.submit(inputs) for _ in range(12)]:
            assert_right(future.result(timeout=60), inputs)
    assert need <= arenas.peak <= need * 3 // 2
    with pytest.raises(dfrt.MemoryLimitError, match="subgraphs"):
        dfrt.compile(builder.build(), "numpy", memory_limit=need - 1).run(inputs)


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        (4096, 4096),
        (np.int64(7), 7),
        ("256MB", 256e6),
        ("2 GiB", 2**31),
        ("1.5kb", 1500),
        ("12,345 B", 12345),
    ],
)
def test_sizes(size, nbytes):
    assert parse_size(size, "limit") == nbytes


@pytest.mark.parametrize(
    "size", [0, -1, "", "-5MB", "1,5GB", "lots", "5 MBit", True, float("nan"), float("inf"), [1]]
)
def test_a_limit_that_is_no_size_is_refused(size):
    with pytest.raises(dfrt.Error, match="memory_limit must be"):
        dfrt.compile(layers(), memory_limit=size)


def test_the_plan_is_flat_in_the_batch_size(backend):
    least = 80_000_000 if backend == "cuda" else 2_000_000  # A GPU's slices are far larger.
    with dfrt.compile(layers(), backend) as model:
        small, large = (model.plan({"x": (count, WIDTH)}).peak_bytes for count in (least, 10 * least))
    assert large <= 1.1 * small


def test_every_arena_shrinks_after_a_large_call(arenas):
    with dfrt.compile(layers(), "numpy", threads=2) as model:
        model.run({"x": np.zeros((200_000, WIDTH), np.float32)})
        assert arenas.held > 20e6
        for count in range(1, 41):
            model.run(rows(count))
        assert arenas.held < 1e6


def test_the_collector_is_left_as_it_was_found():
    before = gc.get_threshold()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: dfrt.compile(layers(seed), "numpy").run(rows(2)), range(12)))
    with pytest.raises(dfrt.ModelError):
        dfrt.compile(b"not a model")
    assert gc.get_threshold() == before


def test_closing_frees_arenas_maps_and_files_without_a_collection(arenas):
    process = psutil.Process()
    dfrt.compile(layers(101)).close()
    gc.collect()
    descriptors = process.num_fds()
    gc.disable()
    try:
        models = [dfrt.compile(layers(seed)) for seed in range(101, 111)]
        names = [model.engine.artifact.name for model in models]
        for seed, model in enumerate(models, 101):
            assert_right(model.run(rows(8)), rows(8), seed)
        assert process.num_fds() == descriptors
        for model in models:
            model.close()
        assert arenas.held == 0
        if psutil.LINUX:
            assert not [x.path for x in process.memory_maps() if any(name in x.path for name in names)]
    finally:
        gc.enable()
