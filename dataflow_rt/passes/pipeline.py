"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dataflow_rt.ir.graph import Graph, Operation
from dataflow_rt.passes.dead_code import remove_dead_code
from dataflow_rt.passes.duplicates import merge_duplicates
from dataflow_rt.passes.expansions import EXPANSION_REWRITES
from dataflow_rt.passes.folding import fold_constants
from dataflow_rt.passes.fuse_activations import ACTIVATION_FUSIONS
from dataflow_rt.passes.fuse_attention import ATTENTION_FUSIONS
from dataflow_rt.passes.fuse_epilogues import EPILOGUE_FUSIONS
from dataflow_rt.passes.fuse_normalization import NORMALIZATION_FUSIONS
from dataflow_rt.passes.fuse_quantized import CONVERSION_FUSIONS, QUANTIZED_FUSIONS
from dataflow_rt.passes.fuse_softmax import SOFTMAX_FUSIONS
from dataflow_rt.passes.iotas import IOTA_REWRITES
from dataflow_rt.passes.merge_projections import merge_projections
from dataflow_rt.passes.rewriting import apply_patterns
from dataflow_rt.passes.select_early import select_early
from dataflow_rt.passes.simplify import SIMPLIFICATIONS


def optimize(graph: Graph, finish: Callable[[Graph], Graph]) -> Graph:
    """Rewrite a graph and its subgraphs. `finish` is the backend's own rewriting."""
    declared = graph.outputs
    graph = fold_constants(apply_patterns(remove_dead_code(graph), CONVERSION_FUSIONS))
    simplified = apply_patterns(graph, (*IOTA_REWRITES, *EXPANSION_REWRITES, *SIMPLIFICATIONS))
    # Simplifying can cut a constant's last tie to the inputs, as when a CastLike becomes a Cast.
    graph = merge_duplicates(graph if simplified is graph else fold_constants(simplified))
    # Formulas are recognised whole, before their first products and sums can be taken for epilogues.
    graph = apply_patterns(
        graph, (*ACTIVATION_FUSIONS, *NORMALIZATION_FUSIONS, *SOFTMAX_FUSIONS, *ATTENTION_FUSIONS)
    )
    graph = apply_patterns(graph, (*EPILOGUE_FUSIONS, *QUANTIZED_FUSIONS, *SIMPLIFICATIONS))
    graph = finish(merge_projections(select_early(merge_duplicates(graph))))

    operations = [_with_optimized_bodies(operation, finish) for operation in graph.operations]
    outputs = list(graph.outputs)
    for index, (old, new) in enumerate(zip(declared, graph.outputs, strict=True)):
        if old.quantization is not new.quantization:  # Callers read it from the outputs.
            outputs[index] = replace(old, type=replace(new.type, value=None), is_constant=False)
            operations.append(Operation("Identity", (new,), (outputs[index],), {}, old.name))
    return replace(graph, outputs=tuple(outputs), operations=tuple(operations))


def _with_optimized_bodies(operation: Operation, finish: Callable[[Graph], Graph]) -> Operation:
    bodies = {name: optimize(body, finish) for name, body in operation.subgraphs.items()}
    return replace(operation, attributes={**operation.attributes, **bodies}) if bodies else operation
