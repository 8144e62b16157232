"""Operators of TFLite and circle that ONNX's cannot express."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dataflow_rt.ir.dims import Shape, differ
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, indexed_dtype, integer_dtype
from dataflow_rt.ops.fused import Activation, finish, run_operator
from dataflow_rt.ops.integer_layers import quantize_rows
from dataflow_rt.ops.parameters import read_ints, read_sizes
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import batch_at, require_rank, require_shape, same_shape

LSTM_EPSILON = 1e-8
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_SEED_KEY = (0x3EC8F720, 0x02461E29)
_WORD = 0xFFFFFFFF


def _cells_shapes(*inputs: TensorType | None) -> list[Shape]:
    x, recurrent, bias, h, c, peepholes, norms, projection, projection_bias = (*inputs, *[None] * 6)[:9]
    assert x and recurrent
    require_rank("the projected input", x, 3)
    require_rank("the recurrent weights", recurrent, 2)
    (batch, steps, gates), width = x.shape, recurrent.shape[0]
    cells = gates // 4
    require_shape("the recurrent weights", recurrent, (width if projection else cells, 4 * cells))
    require_shape("the projected input", x, (batch, steps, 4 * cells))
    require_shape("the bias", bias, (gates,))
    require_shape("the output state", h, (batch, width))
    require_shape("the cell state", c, (batch, cells))
    require_shape("the peephole weights", peepholes, (4, cells))
    require_shape("the normalisation weights", norms, (4, cells))
    require_shape("the projection", projection, (cells, width))
    require_shape("the projection's bias", projection_bias, (width,))
    return [(batch, steps, width), (batch, width), (batch, cells)]


@operator(
    "LSTMCells",
    shape=_cells_shapes,
    dtype=float_dtype,
    rows=batch_at(0, None, None, 0, 0),
    flops=lambda x, *_: 2 * x.shape[2],
)
def lstm_cells(
    xp: Namespace,
    projected: Array,
    recurrent: Array,
    bias: Array,
    h: Array = None,
    c: Array = None,
    peepholes: Array = None,
    norms: Array = None,
    projection: Array = None,
    projection_bias: Array = None,
    *,
    activation: Activation | None,
    coupled: bool = False,
    cell_clip: float = math.inf,
    projection_clip: float = math.inf,
    symmetric: bool | None = None,
) -> tuple[Array, Array, Array]:
    """The steps of an LSTM over [batch, time, gates]: every output, and both last states.

    Gates are in the order input, forget, cell, output. If `coupled`, the input gate is 1 - forget.
    Unless `symmetric` is None, what meets the weights is first rounded to bytes, as in a hybrid layer.
    """
    (batch, steps), cells = projected.shape[:2], projected.shape[2] // 4
    h = xp.zeros((batch, len(recurrent)), projected.dtype) if h is None else h
    c = xp.zeros((batch, cells), projected.dtype) if c is None else c
    y, bias = xp.empty((batch, steps, len(recurrent)), projected.dtype), bias.reshape(4, cells)

    def product(x: Array, weights: Array) -> Array:
        if symmetric is not None:
            stored, scale, zero = quantize_rows(xp, x, symmetric=symmetric)
            x = (stored.astype(np.float32) - zero) * scale
        return x @ weights

    def gate(sums: Array, index: int, state: Array) -> Array:
        x = sums[:, index] if peepholes is None else sums[:, index] + peepholes[index] * state
        if norms is not None:
            x = run_operator(xp, "LayerNormalization", x, norms[index], epsilon=LSTM_EPSILON)
        x = x + bias[index]
        return finish(xp, x, None, activation) if index == 2 else run_operator(xp, "Sigmoid", x)

    for step in range(steps):
        sums = (projected[:, step] + product(h, recurrent)).reshape(batch, 4, cells)
        forget = gate(sums, 1, c)
        c = forget * c + (1 - forget if coupled else gate(sums, 0, c)) * gate(sums, 2, c)
        c = xp.clip(c, -cell_clip, cell_clip)
        h = gate(sums, 3, c) * finish(xp, c, None, activation)
        if projection is not None:
            h = product(h, projection) + (0 if projection_bias is None else projection_bias)
            h = xp.clip(h, -projection_clip, projection_clip)
        y[:, step] = h
    return y, h, c


def _detections_shapes(
    boxes: TensorType,
    scores: TensorType,
    *,
    classes: int,
    most: int,
    classes_per_box: int,
) -> list[Shape]:
    require_rank("the scores", scores, 3)
    require_shape("the boxes", boxes, (*scores.shape[:2], 4))
    if min(classes, most, classes_per_box) < 1:
        raise ValueError("the numbers of classes and detections must be positive")
    if differ(scores.shape[2], classes) and differ(scores.shape[2], classes + 1):
        raise ValueError(f"it needs scores for {classes} classes, and perhaps the background")
    listed = (scores.shape[0], most * classes_per_box)
    return [(*listed, 4), listed, listed, listed[:1]]


@operator("SelectDetections", shape=_detections_shapes, dtype=float_dtype, rows=batch_at(0, 0))
def select_detections(
    xp: Namespace,
    boxes: Array,
    scores: Array,
    *,
    classes: int,
    most: int,
    classes_per_box: int,
    most_per_class: int | None,
    least_score: float,
    most_overlap: float,
) -> tuple[Array, ...]:
    """Boxes, classes and scores, best first and padded with zeros, and their number.

    With `most_per_class`, each class is suppressed alone. Without, boxes compete by their best score.
    """
    listed = (len(boxes), most * classes_per_box)
    results = [xp.zeros(shape, boxes.dtype) for shape in ((*listed, 4), listed, listed, listed[:1])]
    limits = (
        most_per_class or most,
        np.float32(most_overlap),
        np.nextafter(np.float32(least_score), -np.inf),
    )
    for image, own in enumerate(scores[..., -classes:]):
        contest = own.T if most_per_class else own.max(axis=1)[None]
        kept = run_operator(
            xp, "NonMaxSuppression", boxes[image, None], contest[None], *map(xp.asarray, limits)
        )
        kept = kept[xp.argsort(-contest[kept[:, 1], kept[:, 2]], kind="stable")[:most]]
        labels, anchors, slots = kept[:, 1:2], kept[:, 2:], xp.arange(len(kept))[:, None]
        if not most_per_class:
            labels = xp.argsort(-own[anchors[:, 0]], axis=1, kind="stable")[:, :classes_per_box]
            slots = slots * classes_per_box + xp.arange(labels.shape[1])
        for result, values in zip(
            results, (boxes[image, anchors], labels, own[anchors, labels]), strict=False
        ):
            result[image, slots] = values
        results[3][image] = len(kept)
    return tuple(results)


def _update_dtype(x: TensorType, update: TensorType, starts: TensorType) -> np.dtype | None:
    if x.dtype != update.dtype:
        raise ValueError("the update must have the input's type")
    return indexed_dtype(x, starts)


@operator("UpdateSlice", shape=same_shape, dtype=_update_dtype)
def update_slice(xp: Namespace, x: Array, update: Array, starts: Array) -> Array:
    """A copy with one box overwritten. A box that would stick out is moved back in."""
    box = []
    for start, size, length in zip(read_ints(starts), x.shape, update.shape, strict=True):
        if length > size:
            raise ValueError(f"an update of shape {update.shape} does not fit in {x.shape}")
        start = min(max(start, 0), size - length)
        box.append(slice(start, start + length))
    y = x.copy()
    y[tuple(box)] = update
    return y


def _philox(words: Sequence[Array], key: Sequence[Array]) -> Sequence[Array]:
    """Ten rounds of Philox 4x32, on 32-bit words that are held in uint64."""
    for _ in range(10):
        first, second = words[0] * _PHILOX_MULTIPLIERS[0], words[2] * _PHILOX_MULTIPLIERS[1]
        words = (
            second >> 32 ^ words[1] ^ key[0],
            second & _WORD,
            first >> 32 ^ words[3] ^ key[1],
            first & _WORD,
        )
        key = [(part + step) & _WORD for part, step in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return words


def _uniform_dtype(shape: TensorType, seed: TensorType) -> type:
    integer_dtype(shape)
    integer_dtype(seed)
    return np.float32


@operator("SeededUniform", shape=lambda shape, seed: tuple(read_sizes(shape)), dtype=_uniform_dtype)
def seeded_uniform(xp: Namespace, shape: Array, seed: Array) -> Array:
    """Numbers in [0, 1) that depend on two seeds alone: those of StatelessRandomUniform in onert."""
    first, second = (part & _WORD for part in read_ints(seed))
    *key, third, fourth = _philox((first, 0, second, 0), _SEED_KEY)
    count = math.prod(read_ints(shape))
    blocks = xp.arange(-(-count // 4), dtype=np.uint64)
    words = _philox((blocks & _WORD, blocks >> 32, xp.full_like(blocks, third), fourth), key)
    mantissas = xp.stack(words, axis=1).ravel()[:count] & (2**23 - 1)
    return (mantissas.astype(np.float32) / 2**23).reshape(read_ints(shape))
