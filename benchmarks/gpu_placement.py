"""Automatic placement beside each backend alone, and how far copies overlap with work.

python -m benchmarks.gpu_placement
"""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import dataflow_rt as dfrt
from benchmarks.feeds import Arrays
from benchmarks.models import MODELS
from benchmarks.timing import interleave, milliseconds, report, table


def perceptron() -> dfrt.Graph:
    rng, builder = np.random.default_rng(0), dfrt.GraphBuilder()
    x = builder.input("x", "float32", ("batch", 256))
    for _ in range(4):
        x = builder.op("Tanh", builder.op("MatMul", x, rng.standard_normal((256, 256), np.float32) / 16))
    builder.output("y", x)
    return builder.build()


def two_branches() -> dfrt.Graph:
    """Large products, which suit the GPU, beside a long recurrence on little data, which does not."""
    rng, builder = np.random.default_rng(0), dfrt.GraphBuilder()
    x, steps = builder.input("x", "float32", (2048, 1)), builder.input("steps", "float32", (200, 1, 8))
    x = builder.op("Mul", x, rng.standard_normal(2048, np.float32))
    for _ in range(6):
        x = builder.op("Tanh", builder.op("MatMul", x, rng.standard_normal((2048, 2048), np.float32) / 45))
    builder.output("products", builder.op("ReduceMean", x, [1]))
    builder.output("states", builder.op("RNN", steps, *rng.standard_normal((2, 1, 8, 8), np.float32) / 4))
    return builder.build()


def compare_placements(name: str, source: Any, inputs: Arrays, profile: Path) -> dict[str, str]:
    models = {backend: dfrt.compile(source, backend) for backend in ("cpu", "cuda")}
    models["automatic"] = dfrt.compile(source, ["cuda", "cpu"], placement=dfrt.Placement(profile=profile))
    seconds = interleave({key: partial(model.run, inputs) for key, model in models.items()}, 15, 0.03)
    homes = Counter(operation.backend for operation in models["automatic"].engine.graph.operations)
    for model in models.values():
        model.close()
    return {
        "model": name,
        **{f"{key} ms": milliseconds(value) for key, value in seconds.items()},
        "over the better": f"{seconds['automatic'] / min(seconds['cpu'], seconds['cuda']):.2f}",
        "placed on": " and ".join(sorted(homes)),
    }


def compare_submissions(name: str, batch: int = 64, calls: int = 16) -> dict[str, str]:
    inputs = MODELS[name].inputs(batch)
    with dfrt.compile(MODELS[name].path(random_weights=True), "cuda", precision="float16") as model:

        def submit_all() -> None:
            for future in [model.submit(inputs) for _ in range(calls)]:
                future.result()

        large = {key: np.concatenate([array] * calls) for key, array in inputs.items()}
        ways = {
            "run": lambda: [model.run(inputs) for _ in range(calls)],
            "submit": submit_all,
            "one call, in slices": lambda: model.run(large),
        }
        seconds = interleave(ways, 3, 0.1)
    return {
        "model": name,
        **{f"{way}, ms for {batch} rows": milliseconds(s / calls) for way, s in seconds.items()},
    }


def main() -> None:
    rng = np.random.default_rng(0)
    cases: dict[str, tuple[Any, Arrays]] = {
        f"perceptron, batch {batch}": (perceptron(), {"x": rng.standard_normal((batch, 256), np.float32)})
        for batch in (1, 4096)
    }
    shapes = {"x": (2048, 1), "steps": (200, 1, 8)}
    cases["two branches"] = (
        two_branches(),
        {k: rng.standard_normal(s, np.float32) for k, s in shapes.items()},
    )
    for name in "minilm", "resnet50":
        cases[f"{name}, batch 1"] = (MODELS[name].path(random_weights=True), MODELS[name].inputs())
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare_placements(name, *case, Path(folder, "costs.json")) for name, case in cases.items()]
    print(report(rows, ["cupy-cuda13x"]), flush=True)
    print(f"\n{table([compare_submissions(name) for name in ('resnet50', 'minilm')])}")


if __name__ == "__main__":
    main()
