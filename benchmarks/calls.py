"""What the runtime itself costs: tiny graphs, branches, each way of calling, and the bare matrix product."""

import argparse
import asyncio
from collections.abc import Callable
from functools import partial

import dask.threaded
import numpy as np

import dataflow_rt as dfrt
from benchmarks import timing
from benchmarks.models import MODELS
from dataflow_rt.backends.cpu import host
from dataflow_rt.backends.cpu.peak import measure_peak_gflops
from dataflow_rt.options import EXECUTOR_NAMES

Rows = list[dict[str, object]]


def _normal(*shape: int, seed: int = 0) -> np.ndarray:
    return (np.random.default_rng(seed).standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)


def tiny(options: argparse.Namespace) -> Rows:
    """One call of MatMul, Add and Relu on 1 x 16 numbers."""
    builder = dfrt.GraphBuilder()
    x = builder.input("x", "float32", ("batch", 16))
    builder.output("y", builder.op("Relu", builder.op("Add", builder.op("MatMul", x, _normal(16, 16)), x)))
    inputs = {"x": _normal(1, 16)}
    with dfrt.compile(builder.build()) as model:
        calls = {"run": partial(model.run, inputs), "submit": lambda: model.submit(inputs).result()}
        seconds = timing.interleave(calls, options.rounds)
    return [{"call": name, "microseconds": f"{1e6 * value:.1f}"} for name, value in seconds.items()]


def branches(options: argparse.Namespace) -> Rows:
    """Independent chains of 24 x 64 x 64 products, each too small to split among cores."""
    rows: Rows = []
    for count, length in (2, 4000), (8, 1000), (4, 200):
        builder = dfrt.GraphBuilder()
        x = builder.input("x", "float32", (24, 64))
        for branch in range(count):
            y, weights = x, builder.constant(np.linalg.qr(_normal(64, 64, seed=branch))[0])
            for _ in range(length):
                y = builder.op("Tanh", builder.op("MatMul", y, weights))
            builder.output(f"y{branch}", y)
        models = {name: dfrt.compile(builder.build(), executor=name) for name in ("linear", "parallel")}
        calls = {name: partial(model.run, {"x": _normal(24, 64)}) for name, model in models.items()}
        seconds = timing.interleave(calls, options.rounds)
        cells = {f"{name}, ms": timing.milliseconds(value) for name, value in seconds.items()}
        speed_up = timing.ratio(seconds["linear"], seconds["parallel"])
        rows.append({"branches": count, "products in each": length, **cells, "speed-up": speed_up})
    return rows


def interfaces(options: argparse.Namespace) -> Rows:
    """Milliseconds for one batch through each executor and each way of calling."""
    rows: Rows = []
    loop = asyncio.new_event_loop()
    for name, batch, size in (
        ("minilm", 1, 19),
        ("minilm", 45, 77),
        ("resnet18", 1, 160),
        ("resnet18", 21, 256),
    ):
        inputs = MODELS[name].inputs(batch, size)
        models = {
            executor: dfrt.compile(MODELS[name].path(), executor=executor) for executor in EXECUTOR_NAMES
        }
        seconds = timing.interleave(_ways_to_call(models, inputs, loop), options.rounds)
        cells = {way: timing.milliseconds(value) for way, value in seconds.items()}
        rows.append({"model": name, "batch": batch, "size": size, **cells})
    loop.close()
    return rows


def _ways_to_call(
    models: dict[str, dfrt.CompiledModel], inputs: dict[str, np.ndarray], loop: asyncio.AbstractEventLoop
) -> dict[str, Callable[[], object]]:
    model = models["parallel"]
    return {
        **{executor: partial(each.run, inputs) for executor, each in models.items()},
        "submit": lambda: model.submit(inputs).result(),
        "run_async": lambda: loop.run_until_complete(model.run_async(inputs)),
        "task_graph": lambda: dask.threaded.get(*model.task_graph(inputs)),
    }


def product(options: argparse.Namespace) -> Rows:
    """A product by constant weights on one core, beside the FMA peak of the same instruction set."""
    rows: Rows = []
    peak = measure_peak_gflops(1)
    for count, depth, columns in (128, 384, 1536), (1024, 1024, 1024), (777, 2000, 500):
        builder = dfrt.GraphBuilder()
        x = builder.input("x", "float32", (count, depth))
        builder.output("y", builder.op("MatMul", x, _normal(depth, columns)))
        with dfrt.compile(builder.build(), threads=1) as model:
            seconds = timing.interleave(
                {"": partial(model.run, {"x": _normal(count, depth)})}, options.rounds
            )
        rate = 2 * count * depth * columns / seconds[""] / 1e9
        shape = f"{count} x {depth} x {columns}"
        rows.append(
            {"shape": shape, "lanes": host.LANES, "GFLOP/s": f"{rate:.0f}", "of peak": f"{rate / peak:.0%}"}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each call; default: 5")
    timing.print_sections(parser, [tiny, branches, interfaces, product], ["dataflow-rt"])


if __name__ == "__main__":
    main()
