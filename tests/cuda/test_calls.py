"""Calls on the GPU: where values live, stream order, threads, failures and memory."""

import asyncio
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.threaded
import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.core.checks import assert_close, graph_of, normal, reference


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def layers(b, x):
    for seed in range(8):
        x = b.op("Tanh", b.op("MatMul", x, normal(64, 64, seed=seed) / 8))
    return x


GRAPH = graph_of(layers, x=("batch", 64))


def on_host(outputs):
    return {name: array.get() for name, array in outputs.items()}


def in_slices(model, rows):
    model.engine.program.backends["cuda"].slice_rows = lambda workload: rows


@pytest.mark.parametrize("rows", [3, 100])
def test_outputs_come_back_where_the_inputs_were(cupy, executor, rows):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = normal(10, 64)
    expected = reference(GRAPH, {"x": x})
    unaligned = cupy.asarray(np.append(np.float32(0), x))[1:].reshape(x.shape)
    with dfrt.compile(GRAPH, "cuda", executor) as model:
        in_slices(model, rows)
        assert type(model.run({"x": x})["y"]) is np.ndarray
        assert_close(model.run({"x": x}), expected)
        for given in (
            cupy.asarray(x),
            Foreign(cupy.asarray(x)),
            cupy.asarray(x.T.copy()).T,
            cupy.asarray(x.astype(np.float64)),
            unaligned,
        ):
            first = model.run({"x": given})
            model.run({"x": cupy.zeros_like(unaligned)})
            assert_close(on_host(first), expected)
            assert_close(on_host(model.submit({"x": given}).result()), expected)


@pytest.mark.parametrize("how", ["run", "submit", "run_async", "slices"])
def test_inputs_are_read_after_the_work_queued_on_the_callers_stream(cupy, how):
    slow_copy = cupy.ElementwiseKernel(
        "T x", "T y", "for (long long end = clock64() + 40000000; clock64() < end;); y = x;"
    )
    x = normal(10, 64)
    with dfrt.compile(GRAPH, "cuda") as model, cupy.cuda.Stream(non_blocking=True) as stream:
        in_slices(model, 3 if how == "slices" else 100)
        source, given = cupy.asarray(x), cupy.zeros(x.shape, x.dtype)
        model.run({"x": given})
        stream.synchronize()
        slow_copy(source, given)
        if how == "submit":
            future = model.submit({"x": given})
            given.fill(0)
            outputs = future.result()
        else:
            outputs = (
                asyncio.run(model.run_async({"x": given})) if how == "run_async" else model.run({"x": given})
            )
        assert_close(on_host(outputs), reference(GRAPH, {"x": x}))


def test_many_threads_and_shapes_at_once(cupy):
    def call(seed):
        x = normal([1, 7, 20000][seed % 3], 64, seed=seed)
        outputs = on_host(model.run({"x": cupy.asarray(x)})) if seed % 2 else model.submit({"x": x}).result()
        assert_close(outputs, reference(GRAPH, {"x": x}))

    with dfrt.compile(GRAPH, "cuda", threads=3) as model, ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(48)))


@pytest.mark.parametrize("granularity", ["auto", "op"])
def test_tasks_are_pure_and_can_be_pickled(granularity):
    inputs = {"x": normal(10, 64)}
    with dfrt.compile(GRAPH, "cuda", granularity=granularity) as model:
        in_slices(model, 4)
        tasks, keys = model.task_graph(inputs)
        for get, graph in (
            (dask.get, tasks),
            (dask.threaded.get, tasks),
            (dask.get, pickle.loads(pickle.dumps(tasks))),
        ):
            assert_close({"y": get(graph, keys)[0]}, reference(GRAPH, inputs))


