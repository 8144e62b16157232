"""Measure a model's latency, throughput and peak memory."""

from __future__ import annotations

import json
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from time import perf_counter
from typing import Any

from dataflow_rt.cli.counts import count
from dataflow_rt.cli.input_options import add_input_arguments, chosen_inputs
from dataflow_rt.cli.model_options import add_model_arguments, compile_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    add = parser.add_argument
    add("--seconds", type=_duration, default=3.0, metavar="S", help="how long to keep calling; default: 3")
    add("--callers", type=count, default=1, metavar="N", help="threads that call at once; default: 1")
    add("--json", action="store_true", help="print the figures as JSON, in seconds and bytes")


def run(arguments: Namespace) -> int:
    figures = _measure(arguments)
    print(json.dumps(figures) if arguments.json else _as_text(figures))
    return 0


def _measure(arguments: Namespace) -> dict[str, Any]:
    start = perf_counter()
    import numpy as np

    from dataflow_rt.diagnostics.timing import peak_resident_bytes, time_calls

    with compile_model(arguments) as model:
        compile_seconds = perf_counter() - start
        inputs = chosen_inputs(arguments, model.engine.graph)
        start = perf_counter()
        model.run(inputs)
        first_call_seconds = perf_counter() - start
        latencies, seconds = time_calls(lambda: model.run(inputs), arguments.seconds, arguments.callers)
        shapes = {name: array.shape for name, array in inputs.items()}
        plan = model.plan(shapes)
    rows = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
    percentiles = np.percentile(latencies, [0, 50, 90, 99]).tolist()
    return {
        "format": 1,
        "shapes": shapes,
        "compile_seconds": compile_seconds,
        "first_call_seconds": first_call_seconds,
        "calls": len(latencies),
        "callers": arguments.callers,
        "latency_seconds": dict(zip(("least", "median", "p90", "p99"), percentiles, strict=True)),
        "calls_per_second": len(latencies) / seconds,
        "rows_per_second": rows * len(latencies) / seconds,
        "peak_resident_bytes": peak_resident_bytes(),
        "planned_bytes": plan.peak_bytes,
        "constant_bytes": plan.constant_bytes,
    }


def _as_text(figures: dict[str, Any]) -> str:
    from dataflow_rt.diagnostics.samples import describe_shapes
    from dataflow_rt.diagnostics.text import milliseconds, table
    from dataflow_rt.sizes import format_size

    latency = ", ".join(f"{name} {milliseconds(s)}" for name, s in figures["latency_seconds"].items())
    peak, planned, constants = (
        format_size(figures[name]) for name in ("peak_resident_bytes", "planned_bytes", "constant_bytes")
    )
    return table(
        [
            ("inputs", describe_shapes(figures["shapes"])),
            (
                "start",
                "{compile_seconds:.2f} s to compile, {first_call_seconds:.2f} s for the first call".format(
                    **figures
                ),
            ),
            ("latency, ms", f"{latency} ({figures['calls']:,} calls, {figures['callers']} at once)"),
            (
                "throughput",
                "{rows_per_second:,.1f} rows/s, {calls_per_second:,.1f} calls/s".format(**figures),
            ),
            ("peak memory", f"{peak} for the process ({constants} constants, {planned} planned for a call)"),
        ]
    )


def _duration(text: str) -> float:
    if not 0 <= float(text) <= 24 * 3600:
        raise ArgumentTypeError(f"expected from 0 seconds to a day's, not {text!r}")
    return float(text)
