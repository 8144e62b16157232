"""Takes one position of a sequence before the layers that treat each position alone.

A transformer that classifies reads only its first token, so most of its last layer is for nothing.

Needs: dense layers and normalisations are fused.
"""

from __future__ import annotations

from dataflow_rt.ir.graph import Graph, Operation
from dataflow_rt.passes.duplicates import merge_duplicates
from dataflow_rt.passes.rewriting import Replacement, Rewriter, apply_patterns, pattern


def select_early(graph: Graph) -> Graph:
    # A tensor that is both a layer's input and a residual is selected from twice, until those are merged.
    while (moved := apply_patterns(graph, [_before_layer])) is not graph:
        graph = merge_duplicates(moved)
    return graph


@pattern("Gather")
def _before_layer(graph: Rewriter, gather: Operation) -> Replacement:
    y, index = gather.operands
    layer = graph.sole_producer(y, "FullyConnected", "LayerNormalization", "RMSNormalization")
    if layer is None or len(layer.outputs) > 1 or not index.is_constant or index.type.rank:
        return None
    if y.type.known_shape is None or gather.attributes["axis"] in (-1, y.type.rank - 1):
        return None
    if layer.type == "FullyConnected":
        return graph.redo(layer, {at: graph.redo(gather, {0: x}) for at in (0, 3) if (x := layer.input(at))})
    x, *parameters = layer.operands
    if layer.attributes["axis"] not in (-1, y.type.rank - 1) or any(p.type.rank > 1 for p in parameters):
        return None
    return graph.redo(layer, {0: graph.redo(gather, {0: x})}, axis=-1)
