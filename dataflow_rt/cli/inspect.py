"""Show a model's inputs, outputs, operators, fusions, placement and memory plan."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import dataflow_rt as dfrt
from dataflow_rt.cli.input_options import add_input_arguments, chosen_shapes
from dataflow_rt.cli.model_options import add_model_arguments, compile_model
from dataflow_rt.cli.result_files import result_file, write_result

if TYPE_CHECKING:
    from dataflow_rt.ir.graph import Graph
    from dataflow_rt.runtime.model import CompiledModel


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    add = parser.add_argument
    add("--graph", type=result_file(".svg", ".dot"), metavar="FILE.svg", help="draw the graph; or FILE.dot")
    add("--plot", type=result_file(".svg"), metavar="FILE.svg", help="plot lifetimes against offsets")


def run(arguments: Namespace) -> int:
    from dataflow_rt.diagnostics import graph_picture, summary

    with compile_model(arguments) as model:
        graph = model.engine.graph
        print(f"Inputs\n{summary.describe_tensors(model.inputs)}")
        print(f"\nOutputs\n{summary.describe_tensors(model.outputs)}")
        print(f"\nOperators\n{summary.describe_operators(dfrt.load(arguments.model), graph)}")
        print(f"\nFusions\n{summary.describe_fusions(graph)}")
        try:
            graph = _show_plan(model, arguments)
        except dfrt.InputError as error:
            if arguments.inputs or arguments.shape or arguments.batch or arguments.plot:
                raise
            print(f"\nPlacement and the plan need --shape or --inputs. Guessing gave: {error}")
        if arguments.graph:
            is_source = arguments.graph.suffix == ".dot"
            draw = graph_picture.graphviz_source if is_source else graph_picture.draw_graph
            write_result(arguments.graph, draw(graph, Path(arguments.model).name))
    return 0


def _show_plan(model: CompiledModel, arguments: Namespace) -> Graph:
    """Returns the graph of one slice, with its shapes."""
    from dataflow_rt.diagnostics import summary
    from dataflow_rt.diagnostics.plan_picture import draw_plan
    from dataflow_rt.diagnostics.samples import describe_shapes
    from dataflow_rt.diagnostics.text import printable
    from dataflow_rt.runtime.report import largest_binding, planned_signature

    engine = model.engine
    shapes = chosen_shapes(arguments, engine.graph)
    plan = model.plan(shapes)
    binding = largest_binding(engine.parts(planned_signature(engine.graph, shapes)))
    print(f"\nPlacement{', for one slice' * (plan.slices > 1)}\n{summary.describe_placement(binding)}")
    print(f"\nPlan for {printable(describe_shapes(shapes), 1000)}\n{summary.describe_plan(plan, binding)}")
    if arguments.plot:
        first = {x.name: [int(dim) for dim in x.type.shape] for x in binding.graph.inputs[:1]}
        title = f"{Path(arguments.model).name}, {'a slice of ' * (plan.slices > 1)}{describe_shapes(first)}"
        write_result(arguments.plot, draw_plan(binding, title))
    return binding.graph
