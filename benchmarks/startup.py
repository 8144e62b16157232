"""Time what comes before a steady call: a new process, a new shape, and compiling small and large graphs."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np

import dataflow_rt as dfrt
from benchmarks import scenarios, timing
from benchmarks.models import MODELS, model_named
from benchmarks.observing import observe
from benchmarks.peers import PEERS
from benchmarks.scenarios import OURS, saved

Row = dict[str, object]


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def process(options: argparse.Namespace) -> list[Row]:
    """From starting Python to the first result for one input. Warm rows are medians of three."""
    rows: list[Row] = []
    path = options.model.path()
    with saved(options.model.inputs()) as inputs, TemporaryDirectory() as cache:
        starts = [(f"{OURS}, empty caches", OURS, 1), (OURS, OURS, 3), *((peer, peer, 3) for peer in PEERS)]
        for label, runtime, count in starts:
            runs = [observe(scenarios.one_call, runtime, path, inputs, {}, cache=cache) for _ in range(count)]
            middle = sorted((run[0] for run in runs), key=lambda reading: reading.seconds)[count // 2]
            imported = ", ".join(middle.said["imported"]) or "neither"
            cells = {"seconds": f"{middle.seconds:.2f}", "peak, MiB": f"{middle.peak:.0f}"}
            rows.append(
                {"runtime": label, **cells, "imports onnx, numba": imported if runtime == OURS else ""}
            )
    return rows


def shapes(options: argparse.Namespace) -> list[Row]:
    """MiniLM: what the first call with a shape takes beyond the second, over 40 lengths."""
    minilm, rows = MODELS["minilm"], []
    for batch in 1, 8:
        with dfrt.compile(minilm.path()) as model:
            model.run(minilm.inputs(batch, 128))
            calls = [partial(model.run, minilm.inputs(batch, length)) for length in range(10, 130, 3)]
            extra = sorted(_seconds(call) - _seconds(call) for call in calls)
        median, high = (timing.milliseconds(extra[index]) for index in (20, 36))
        rows.append({"batch": batch, "median, ms": median, "90th percentile": high})
    return rows


def _graph(nodes: int, wide: bool) -> dfrt.Graph:
    """A chain of residual layers; or branches that are all live when the last node joins them."""
    random = np.random.default_rng()
    builder = dfrt.GraphBuilder()
    x = y = builder.input("x", np.float32, ("batch", 8))
    branches = []
    for _ in range(nodes // 3):
        source = x if wide else y
        product = builder.op("MatMul", source, random.standard_normal((8, 8), np.float32))
        branches.append(y := builder.op("Softmax", builder.op("Add", product, source)))
    builder.output("y", builder.op("Concat", *branches, axis=1) if wide else y)
    return builder.build()


def _compile_and_bind(graph: dfrt.Graph) -> None:
    with dfrt.compile(graph) as model:
        model.plan({"x": (1, 8)})


def graphs(options: argparse.Namespace) -> list[Row]:
    """Milliseconds to compile and bind a graph that is not in the cache."""
    rows: list[Row] = []
    for wide in False, True:
        row: Row = {"graph": "wide" if wide else "deep"}
        for nodes, count in (3, 21), (1000, 3), (10_000, 3):
            times = [_seconds(partial(_compile_and_bind, _graph(nodes, wide))) for _ in range(count)]
            row[f"{nodes:,} nodes"] = timing.milliseconds(statistics.median(times))
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=model_named, default=MODELS["resnet50"], help="default: resnet50")
    timing.print_sections(parser, [process, shapes, graphs], [OURS, *PEERS])


if __name__ == "__main__":
    main()
