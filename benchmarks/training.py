"""A ResNet-18 training step beside PyTorch eager: `python -m benchmarks.training`. Linux only.

Both sides take SGD steps in float32 on the same weights and batch, with batch norms' statistics frozen.
They take turns, each in a new process, whose peak of memory includes its imports and loading.
"""

import argparse
import os
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from benchmarks import training_scenarios as scenarios
from benchmarks.observing import Reading, observe
from benchmarks.timing import milliseconds, ratio, report

OURS = "dataflow-rt"
WARM_UP_STEPS = 2


def export(path: Path) -> None:
    """Batch norms are not folded, so that both sides train the same numbers."""
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(scenarios.resnet18(), (torch.zeros(2, 3, 224, 224),), path, dynamo=False, **options)


def compare(path: Path, head_only: bool, options: argparse.Namespace) -> list[dict[str, object]]:
    sides = {OURS: ("ours", path), "PyTorch": ("pytorch", False), "PyTorch, channels last": ("pytorch", True)}
    observe(scenarios.timed_steps, "ours", 1, options.batch, head_only, path)  # Kernels are compiled once.
    readings: dict[str, list[Reading]] = {name: [] for name in sides}
    for _ in range(options.rounds):
        for name, (side, argument) in sides.items():
            count = WARM_UP_STEPS + options.steps
            readings[name] += observe(scenarios.timed_steps, side, count, options.batch, head_only, argument)
    seconds = {
        name: statistics.median(each for run in runs for _, each in run.said[WARM_UP_STEPS:])
        for name, runs in readings.items()
    }
    peaks = {name: max(run.peak for run in runs) for name, runs in readings.items()}
    losses = {name: [loss for loss, _ in runs[0].said] for name, runs in readings.items()}
    np.testing.assert_allclose(losses[OURS], losses["PyTorch"], rtol=1e-5, err_msg="the losses differ")
    return [
        {
            "trained": "the last layer" if head_only else "every weight",
            "runtime": name,
            "ms a step": milliseconds(seconds[name]),
            "our speed": ratio(seconds[name], seconds[OURS]),
            "peak MiB": round(peaks[name]),
            "our memory": ratio(peaks[OURS], peaks[name]),
        }
        for name in sides
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed in each round")
    options = parser.parse_args()
    # PyTorch's threads spin while they wait, so two that land on one core take several times as long.
    os.environ.setdefault("OMP_PROC_BIND", "true")
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "resnet18.onnx"))
        rows = [row for head_only in (False, True) for row in compare(path, head_only, options)]
    print(report(rows, ["torch"]))
    print("\nWith every weight trained, the targets are 1.2x PyTorch's speed and 0.6x its memory.")


if __name__ == "__main__":
    main()
