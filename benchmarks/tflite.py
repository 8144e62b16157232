"""Time TFLite and circle files beside LiteRT with XNNPACK and onert, after checking our results.

Each peer runs in the fastest of several setups: one interpreter with all the threads or one for each
core, on single inputs or on batches. A ratio above 1 means that we are faster.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT

import dataflow_rt as dfrt
from benchmarks import timing
from dataflow_rt.runtime.interface import TensorInfo

OURS, LITERT, ONERT = "dataflow-rt", "LiteRT", "onert"
TOLERANCE = 1e-4
_BATCHES = (1, 16)

Run = Callable[[np.ndarray], list[np.ndarray]]


def pictures(info: TensorInfo, count: int) -> np.ndarray:
    """Crops of a photograph, since noise gives most models one constant answer."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    shape = info.shape[1:]
    channels_first = len(shape) == 3 and shape[0] == 3
    height, width = shape[1:] if channels_first else shape[:2]
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photo:
        margins = np.random.default_rng(0).uniform(0, 0.3, (count, 4))
        boxes = np.abs(margins - (0, 0, 1, 1)) * (photo.size * 2)
        x = np.stack([photo.resize((width, height), box=tuple(box)) for box in boxes])
    x = x.transpose(0, 3, 1, 2) if channels_first else x if shape[2:] == (3,) else x[..., 1]
    x = np.ascontiguousarray(x).reshape(count, *shape)
    return (
        x / np.float32(255)
        if info.dtype.kind == "f"
        else (x + np.iinfo(info.dtype).min % 256).view(info.dtype)
    )


def litert(path: Path, threads: int, batch: int, kernels: str = "AUTO") -> Run:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        str(path), num_threads=threads, experimental_op_resolver_type=OpResolverType[kernels]
    )
    (given,) = interpreter.get_input_details()
    if batch > 1:
        interpreter.resize_tensor_input(given["index"], [batch, *given["shape"][1:]])
    interpreter.allocate_tensors()
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def run(x: np.ndarray) -> list[np.ndarray]:
        interpreter.reset_all_variables()
        interpreter.set_tensor(given["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def onert(path: Path, threads: int, batch: int = 1) -> Run:
    os.environ["NUM_THREADS"] = os.environ["RUY_THREADS"] = str(threads)
    from onert.infer import session

    if batch > 1:
        raise ValueError("onert's Python package runs the file's own shapes")
    return partial(lambda running, x: running.infer([x]), session(str(path)))


def _onert_runs(path: Path) -> bool:
    """Tried in another process, since onert aborts on some files."""
    code = "from benchmarks.tflite import *; path = Path(sys.argv[1]); "
    code += "onert(path, 1)(pictures(dfrt.compile(path).inputs[0], 1))"
    return subprocess.run([sys.executable, "-c", code, path], capture_output=True).returncode == 0


def _run_all(run: Run, x: np.ndarray, batch: int) -> list[list[np.ndarray]]:
    return [run(x[start : start + batch]) for start in range(0, len(x), batch)]


def _setups(
    load: Callable[[int, int], Run], x: np.ndarray, threads: int, pool: ThreadPoolExecutor
) -> Iterator[tuple[str, timing.Call]]:
    for lanes in sorted({1, min(threads, len(x))}):
        for batch in (size for size in _BATCHES if len(x) % (lanes * size) == 0):
            with suppress(RuntimeError, ValueError):  # Not every file takes a batch.
                runs = [load(threads // lanes, batch) for _ in range(lanes)]
                if all(len(y) == batch for y in runs[0](x[:batch])):
                    shares = partial(
                        pool.map if lanes > 1 else map, _run_all, runs, np.split(x, lanes), [batch] * lanes
                    )
                    yield f"{lanes} x {batch}", lambda shares=shares: list(shares())
    if len(x) == 1 < threads:
        yield "1 thread", partial(load(1, 1), x)


def _check(path: Path, actual: list[np.ndarray], expected: list[np.ndarray]) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = TOLERANCE * max(1, np.abs(theirs).max()) if theirs.dtype.kind == "f" else 1
        if not (error := np.abs(ours - theirs.astype(float)).max()) <= tolerance:
            sys.exit(f"{path.name}: our result differs from the reference by {error}")


def _benchmark(path: Path, options: argparse.Namespace) -> Iterator[dict[str, object]]:
    peers = {} if path.suffix == ".circle" else {LITERT: partial(litert, path)}
    if _onert_runs(path):
        peers[ONERT] = partial(onert, path)
    with dfrt.compile(path, threads=options.threads) as model, ThreadPoolExecutor(options.threads) as pool:
        (info,) = model.inputs
        reference = litert(path, 1, 1, "BUILTIN_REF") if LITERT in peers else onert(path, options.threads)
        _check(path, list(model.run({info.name: pictures(info, 1)}).values()), reference(pictures(info, 1)))
        for count in options.inputs:
            x = pictures(info, count)
            parts = np.split(x, count) if info.shape[0] == 1 else [x]
            calls: dict[str, timing.Call] = {
                OURS: lambda parts=parts: [model.run({info.name: part}) for part in parts]
            }
            labels = {OURS: ""}
            for peer, load in peers.items():
                setups = dict(_setups(load, x[: 2 * _BATCHES[-1]], options.threads, pool))
                trial = timing.interleave(setups, rounds=2, turn_seconds=0.02)
                best = min(trial, key=trial.__getitem__)
                calls[peer], labels[peer] = dict(_setups(load, x, options.threads, pool))[best], f" ({best})"
            seconds = timing.interleave(calls, options.rounds, turn_seconds=0.05)
            row: dict[str, object] = {"model": path.stem, "inputs": count}
            for name, time in seconds.items():
                row[f"{name}, ms"] = timing.milliseconds(time) + labels[name]
                if name != OURS:
                    row[f"vs {name}"] = timing.ratio(time, seconds[OURS])
            print("; ".join(f"{heading}: {cell}" for heading, cell in row.items()), file=sys.stderr)
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files with one input, which is an image")
    parser.add_argument("--inputs", nargs="+", type=int, default=[1, 256], help="default: 1 256")
    parser.add_argument("--rounds", type=int, default=7, help="timed turns for each runtime; default: 7")
    parser.add_argument("--threads", type=int, default=CPU_COUNT, help="default: one for each core")
    options = parser.parse_args()
    rows = [row for path in options.models for row in _benchmark(path, options)]
    print(timing.report(rows, [OURS, "ai-edge-litert", ONERT]))
    print(f"\nThreads: {options.threads}. A peer's setup is its interpreters x the inputs in a call.")


if __name__ == "__main__":
    main()
