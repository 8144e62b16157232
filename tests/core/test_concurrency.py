"""Many callers, failures, cancellation, `close`, Ctrl-C and forks."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.lowering import program
from dataflow_rt.scheduler.tensor_manager import TensorManager
from tests.core.checks import assert_close, reference
from tests.core.models import layers, layers_inputs

GRAPH = layers()


def assert_right(outputs, batch, seed=0):
    assert_close(outputs, reference(GRAPH, layers_inputs(batch, seed)))


@pytest.fixture
def gate(monkeypatch):
    """No task runs until this is set."""
    event, run = threading.Event(), TensorManager.run
    monkeypatch.setattr(TensorManager, "run", lambda *arguments: event.wait(60) and run(*arguments))
    yield event
    event.set()


@pytest.mark.parametrize("granularity", ["auto", "op"])
def test_many_threads_share_a_model_through_failures_and_new_shapes(
    backend, executor, granularity, monkeypatch
):
    monkeypatch.setattr(program, "MOST_BINDINGS", 6)

    def call(seed):
        batch = [1, 2, 3, 7, 600][seed % 5]
        if seed % 7:
            return assert_right(model.run(layers_inputs(batch, seed)), batch, seed)
        with pytest.raises(dfrt.ExecutionError, match="Gather node"):
            model.run(layers_inputs(batch) | {"ids": np.full(batch, 10)})

    with (
        dfrt.compile(GRAPH, backend, executor, granularity, threads=3) as model,
        ThreadPoolExecutor(8) as pool,
    ):
        assert len(list(pool.map(call, range(100)))) == 100


def test_submit_copies_its_inputs_and_a_call_can_be_cancelled_or_fail(executor, gate):
    with dfrt.compile(GRAPH, executor=executor, threads=1) as model:
        inputs = layers_inputs(2)
        first, cancelled, last = (model.submit(inputs) for _ in range(3))
        failing = model.submit(inputs | {"ids": [0, 10]})
        inputs["x"][:] = np.nan
        assert cancelled.cancel()
        gate.set()
        assert isinstance(failing.exception(), dfrt.ExecutionError)
        for future in first, last, model.submit(layers_inputs(2)):
            assert_right(future.result(), 2)


def test_submit_waits_while_the_queue_is_full(gate):
    futures = []
    with dfrt.compile(GRAPH, threads=2) as model, ThreadPoolExecutor(1) as pool:
        producer = pool.submit(lambda: [futures.append(model.submit(layers_inputs(2, n))) for n in range(50)])
        wait([producer], timeout=0.5)
        accepted = len(futures)
        gate.set()
    assert 2 <= accepted <= 10 and len(futures) == 50
    for seed, future in enumerate(futures):
        assert_right(future.result(timeout=0), 2, seed)


def test_run_async_copies_its_inputs_leaves_the_loop_free_and_can_be_cancelled(executor, gate):
    async def main(model):
        inputs = layers_inputs(2)
        calls = [model.run_async(inputs) for _ in range(40)]
        inputs["x"][:] = np.nan
        tasks = list(map(asyncio.create_task, calls))
        await asyncio.sleep(0.01)
        for task in tasks[::2]:
            task.cancel()
        gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with dfrt.compile(GRAPH, executor=executor, threads=2) as model:
        results = asyncio.run(main(model))
    assert all(isinstance(result, asyncio.CancelledError) for result in results[::2])
    for result in results[1::2]:
        assert_right(result, 2)


def our_threads():
    return {t for t in threading.enumerate() if t.name.startswith(("dataflow-rt-task", "dataflow-rt-call"))}


def test_close_finishes_what_was_submitted_ends_the_threads_and_refuses_more(backend, executor):
    before = our_threads()
    model = dfrt.compile(GRAPH, backend, executor, "op")
    futures = [model.submit(layers_inputs(2, seed)) for seed in range(4)]
    model.close()
    model.close()
    assert our_threads() <= before
    for seed, future in enumerate(futures):
        assert_right(future.result(timeout=0), 2, seed)
    for method in model.run, model.submit, model.run_async, model.task_graph, model.plan:
        with pytest.raises(dfrt.Error, match="closed"):
            method(layers_inputs(2))


def test_close_from_a_callback_finishes_what_was_submitted(executor, gate):
    model = dfrt.compile(GRAPH, executor=executor, granularity="op", threads=1)
    futures = [model.submit(layers_inputs(2, seed)) for seed in range(4)]
    futures[0].add_done_callback(lambda _: model.close())
    gate.set()
    for seed, future in enumerate(futures):
        assert_right(future.result(timeout=60), 2, seed)


@pytest.mark.parametrize(
    "call", [lambda m, x: m.run(x), lambda m, x: m.submit(x).result()], ids=["run", "submit"]
)
def test_a_call_that_meets_close_is_finished_or_refused(executor, call):
    def keep_calling(model, started):
        with pytest.raises(dfrt.Error, match="closed"):
            while True:
                assert_right(call(model, layers_inputs(2)), 2)
                started.set()

    for _ in range(5):
        with ThreadPoolExecutor(4) as pool, dfrt.compile(GRAPH, "cpu", executor, "op") as model:
            started = threading.Event()
            callers = [pool.submit(keep_calling, model, started) for _ in range(4)]
            assert started.wait(60)
        for caller in callers:
            caller.result()


def run_python(*arguments, **environment):
    ended = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (ended.returncode, ended.stdout) == (0, "survived\n"), ended.stderr


FORK_WHILE_COMPILING = """
import os, psutil, signal, threading, time
from dataflow_rt.backends.cpu.kernels import load_kernel

threading.Thread(target=load_kernel, args=["script.run"]).start()
while not psutil.Process().children():
    time.sleep(0.001)
if not os.fork():
    signal.alarm(120)
    os._exit(not load_kernel("script.run").address)
print(os.wait()[1] or "survived")
"""


def test_a_child_forked_while_a_kernel_compiles_can_load_kernels(tmp_path):
    run_python("-c", FORK_WHILE_COMPILING, DATAFLOW_RT_CACHE=str(tmp_path))


@pytest.mark.parametrize("ordeal", ["interrupts", "forks"])
def test_a_model_stays_usable_and_right(ordeal, executor):
    run_python("-m", "tests.core.ordeals", ordeal, executor)
