"""Time each operator, and write a trace of threads, tasks and live bytes for Perfetto."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from dataflow_rt.cli.counts import count
from dataflow_rt.cli.input_options import add_input_arguments, chosen_inputs
from dataflow_rt.cli.model_options import add_model_arguments, compile_model
from dataflow_rt.cli.result_files import result_file, write_result

if TYPE_CHECKING:
    from dataflow_rt.runtime.engine import Engine


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    add = parser.add_argument
    add("--runs", type=count, default=5, metavar="N", help="calls to record, after one more; default: 5")
    add("--nodes", type=count, default=10, metavar="N", help="the slowest nodes to list; default: 10")
    add("-o", "--trace", type=result_file(".json"), metavar="FILE.json", help="open it in Perfetto")


def run(arguments: Namespace) -> int:
    from dataflow_rt.diagnostics import timeline
    from dataflow_rt.diagnostics.recording import record
    from dataflow_rt.diagnostics.samples import describe_shapes
    from dataflow_rt.diagnostics.text import milliseconds, printable
    from dataflow_rt.sizes import format_size

    with compile_model(arguments) as model:
        inputs = chosen_inputs(arguments, model.engine.graph)
        recording = record(model, inputs, arguments.runs)
        flops = _flops_by_operator(model.engine, inputs)
    seconds = median(span.seconds for span in recording.spans if span.kind == "call")
    tasks = sum(span.kind == "task" for span in recording.spans) / arguments.runs
    print(printable(describe_shapes({name: array.shape for name, array in inputs.items()}), 1000))
    live = format_size(timeline.most_live_bytes(recording))
    print(f"A call takes {milliseconds(seconds)} ms. Tasks: {tasks:g}. Most bytes live in arenas: {live}.")
    print(f"\nOperators\n{timeline.operator_table(recording, flops)}")
    print(f"\nSlowest nodes\n{timeline.node_table(recording, arguments.nodes)}")
    if arguments.trace:
        write_result(arguments.trace, timeline.trace(recording, Path(arguments.model).name))
    return 0


def _flops_by_operator(engine: Engine, inputs: dict[str, Any]) -> Counter[str]:
    """Operators that also run in subgraphs are left out, since their work there depends on the data."""
    from dataflow_rt.lowering.costs import count_flops
    from dataflow_rt.ops.registry import find_operator
    from dataflow_rt.runtime.report import planned_signature

    flops: Counter[str] = Counter()
    signature = planned_signature(engine.graph, {name: array.shape for name, array in inputs.items()})
    for binding, slices in Counter(part.binding for part in engine.parts(signature)).items():
        for operation in binding.graph.operations:
            if find_operator(operation.type).flops:
                flops[operation.type] += slices * count_flops(operation)
    for body in (body for operation in engine.graph.operations for body in operation.subgraphs.values()):
        for operation in body.walk():
            del flops[operation.type]
    return flops
