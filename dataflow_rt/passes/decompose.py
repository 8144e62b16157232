"""Spells large float32 operators out as the few that a tuned backend has kernels for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np

from dataflow_rt.ir.dims import Dim, Undecided, product
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ops.attention import heads_shape
from dataflow_rt.ops.folding import transposed_window
from dataflow_rt.ops.fused import Activation
from dataflow_rt.ops.linalg import parse_equation
from dataflow_rt.passes.duplicates import merge_duplicates
from dataflow_rt.passes.folding import fold_constants
from dataflow_rt.passes.fuse_epilogues import EPILOGUE_FUSIONS
from dataflow_rt.passes.matching import scalar
from dataflow_rt.passes.rewriting import Replacement, Rewriter, apply_patterns, pattern
from dataflow_rt.passes.simplify import SIMPLIFICATIONS
from dataflow_rt.passes.widen_halves import widen_halves

_HIDDEN, _SEEN = np.float32(-np.inf), np.float32(0)


def _all_float32(operands: Sequence[Operand]) -> bool:
    return all(x.type.dtype == np.float32 for x in operands)


def _sizes(graph: Rewriter, dims: Sequence[Dim] | Dim) -> Operand:
    if (sizes := graph.dimensions(dims)) is None:
        raise Undecided("a size that depends on data")
    return sizes


def _reshape(graph: Rewriter, x: Operand, *shape: Dim) -> Operand:
    return x if x.type.shape == shape else graph.op("Reshape", x, _sizes(graph, shape), allowzero=1)


def _up_to_diagonal(graph: Rewriter, rows: Dim, columns: Dim, offset: Dim, relation: str) -> Operand:
    """For each place of a matrix, how its column compares with its row plus an offset."""
    diagonal = graph.op("Range", _sizes(graph, offset), _sizes(graph, offset + rows), 1)
    return graph.op(
        relation, graph.op("Range", 0, _sizes(graph, columns), 1), _reshape(graph, diagonal, rows, 1)
    )


@pattern("Trilu")
def triangle(graph: Rewriter, trilu: Operation) -> Replacement:
    x, k = trilu.operands[0], scalar(trilu.input(1)) if trilu.input(1) else 0
    if not _all_float32([x]) or k is None or abs(k) > 2**31:
        return None
    relation = "GreaterOrEqual" if trilu.attributes["upper"] else "LessOrEqual"
    kept = _up_to_diagonal(graph, x.type.shape[-2], x.type.shape[-1], int(k), relation)
    return graph.op("Where", kept, x, _SEEN)


@pattern("InstanceNormalization", "GroupNormalization")
def channel_normalization(graph: Rewriter, norm: Operation) -> Replacement:
    """Statistics, and then one elementwise pass, which an activation can join."""
    x, scale, bias = norm.operands
    if not _all_float32([x]) or x.type.rank < 3 or norm.attributes.get("stash_type") == np.float64:
        return None
    batch, channels, ones = x.type.shape[0], int(x.type.shape[1]), (1,) * (x.type.rank - 2)
    if scale.type.shape != (channels,) or bias.type.shape != (channels,) or not channels:
        return None
    groups = norm.attributes.get("num_groups", channels)
    mean, variance = graph.add_op("ChannelMoments", x, outputs=2)
    if groups != channels:
        grouped = (batch, groups, channels // groups)
        means, variances = _reshape(graph, mean, *grouped), _reshape(graph, variance, *grouped)
        mean = graph.op("ReduceMean", means, [2])
        spread = graph.op("Pow", graph.op("Sub", means, mean), 2)
        variance = graph.op("ReduceMean", graph.op("Add", variances, spread), [2])
        mean, variance = (graph.op("Expand", s, [1, 1, channels // groups]) for s in (mean, variance))
    mean, variance = (_reshape(graph, s, batch, channels, *ones) for s in (mean, variance))
    deviation = graph.op("Sqrt", graph.op("Add", variance, norm.attributes["epsilon"]))
    factor = graph.op("Div", _reshape(graph, scale, channels, *ones), deviation)
    scaled = graph.op("Mul", graph.op("Sub", x, mean), factor)
    return graph.op("Add", scaled, _reshape(graph, bias, channels, *ones))


@pattern("ConvTranspose")
def transposed_convolution(graph: Rewriter, operation: Operation) -> Replacement:
    """Each phase of the stride is a plain convolution by its share of the taps. Their results interleave."""
    x, w, *bias = operation.operands
    attributes = dict(operation.attributes)
    if not _all_float32([x]) or not all(operand.is_constant for operand in (w, *bias)) or not w.type.size:
        return None
    groups, _ = attributes.pop("group"), attributes.pop("kernel_shape")
    (depth, filters, *kernel), (batch, _, *spatial) = w.type.contents.shape, x.type.shape
    window, sizes = transposed_window(spatial, kernel, **attributes)
    strides, rank = window.strides, len(kernel)
    if (
        groups != 1
        or set(window.dilations) != {1}
        or any(s > k for s, k in zip(strides, kernel, strict=True))
    ):
        return None
    taps = [-(-size // stride) for size, stride in zip(kernel, strides, strict=True)]
    pads = [count - 1 for count in taps]
    whole = [(n + pad) * stride for n, pad, stride in zip(spatial, pads, strides, strict=True)]
    starts = [int(pad) for pad in window.pads_before]
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    if any(int(available - end) < 0 for available, end in zip(whole, ends, strict=True)):
        return None

    spare = [(0, count * stride - size) for count, stride, size in zip(taps, strides, kernel, strict=True)]
    split = np.pad(w.type.contents, [(0, 0), (0, 0), *spare])
    split = split.reshape(depth, filters, *chain(*zip(taps, strides, strict=True)))
    tap_axes, phase_axes = range(2, 2 * rank + 2, 2), range(3, 2 * rank + 2, 2)
    weights = (
        np.flip(split, tuple(tap_axes)).transpose(*phase_axes, 1, 0, *tap_axes).reshape(-1, depth, *taps)
    )
    biases = [np.tile(operand.type.contents, math.prod(strides)) for operand in bias]
    y = graph.op("Conv", x, np.ascontiguousarray(weights), *biases, pads=pads * 2)

    y = graph.op("Transpose", y, perm=[0, *range(2, rank + 2), 1])
    y = _reshape(graph, y, *y.type.shape[:-1], *strides, filters)
    interleaved = chain(*((1 + axis, 1 + rank + axis) for axis in range(rank)))
    y = _reshape(
        graph, graph.op("Transpose", y, perm=[0, *interleaved, 2 * rank + 1]), batch, *whole, filters
    )
    margins = [int(end - available) or 2**62 for available, end in zip(whole, ends, strict=True)]
    y = graph.op("Slice", y, starts, margins, list(range(1, rank + 1)))
    # The Reshape changes nothing, but restores the plain expressions of the sizes.
    return graph.op(
        "Transpose", _reshape(graph, y, batch, *sizes, filters), perm=[0, rank + 1, *range(1, rank + 1)]
    )


@pattern("Einsum")
def contraction(graph: Rewriter, einsum: Operation) -> Replacement:
    """Two operands with no diagonal, no broadcasting and no sum of one's own are a matrix product."""
    operands = einsum.operands
    if len(operands) != 2 or not _all_float32(operands):
        return None
    terms, output, sizes = parse_equation(einsum.attributes["equation"], [x.type.shape for x in operands])
    for x, term, other in zip(operands, terms, reversed(terms), strict=True):
        if len(set(term)) < len(term) or not set(term) <= {*other, *output} or not term:
            return None
        if x.type.shape != tuple(sizes[label] for label in term):
            return None
    left, right = terms
    stacked = [label for label in output if label in left and label in right]
    rows, columns = ([label for label in term if label not in other] for term, other in (terms, terms[::-1]))
    summed = [label for label in left if label not in output]

    def matrices(x: Operand, term: list[str], down: list[str], across: list[str]) -> Operand:
        x = graph.op("Transpose", x, perm=[term.index(label) for label in stacked + down + across])
        sides = (product(sizes[label] for label in side) for side in (down, across))
        return _reshape(graph, x, *(sizes[label] for label in stacked), *sides)

    if not summed or not output:
        return None
    y = graph.op(
        "MatMul", matrices(operands[0], left, rows, summed), matrices(operands[1], right, summed, columns)
    )
    labels = stacked + rows + columns
    y = _reshape(graph, y, *(sizes[label] for label in labels))
    return graph.op("Transpose", y, perm=[labels.index(label) for label in output])


