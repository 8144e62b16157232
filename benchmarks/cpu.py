"""Time whole models on the CPU beside the peers, after checking every result against onnxruntime's.

A ratio above 1 means that we are faster. GFLOP/s counts nominal operations, so Winograd can pass the peak.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from dask.system import CPU_COUNT

from benchmarks import peers, timing
from benchmarks.feeds import Arrays
from benchmarks.flops import count_flops
from benchmarks.models import MODELS, Model, model_named
from dataflow_rt.cli.counts import count

OURS, REFERENCE = "dataflow-rt", "onnxruntime"
TOLERANCE = 1e-4
# One rounding that falls the other way spreads through a dynamically quantised model: on int8 MiniLM,
# onnxruntime differs from itself by 0.16 when its graph optimisations are turned off.
QUANTISED_TOLERANCE = 0.2

Row = dict[str, object]


def relative_error(actual: Arrays, expected: Arrays) -> float:
    """The norm of the difference over the expected norm, in the worst row of any output. NaN if any is.

    The largest single difference is no test at 1e-4: on Whisper's encoder the peers differ by 2e-4 in it.
    """
    if any(name not in actual or actual[name].shape != array.shape for name, array in expected.items()):
        return float("inf")
    errors = [
        np.linalg.norm(row - expected_row) / np.linalg.norm(expected_row)
        for name in expected
        for row, expected_row in zip(actual[name], expected[name], strict=True)
    ]
    return float(np.max(errors))


def _checked_error(runtime: str, model: Model, actual: Arrays, expected: Arrays) -> float:
    error, tolerance = relative_error(actual, expected), QUANTISED_TOLERANCE if model.quantised else TOLERANCE
    if not error < tolerance:
        sys.exit(f"{model.name}: {runtime} differs from {REFERENCE} by {error:.1e}; the limit is {tolerance}")
    return error


def _compare(
    model: Model, path: Path, inputs: Arrays, ours: peers.Run | None, options: argparse.Namespace
) -> tuple[dict[str, float], Row]:
    """Each runtime's seconds for one batch, and the cells that show them."""
    expected = peers.one_call(REFERENCE, path, inputs, options.threads).outputs()
    calls: dict[str, timing.Call] = {}
    notes = {}
    if ours:
        notes[OURS] = f"error {_checked_error(OURS, model, ours(inputs), expected):.0e}"
        calls[OURS] = partial(ours, inputs)
    with ExitStack() as stack:
        for peer in options.peers:
            setup = stack.enter_context(peers.at_its_best(peer, path, inputs, options.threads))
            # Dynamic quantisation takes its scales from the whole batch, so lanes give other results.
            if not model.quantised:
                _checked_error(peer, model, setup.outputs(), expected)
            calls[peer], notes[peer] = setup.call, setup.label
        seconds = timing.interleave(calls, options.rounds)
    return seconds, {
        f"{name}, ms": f"{timing.milliseconds(s)} ({notes[name]})" for name, s in seconds.items()
    }


def _our_standing(seconds: dict[str, float], gflop: float, peak_gflops: float) -> Row:
    ours, theirs = seconds[OURS], {name: time for name, time in seconds.items() if name != OURS}
    row: Row = {}
    if REFERENCE in theirs:
        row[f"vs {REFERENCE}"] = timing.ratio(theirs[REFERENCE], ours)
    if theirs:
        row["vs best peer"] = timing.ratio(min(theirs.values()), ours)
    return row | {"GFLOP/s": f"{gflop / ours:.0f}", "of peak": f"{gflop / ours / peak_gflops:.0%}"}


def _benchmark(model: Model, peak_gflops: float, options: argparse.Namespace) -> list[Row]:
    path = model.path(random_weights=options.random_weights)
    make_inputs: Callable[[int], Arrays] = partial(
        model.inputs, size=options.size, varied_masks=options.varied_masks
    )
    gflop_per_row = count_flops(path, make_inputs(1)) / 1e9
    rows = []
    with ExitStack() as stack:
        ours = None
        if not options.peers_only:
            import dataflow_rt as dfrt

            ours = stack.enter_context(dfrt.compile(path, threads=options.threads)).run
        for batch in options.batch:
            seconds, cells = _compare(model, path, make_inputs(batch), ours, options)
            row: Row = {"model": model.name, "batch": batch, "GFLOP": f"{batch * gflop_per_row:.2f}", **cells}
            if ours:
                row |= _our_standing(seconds, batch * gflop_per_row, peak_gflops)
            print("; ".join(f"{heading}: {cell}" for heading, cell in row.items()), file=sys.stderr)
            rows.append(row)
    return rows


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Models: {', '.join(MODELS)}.")
    add = parser.add_argument
    usual = [MODELS[name] for name in ("resnet18", "resnet50", "minilm")]
    add("models", nargs="*", type=model_named, default=usual, help="default: resnet18 resnet50 minilm")
    add("--batch", nargs="+", type=count, default=[1, 32], help="default: 1 32")
    add("--size", type=count, help="an image's side, or tokens or samples; default: the model's own")
    add("--rounds", type=count, default=7, help="timed turns for each runtime; default: 7")
    add("--threads", type=count, default=CPU_COUNT, help="default: one for each core")
    add("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS), help="default: all")
    add("--peers-only", action="store_true", help=f"leave {OURS} out")
    add("--varied-masks", action="store_true", help="pad each text to a length of its own")
    add("--random-weights", action="store_true", help="use no network")
    return parser.parse_args()


def main() -> None:
    options = _parse_arguments()
    packages, peak_gflops = options.peers, 0.0
    if not options.peers_only:
        from dataflow_rt.backends.cpu.peak import measure_peak_gflops

        packages, peak_gflops = [OURS, "numba", *packages], measure_peak_gflops(options.threads)
    rows = [row for model in options.models for row in _benchmark(model, peak_gflops, options)]
    print(timing.report(rows, packages))
    peak = f" FMA peak: {peak_gflops:.0f} GFLOP/s." if peak_gflops else ""
    print(f"\nThreads: {options.threads}. Medians of {options.rounds} interleaved rounds.{peak}")


if __name__ == "__main__":
    main()
