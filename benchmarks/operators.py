"""Time each family of operators beside onnxruntime, on a small and a large input, after checking results.

A ratio above 1 means that we are faster. A family's ratio is the geometric mean of its cases'.
"""

import argparse
import statistics
import sys
from functools import partial

import numpy as np
from dask.system import CPU_COUNT
from onnx import helper, numpy_helper

import dataflow_rt as dfrt
from benchmarks import peers, timing
from benchmarks.feeds import Arrays
from benchmarks.operator_cases import FAMILIES, LARGE, SMALL, Case, Fixed

OPSET, IR_VERSION = 23, 11
TOLERANCE = 1e-4

Row = dict[str, object]


def as_model(case: Case) -> tuple[bytes, Arrays]:
    """The serialised model, and its inputs."""
    names, inputs, constants = [], {}, []
    for index, operand in enumerate(case.operands):
        names.append("" if operand is None else f"x{index}")
        if isinstance(operand, np.ndarray):
            inputs[names[-1]] = np.ascontiguousarray(operand)
        elif operand is not None:
            value = operand.value if isinstance(operand, Fixed) else np.array(operand, np.int64)
            constants.append(numpy_helper.from_array(value, names[-1]))
    outputs = [f"y{index}" for index in range(case.outputs)]
    graph = helper.make_graph(
        [helper.make_node(case.label.split()[0], names, outputs, **case.attributes)],
        case.label,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        constants,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return model.SerializeToString(), inputs


def _agrees(actual: np.ndarray, expected: np.ndarray) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    difference = np.abs(actual.astype(np.float64) - expected)
    if expected.dtype.kind == "f":
        return bool(difference.max() <= TOLERANCE * np.abs(expected).max())
    # A quantised value that lies between two codes may round either way.
    return bool(difference.max() <= (expected.dtype == np.uint8))


def _seconds(case: Case, options: argparse.Namespace) -> tuple[float, float]:
    """Ours, and onnxruntime's."""
    source, inputs = as_model(case)
    peer = partial(peers.onnxruntime_session(source, options.threads).run, None, inputs)
    with dfrt.compile(source, threads=options.threads) as model:
        if not all(map(_agrees, model.run(inputs).values(), peer())):
            sys.exit(f"{case.label}: the result differs from onnxruntime's")
        seconds = timing.interleave({"ours": partial(model.run, inputs), "peer": peer}, options.rounds, 0.01)
    return seconds["ours"], seconds["peer"]


def _family(name: str, options: argparse.Namespace) -> tuple[Row, list[Row]]:
    """The family's row, and those of its cases."""
    summary: Row = {"family": name}
    rows: dict[str, Row] = {}
    for size in options.sizes:
        ratios = {}
        for case in FAMILIES[name]({"small": SMALL, "large": LARGE}[size]):
            ours, theirs = _seconds(case, options)
            ratios[case.label] = theirs / ours
            row = rows.setdefault(case.label, {"case": case.label})
            row |= {f"{size}, µs": f"{ours * 1e6:.0f}", f"{size}, ratio": timing.ratio(theirs, ours)}
        summary[size] = timing.ratio(statistics.geometric_mean(ratios.values()), 1)
        worst = min(ratios, key=ratios.__getitem__)
        summary[f"worst {size} case"] = f"{worst}, {timing.ratio(ratios[worst], 1)}"
    print("; ".join(f"{heading}: {cell}" for heading, cell in summary.items()), file=sys.stderr)
    return summary, list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=FAMILIES, default=list(FAMILIES), help="default: all")
    add("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"], help="default: both")
    add("--rounds", type=int, default=5, help="timed turns for each runtime; default: 5")
    add("--threads", type=int, default=CPU_COUNT, help="default: one for each core")
    options = parser.parse_args()
    summaries, cases = zip(*(_family(name, options) for name in options.only), strict=True)
    print(timing.report(summaries, ["dataflow-rt", "numba", "numpy", "onnxruntime"]))
    print(f"\n{timing.table([row for rows in cases for row in rows])}")
    print(f"\nThreads: {options.threads}. Medians of {options.rounds} interleaved rounds.")


if __name__ == "__main__":
    main()
