"""What the memory and start-up benchmarks run in processes of their own. See `observing`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import dataflow_rt as dfrt
from benchmarks.feeds import Arrays
from benchmarks.models import MODELS
from benchmarks.observing import forget_peak

OURS = "dataflow-rt"


@contextmanager
def saved(inputs: Arrays) -> Iterator[Path]:
    """Making inputs takes several times their size, so a scenario only loads them."""
    with TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "inputs.npz"), **inputs)
        yield path


def _nbytes(*groups: Arrays) -> int:
    return sum(array.nbytes for arrays in groups for array in arrays.values())


def _runner(runtime: str, path: str, example: Arrays, **options: Any) -> Any:
    if runtime == OURS:
        return dfrt.compile(path, **options).run
    from benchmarks.peers import PEERS
    from dataflow_rt.options import usable_cores

    return PEERS[runtime](Path(path), example, 1, usable_cores())[0]


def one_call(runtime: str, path: str, inputs_file: str, options: dict[str, Any]) -> Iterator[Any]:
    inputs = dict(np.load(inputs_file))
    run = _runner(runtime, path, inputs, **options)
    outputs = run(inputs)
    yield {"io_bytes": _nbytes(inputs, outputs), "imported": sorted({"onnx", "numba"} & sys.modules.keys())}


def load_and_pack(path: str, shapes: dict[str, list[int]]) -> Iterator[Any]:
    for module in "frontends.onnx.reader", "runtime.compiler", "backends.cpu":
        import_module(f"dataflow_rt.{module}")
    yield
    with dfrt.compile(path) as model:
        model.plan(shapes)
        yield


def planned_call(path: str, inputs_file: str) -> Iterator[Any]:
    inputs = dict(np.load(inputs_file))
    shapes = {name: array.shape for name, array in inputs.items()}
    peaks = {}
    for executor in "parallel", "dataflow":
        with dfrt.compile(path, executor=executor) as model:
            peaks[executor] = model.plan(shapes).peak_bytes
    with dfrt.compile(path, executor="linear") as model:
        plan = model.plan(shapes)
        forget_peak()
        yield vars(plan) | peaks
        outputs = model.run(inputs)
        yield _nbytes(outputs)


def large_then_small(runtime: str, path: str, calls: int) -> Iterator[Any]:
    minilm = MODELS["minilm"]
    run = _runner(runtime, path, {})
    run(minilm.inputs(1, 16))
    yield
    run(minilm.inputs(32, 512))
    yield
    random = np.random.default_rng(0)
    for _ in range(calls):
        run(minilm.inputs(int(random.integers(1, 5)), int(random.integers(4, 65))))
    yield


def compile_and_close(path: str, inputs_file: str, rounds: int) -> Iterator[Any]:
    inputs = dict(np.load(inputs_file))
    for count in 5, rounds:
        for _ in range(count):
            with dfrt.compile(path) as model:
                model.run(inputs)
                model.run({name: array[:1] for name, array in inputs.items()})
        yield
