"""Recognises attention in its spelled-out forms."""

from __future__ import annotations

from collections.abc import Iterator

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.ops.rules import broadcast_shapes
from dataflow_rt.passes.matching import either_way, factors_of, is_float, scalar
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern


@pattern("MatMul")
def attention(graph: Rewriter, product: Operation) -> Replacement:
    """Softmax(scale * q @ keys + mask) @ v, with the scale on the scores or on either factor."""
    weights, v = product.operands
    unguarded = _before_nan_guard(graph, weights)
    softmax = graph.producer(unguarded, "Softmax") if unguarded else graph.sole_producer(weights, "Softmax")
    if softmax is None or not is_float(v) or softmax.attributes["axis"] not in (-1, weights.type.rank - 1):
        return None
    for scores, masks in _summands(graph, softmax.operands[0]):
        scale, unscaled = _unscaled(graph, scores)
        similarity = graph.sole_producer(unscaled, "MatMul")
        if similarity is None:
            continue
        (q_scale, q), (key_scale, keys) = (_unscaled(graph, x) for x in similarity.operands)
        if q.type.rank == keys.type.rank == v.type.rank >= 3 and all(
            _never_widens(m, unscaled) for m in masks
        ):
            scale *= q_scale * key_scale
            mask = graph.op("Add", *masks) if len(masks) == 2 else next(iter(masks), None)
            return graph.op(
                "FusedAttention", q, keys, v, mask, scale=scale, nan_to_zero=unguarded is not None
            )
    return None


def _summands(graph: Rewriter, logits: Operand) -> Iterator[tuple[Operand, list[Operand]]]:
    """Each way to see the logits as scores plus up to two terms, such as a position bias and a mask."""
    yield logits, []
    for biased, mask in either_way(graph.sole_producer(logits, "Add")):
        yield biased, [mask]
        for scores, bias in either_way(graph.sole_producer(biased, "Add")):
            yield scores, [bias, mask]


def _before_nan_guard(graph: Rewriter, operand: Operand) -> Operand | None:
    """x, if the operand is Where(IsNaN(x), 0, x), as PyTorch writes for rows that are wholly masked."""
    where = graph.sole_producer(operand, "Where")
    if where is None:
        return None
    condition, zero, x = where.operands
    is_nan = graph.sole_producer(condition, "IsNaN")
    matches = is_nan and is_nan.operands[0] is x and graph.uses(x) == 2 and scalar(zero) == 0
    return x if matches and x.type.shape == operand.type.shape else None


def _unscaled(graph: Rewriter, operand: Operand) -> tuple[float, Operand]:
    scale, found = factors_of(graph, operand)
    is_scaling = len(found) == 1 and found[0].type.shape == operand.type.shape
    return (scale, found[0]) if is_scaling else (1.0, operand)


def _never_widens(mask: Operand, scores: Operand) -> bool:
    """A mask may add heads, but not queries. Sizes that inference lost are taken to match; binding checks."""
    if mask.type.rank > scores.type.rank:
        return False
    *_, queries, positions = scores.type.shape
    *_, rows, columns = (1, 1, *mask.type.shape)
    is_lost = queries != 1 and "?" in f"{rows} {queries}"
    return (rows in (1, queries) or is_lost) and (positions != 1 or columns == 1)


@pattern("FusedAttention")
def mask_of_zeros(graph: Rewriter, operation: Operation) -> Replacement:
    """Exporters write one for a model that has no mask."""
    expand = graph.producer(operation.input(3), "Expand")
    if expand is None or scalar(expand.operands[0]) != 0:
        return None
    heads = broadcast_shapes(*(x.type.shape[:-2] for x in operation.operands[:3]))
    return graph.redo(operation, {3: None}) if heads == operation.outputs[0].type.shape[:-2] else None


ATTENTION_FUSIONS = (attention, mask_of_zeros)
