"""Rewrites that keep a function and its gradient, and make both cheaper."""

from __future__ import annotations

from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.passes.dead_code import remove_dead_code
from dataflow_rt.passes.folding import fold_constants
from dataflow_rt.passes.fuse_activations import ACTIVATION_FUSIONS
from dataflow_rt.passes.fuse_normalization import batch_norm_as_affine
from dataflow_rt.passes.rewriting import Replacement, Rewriter, apply_patterns, pattern
from dataflow_rt.passes.simplify import SIMPLIFICATIONS


def ready_to_differentiate(graph: Graph) -> Graph:
    graph = apply_patterns(fold_constants(remove_dead_code(graph)), (*SIMPLIFICATIONS, *ACTIVATION_FUSIONS))
    return apply_patterns(graph, (norm_into_convolution, batch_norm_as_affine, pool_first, separate_addend))


@pattern("BatchNormalization")
def norm_into_convolution(graph: Rewriter, norm: Operation) -> Replacement:
    """Scaling the weights on each step is far less work than scaling the result, which then is not kept."""
    x, scale, bias, mean, variance = norm.operands
    conv = graph.sole_producer(x, "Conv")
    if not conv or conv.operands[1].is_constant or norm.attributes["training_mode"]:
        return None
    if any(operand.type.dtype != x.type.dtype for operand in norm.operands):
        return None
    w, op = conv.operands[1], graph.op
    factor = op("Div", scale, op("Sqrt", op("Add", variance, norm.attributes["epsilon"])))
    offset: Operand = op("Sub", conv.operands[2], mean) if conv.input(2) else op("Neg", mean)
    scaled = op("Mul", w, op("Reshape", factor, [-1, *[1] * (w.type.rank - 1)]))
    return graph.redo(conv, {1: scaled, 2: op("Add", op("Mul", offset, factor), bias)})


@pattern("MaxPool")
def pool_first(graph: Rewriter, pool: Operation) -> Replacement:
    """A Relu's gradient needs its result, which is smaller after the pool. A frozen one stays fused."""
    relu = graph.sole_producer(pool.operands[0], "Relu")
    conv = relu and graph.producer(relu.operands[0], "Conv")
    if not relu or not conv or conv.operands[1].is_constant or len(pool.outputs) > 1:
        return None
    return graph.redo(relu, {0: graph.redo(pool, {0: relu.operands[0]})})


@pattern("Gemm")
def separate_addend(graph: Rewriter, gemm: Operation) -> Replacement:
    """The tuned product takes a Gemm only if its addend is constant."""
    addend = gemm.input(2)
    if addend is None or addend.is_constant:
        return None
    return graph.op("Add", graph.redo(gemm, {2: None}), graph.op("Mul", addend, gemm.attributes["beta"]))
