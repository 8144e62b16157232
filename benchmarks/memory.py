"""Measure whole processes' memory from outside, with warm caches unless a row says otherwise. Linux only."""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import scenarios, timing
from benchmarks.models import MODELS, model_named
from benchmarks.observing import MIB, Reading, observe
from benchmarks.peers import PEERS
from benchmarks.scenarios import OURS, saved

Row = dict[str, object]


def _warm(*arguments: object) -> Reading:
    observe(scenarios.one_call, OURS, *arguments)
    return observe(scenarios.one_call, OURS, *arguments)[0]


def peak(options: argparse.Namespace) -> list[Row]:
    """ResNet-50 at batch 128, in one call."""
    model = MODELS["resnet50"]
    with saved(model.inputs(128)) as inputs, TemporaryDirectory() as cache:

        def peak_of(runtime: str) -> float:
            return observe(scenarios.one_call, runtime, model.path(), inputs, {}, cache=cache)[0].peak

        peaks = {name: peak_of(name) for name in PEERS}
        peaks[f"{OURS}, compiling kernels and model"] = peak_of(OURS)
        shutil.rmtree(Path(cache, "artifacts"))
        peaks[f"{OURS}, compiling the model"] = peak_of(OURS)
        peaks[OURS] = peak_of(OURS)
    leaner = min(peaks[name] for name in PEERS)
    return [
        {"runtime": name, "peak, MiB": f"{mib:.0f}", "of the leaner peer": f"{mib / leaner:.2f}"}
        for name, mib in peaks.items()
    ]


def flat(options: argparse.Namespace) -> list[Row]:
    """ResNet-50 as the batch grows, and under limits."""
    model, rows = MODELS["resnet50"], []
    for batch, limit in (32, None), (128, None), (320, None), (32, "32MB"), (32, "12MB"):
        with saved(model.inputs(batch)) as inputs:
            reading = _warm(model.path(), inputs, {"memory_limit": limit})
        rest = reading.peak - reading.said["io_bytes"] / MIB
        sizes = {"peak, MiB": f"{reading.peak:.0f}", "without inputs and outputs": f"{rest:.0f}"}
        rows.append({"batch": batch, "memory_limit": limit or "", **sizes})
    return rows


def loading(options: argparse.Namespace) -> list[Row]:
    """Compiling a new model and packing its weights, in MiB: how far memory rises, and what stays."""
    rows: list[Row] = []
    with TemporaryDirectory() as cache:
        for model in MODELS["resnet50"], MODELS["bert"]:
            shapes = {name: array.shape for name, array in model.inputs().items()}
            observe(scenarios.load_and_pack, model.path(), shapes, cache=cache)
            shutil.rmtree(Path(cache, "artifacts"))
            before, after = observe(scenarios.load_and_pack, model.path(), shapes, cache=cache)
            sizes = {
                "file": model.path().stat().st_size / MIB,
                "rise": after.peak - before.resident,
                "stays": after.resident - before.resident,
            }
            rows.append({"model": model.name, **{name: f"{mib:.0f}" for name, mib in sizes.items()}})
    return rows


def plans(options: argparse.Namespace) -> list[Row]:
    """One input under Linear, in MiB. Measured: the first call's rise in private memory, less its outputs."""
    rows: list[Row] = []
    for model in options.models:
        with saved(model.inputs()) as inputs:
            observe(scenarios.planned_call, model.path(), inputs)
            before, after = observe(scenarios.planned_call, model.path(), inputs)
        plan, mapped = before.said, after.resident - after.anonymous
        rows.append(
            {
                "model": model.name,
                "no reuse": f"{plan['unshared_bytes'] / MIB:.1f}",
                "planned": f"{plan['peak_bytes'] / MIB:.1f}",
                "measured": f"{after.peak - mapped - before.anonymous - after.said / MIB:.1f}",
                "over lower bound": f"{plan['peak_bytes'] / plan['lower_bound_bytes']:.3f}",
                "Dataflow": f"{plan['dataflow'] / plan['peak_bytes']:.2f}x",
                "Parallel": f"{plan['parallel'] / plan['peak_bytes']:.2f}x",
            }
        )
    return rows


def shapes(options: argparse.Namespace) -> list[Row]:
    """MiniLM, resident MiB: after a small call, one of 32 x 512, and 1,000 of up to 4 x 64."""
    path, rows = MODELS["minilm"].path(), []
    observe(scenarios.large_then_small, OURS, path, 50)
    for runtime in "onnxruntime", OURS:
        small, large, last = observe(scenarios.large_then_small, runtime, path, 1000)
        sizes = {"at first": small.resident, "peak": large.peak, "at the end": last.resident}
        rows.append({"runtime": runtime, **{name: f"{mib:.0f}" for name, mib in sizes.items()}})
    return rows


def leaks(options: argparse.Namespace) -> list[Row]:
    """Rounds of compile, run and close, on ResNet-18."""
    model = MODELS["resnet18"]
    with saved(model.inputs(8)) as inputs:
        _warm(model.path(), inputs, {})
        readings = observe(scenarios.compile_and_close, model.path(), inputs, 100)
    return [
        {
            "rounds": rounds,
            "resident, MiB": f"{r.resident:.1f}",
            "files": r.descriptors,
            "threads": r.threads,
            "maps": r.maps,
        }
        for rounds, r in zip((5, 105), readings, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", type=model_named, default=MODELS.values(), help="for plans")
    timing.print_sections(parser, [peak, flat, loading, plans, shapes, leaks], [OURS, *PEERS])


if __name__ == "__main__":
    main()