def test_what_cannot_be_captured_runs_between_graphs(monkeypatch):
    from dataflow_rt.backends.cuda import sequence

    captures, capture = [], sequence.capture
    monkeypatch.setattr(sequence, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    graph = graph_of(lambda b, x: layers(b, b.op("CumSum", layers(b, x), 1)), x=(5, 64))
    with dfrt.compile(graph, "cuda") as model:
        for seed in range(3):
            inputs = {"x": normal(5, 64, seed=seed)}
            assert_close(model.run(inputs), reference(graph, inputs))
    assert len(captures) == 2


def test_an_index_out_of_range_is_an_error_and_the_model_lives_on(cupy):
    ids = np.array([[0, 9, -10]])
    graph = graph_of(lambda b, ids: layers(b, b.op("Gather", normal(10, 64), ids, name="words")), ids=ids)
    with dfrt.compile(graph, "cuda") as model:
        for bad in ids + 1, cupy.asarray(ids + 1):
            with pytest.raises(dfrt.ExecutionError, match=r"'words'.*index 10 is out of range for size 10"):
                model.run({"ids": bad})
        assert_close(model.run({"ids": ids}), reference(graph, {"ids": ids}))


def test_running_out_of_memory_says_what_to_do():
    def outer(b, x):
        table = b.op("Add", x, b.op("Transpose", x))
        return b.op("MatMul", table, x)

    graph = graph_of(lambda b, x: b.op("ReduceMax", b.op("Add", x, b.op("Transpose", x)), [0]), x=("n", 1))
    for each in graph, graph_of(outer, x=("n", 1)):
        with dfrt.compile(each, "cuda") as model:
            with pytest.raises(dfrt.Error, match=r"GPU has no memory left.*smaller inputs"):
                model.run({"x": normal(400_000, 1)})
            assert_close(model.run({"x": normal(4, 1)}), reference(each, {"x": normal(4, 1)}))


def test_constants_are_uploaded_once_and_close_frees_everything(cupy, monkeypatch):
    import weakref

    from dataflow_rt.backends.cuda import weights

    uploaded, upload = [], weights._upload_transposed

    def recording(*arguments):
        uploaded.append(weakref.ref(array := upload(*arguments)))
        return array

    monkeypatch.setattr(weights, "_upload_transposed", recording)
    with dfrt.compile(GRAPH, "cuda") as model:
        for batch in 1, 2, 3:
            model.run({"x": normal(batch, 64)})
        arena = weakref.ref(model.engine.program.managers["cuda"]._arenas[0].block)
        assert len(uploaded) == 8 and all(array() is not None for array in uploaded)
    gc.collect()
    assert arena() is None and all(array() is None for array in uploaded)


def test_what_the_gpu_cannot_run_is_placed_on_the_cpu(cupy):
    def body(b, x, text):
        return b.op("Relu", b.op("Add", x, b.op("Cast", text, to=np.dtype(np.float32)))), text

    inputs = {"x": normal(2), "text": np.array(["1.5", "-2"], object)}
    graph = graph_of(body, **inputs)
    with dfrt.compile(graph, "cuda") as model:
        assert {op.backend for op in model.engine.graph.operations} == {"cuda", "cpu"}
        assert_close(model.run(inputs), reference(graph, inputs))
        outputs = model.run(inputs | {"x": cupy.asarray(inputs["x"])})
        assert_close(outputs | {"y": outputs["y"].get()}, reference(graph, inputs))


def test_a_profile_times_each_function():
    from dataflow_rt.diagnostics.recording import record

    with dfrt.compile(GRAPH, "cuda") as model:
        spans = record(model, {"x": normal(5, 64)}, 1).spans
    assert sum(span.name.startswith("FullyConnected") for span in spans) == 8


def test_automatic_placement_takes_inputs_from_either_side(cupy, tmp_path):
    with dfrt.compile(GRAPH, ["cuda", "cpu"], placement=dfrt.Placement(profile=tmp_path / "costs")) as model:
        for rows in 1, 1, 30000:
            inputs = {"x": normal(rows, 64)}
            expected = reference(GRAPH, inputs)
            assert_close(model.run(inputs), expected)
            assert_close(model.submit(inputs).result(), expected)
            assert_close(on_host(model.run({"x": cupy.asarray(inputs["x"])})), expected)