def _split_heads(graph: Rewriter, x: Operand, count: int | None) -> Operand:
    if x.type.rank == 4:
        return x
    batch, heads, length, size = heads_shape("", x.type, count)
    return graph.op("Transpose", _reshape(graph, x, batch, length, heads, size), perm=[0, 2, 1, 3])


@pattern("Attention")
def standard_attention(graph: Rewriter, attention: Operation) -> Replacement:
    q, k, v = attention.operands[:3]
    mask, past, options = attention.input(3), attention.inputs[4:6], attention.attributes
    if not _all_float32([q, k, v]) or len(attention.outputs) > 3 or attention.input(6) or options["softcap"]:
        return None
    windows = options["left_window_size"], options["right_window_size"]
    if windows != (-1, -1) or options["softmax_precision"] == np.float64:
        return None
    q = _split_heads(graph, q, options["q_num_heads"])
    k, v = (_split_heads(graph, x, options["kv_num_heads"]) for x in (k, v))
    new_keys = k.type.shape[2]
    if any(past):
        k, v = (graph.op("Concat", old, new, axis=2) for old, new in zip(past, (k, v), strict=True))
    (batch, heads, queries, depth), (_, shared, keys, width) = q.type.shape, v.type.shape
    # The operator refuses sizes that products would broadcast, and hides the keys past a short mask's end.
    if k.type.shape != (batch, shared, keys, depth) or v.type.shape[0] != batch:
        return None
    if mask and (mask.type.shape[-1:] != (keys,) or mask.type.dtype not in (np.bool_, np.float32)):
        return None
    bias = graph.op("Where", mask, _SEEN, _HIDDEN) if mask and mask.type.dtype == np.bool_ else mask
    if options["is_causal"]:
        visible = _up_to_diagonal(graph, queries, keys, keys - new_keys, "LessOrEqual")
        bias = graph.op("Where", visible, bias or _SEEN, _HIDDEN)
    bias = bias and _reshape(graph, bias, *(1,) * (4 - bias.type.rank), *bias.type.shape)

    def by_key_head(x: Operand) -> Operand:
        rows, own, *matrix = x.type.shape
        sharing = (1, 1) if own == 1 else (shared, own // shared)
        return x if int(heads) == int(shared) else _reshape(graph, x, rows, *sharing, *matrix)

    scale = 1 / math.sqrt(max(int(depth), 1)) if options["scale"] is None else options["scale"]
    operands = [x and by_key_head(x) for x in (q, graph.op("Transpose", k, perm=[0, 1, 3, 2]), v, bias)]
    y = _reshape(graph, graph.op("FusedAttention", *operands, scale=scale), batch, heads, queries, width)
    if mask:  # A query that sees no key gets zeros, while a NaN of its own stays.
        y = graph.op("Where", graph.op("Equal", graph.op("ReduceMax", bias, [3]), _HIDDEN), _SEEN, y)
    if attention.operands[0].type.rank == 3:
        y = _reshape(graph, graph.op("Transpose", y, perm=[0, 2, 1, 3]), batch, queries, heads * width)
    return (y, k, v)[: len(attention.outputs)]


@pattern("LSTM")
def plain_lstm(graph: Rewriter, lstm: Operation) -> Replacement:
    """For each direction, one product for all the steps' inputs, and then the cells."""
    x, w, r, b, lengths, *first, peepholes = map(lstm.input, range(8))
    options = lstm.attributes
    if not x or not w or not r or not _all_float32([x]) or not all(p.is_constant for p in (w, r, b) if p):
        return None
    if lengths or peepholes or options["clip"] is not None or options["input_forget"] or options["layout"]:
        return None
    ways, _, cells = r.type.contents.shape
    if not cells or options["activations"] not in (None, ("Sigmoid", "Tanh", "Tanh") * ways):
        return None
    # ONNX's order of the gates is input, output, forget, cell.
    gates = np.arange(4 * cells).reshape(4, cells)[[0, 2, 3, 1]].ravel()
    biases = (
        b.type.contents.reshape(ways, 2, -1).sum(axis=1) if b else np.zeros((ways, 4 * cells), np.float32)
    )
    rows, results = graph.op("Transpose", x, perm=[1, 0, 2]), []
    for way in range(ways):
        backwards = way == 1 or options["direction"] == "reverse"
        y, *finals = graph.add_op(
            "LSTMCells",
            graph.op(
                "MatMul", _reversed_in_time(graph, rows) if backwards else rows, w.type.contents[way, gates].T
            ),
            r.type.contents[way, gates].T,
            biases[way, gates],
            *(state and graph.op("Gather", state, way) for state in first),
            outputs=3,
            activation=Activation("Tanh", {}),
        )
        y = graph.op("Transpose", _reversed_in_time(graph, y) if backwards else y, perm=[1, 0, 2])
        results.append([graph.op("Unsqueeze", each, [-3]) for each in (y, *finals)])
    return [graph.op("Concat", *parts, axis=-3) for parts in zip(*results, strict=True)][: len(lstm.outputs)]


def _reversed_in_time(graph: Rewriter, x: Operand) -> Operand:
    return graph.op("Slice", x, [-1], [-(2**62)], [1], [-1])


@pattern("Sum")
def sum_of_many(graph: Rewriter, operation: Operation) -> Replacement:
    y, *others = operation.operands
    if len(others) < 2 or not _all_float32([y]):
        return None
    for other in others:
        y = graph.op("Add", y, other)
    return y


@pattern("SoftmaxCrossEntropyLoss")
def cross_entropy(graph: Rewriter, loss: Operation) -> Replacement:
    scores, *others = loss.inputs
    if not scores or not _all_float32([scores]):
        return None
    logs = graph.op("LogSoftmax", scores, axis=1)
    return (graph.op("NegativeLogLikelihoodLoss", logs, *others, **loss.attributes), logs)[
        : len(loss.outputs)
    ]


DECOMPOSITIONS = (
    triangle,
    channel_normalization,
    transposed_convolution,
    contraction,
    standard_attention,
    plain_lstm,
    sum_of_many,
    cross_entropy,
)


def decompose(graph: Graph) -> Graph:
    if (widened := apply_patterns(graph, [widen_halves])) is not graph:
        graph = fold_constants(widened)
    spelled_out = apply_patterns(graph, DECOMPOSITIONS)
    if spelled_out is graph:
        return graph
    return merge_duplicates(
        apply_patterns(fold_constants(spelled_out), (*EPILOGUE_FUSIONS, *SIMPLIFICATIONS))
    )
