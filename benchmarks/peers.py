"""onnxruntime and OpenVINO on the CPU, in float32, each at its best.

A peer runs a batch either in one multi-threaded call, or as sub-batches on a single-threaded lane for each
core. Which is faster depends on the model and the machine, so a short pre-run picks.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.feeds import Arrays

Run = Callable[[Arrays], Arrays]


def onnxruntime_session(model: Path | bytes, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _load_onnxruntime(path: Path, example: Arrays, lanes: int, threads_per_lane: int) -> list[Run]:
    session = onnxruntime_session(path, threads_per_lane)
    names = [output.name for output in session.get_outputs()]
    # A session is thread-safe, so the lanes share one, and its weights.
    return [lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))] * lanes


def _load_openvino(path: Path, example: Arrays, lanes: int, threads_per_lane: int) -> list[Run]:
    # OpenVINO sends no telemetry when this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    # It picks faster kernels for fixed shapes.
    model.reshape({name: list(array.shape) for name, array in example.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # its default is bfloat16 where the CPU has that
        "INFERENCE_NUM_THREADS": lanes * threads_per_lane,
        "NUM_STREAMS": str(lanes),
    }
    compiled = core.compile_model(model, "CPU", settings)

    def run(request: Any, inputs: Arrays) -> Arrays:
        results = request.infer(inputs, share_inputs=True)
        return {name: array for port, array in results.items() for name in port.names}

    return [partial(run, compiled.create_infer_request()) for _ in range(lanes)]


PEERS = {"onnxruntime": _load_onnxruntime, "openvino": _load_openvino}


@dataclass(frozen=True)
class Setup:
    """One way for a peer to run a given batch."""

    label: str
    call: Callable[[], list[Arrays]]  # the outputs of each sub-batch: joining them is not charged to the peer

    def outputs(self) -> Arrays:
        parts = self.call()
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def one_call(peer: str, path: Path, inputs: Arrays, threads: int) -> Setup:
    (run,) = PEERS[peer](path, inputs, 1, threads)
    return Setup("one call", lambda: [run(inputs)])


def _on_lanes(peer: str, path: Path, parts: list[Arrays], threads: int, pool: ThreadPoolExecutor) -> Setup:
    idle: SimpleQueue[Run] = SimpleQueue()
    for run in PEERS[peer](path, parts[0], threads, 1):
        idle.put(run)

    def run_part(part: Arrays) -> Arrays:
        run = idle.get()
        try:
            return run(part)
        finally:
            idle.put(run)

    return Setup(f"lanes of {_batch_size(parts[0])}", lambda: list(pool.map(run_part, parts)))


def _batch_size(inputs: Arrays) -> int:
    return len(next(iter(inputs.values())))


def _splits(inputs: Arrays, threads: int) -> Iterator[list[Arrays]]:
    """The batch in equal parts of several sizes: small ones stay in cache, and large ones reuse weights."""
    batch = _batch_size(inputs)
    for size in sorted({1, 4, max(1, batch // threads)}):
        if size < batch and batch % size == 0:
            yield [{name: x[at : at + size] for name, x in inputs.items()} for at in range(0, batch, size)]


@contextmanager
def at_its_best(peer: str, path: Path, inputs: Arrays, threads: int) -> Iterator[Setup]:
    """The peer's fastest setup for these inputs, whose first axis is the batch."""
    with ThreadPoolExecutor(threads) as pool:
        yield _fastest(
            one_call(peer, path, inputs, threads),
            *(_on_lanes(peer, path, parts, threads, pool) for parts in _splits(inputs, threads)),
        )


def _fastest(*setups: Setup) -> Setup:
    if len(setups) == 1:
        return setups[0]
    seconds = timing.interleave({setup.label: setup.call for setup in setups}, rounds=2, turn_seconds=0.05)
    return min(setups, key=lambda setup: seconds[setup.label])
