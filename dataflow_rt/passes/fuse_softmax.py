"""Recognises Softmax and LogSoftmax in their spelled-out forms, which lose small probabilities."""

from __future__ import annotations

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern


@pattern("Div")
def spelled_out_softmax(graph: Rewriter, quotient: Operation) -> Replacement:
    """exp(d) / sum(exp(d)), where d is x less its maximum."""
    powers, total = quotient.operands
    exp = graph.producer(powers, "Exp")
    return _fused(graph, "Softmax", exp.operands[0], total) if exp else None


@pattern("Sub")
def spelled_out_log_softmax(graph: Rewriter, difference: Operation) -> Replacement:
    """d - log(sum(exp(d))), where d is x less its maximum."""
    shifted, logarithm = difference.operands
    log = graph.sole_producer(logarithm, "Log")
    return _fused(graph, "LogSoftmax", shifted, log.operands[0]) if log else None


def _fused(graph: Rewriter, operator: str, shifted: Operand, total: Operand) -> Replacement:
    shift, summed = graph.producer(shifted, "Sub"), _reduction(graph, total, "ReduceSum")
    if shift is None or summed is None:
        return None
    (x, maximum), (powers, axis) = shift.operands, summed
    exp = graph.producer(powers, "Exp")
    if exp is None or exp.operands[0] is not shifted or _reduction(graph, maximum, "ReduceMax") != (x, axis):
        return None
    return graph.op(operator, x, axis=axis)


def _reduction(graph: Rewriter, operand: Operand, operator: str) -> tuple[Operand, int] | None:
    """What was reduced and along which axis, if that is one axis and it is kept."""
    reduction = graph.sole_producer(operand, operator)
    if reduction is None or len(reduction.operands) != 2 or not reduction.attributes["keepdims"]:
        return None
    x, axes = reduction.operands
    return (x, axes.type.ints()[0] % x.type.rank) if axes.type.size == 1 else None


SOFTMAX_FUSIONS = (spelled_out_softmax, spelled_out_log_softmax)
