"""Operators of object detectors: pooling over regions, and suppression of overlapping boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Shape, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, integer_dtype, promote, promoting
from dataflow_rt.ops.interpolation import filter_taps
from dataflow_rt.ops.parameters import read_scalar
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import require_choice, require_indices, require_rank, require_shape
from dataflow_rt.ops.windows import Sizes, per_axis

# A region's size is data, and sets how many samples are taken along each of its sides.
_MOST_SAMPLES = 1 << 16
# Boxes compared with each other at once.
_CANDIDATES = 128


def _region_shape(x: TensorType, rois: TensorType, numbers: int, pooled: Sequence[int]) -> Sizes:
    require_rank("the input", x, 4)
    require_rank("rois", rois, 2)
    require_shape("rois", rois, (rois.shape[0], numbers))
    if 0 in x.shape[2:]:
        raise ValueError("it cannot pool an empty image")
    return (rois.shape[0], x.shape[1], *per_axis("the pooled shape", pooled, 2, 1))


def _on_host(rois: Array) -> np.ndarray:
    corners = np.array(rois.tolist(), rois.dtype).reshape(rois.shape)
    if not np.isfinite(corners).all():
        raise ValueError("rois must be finite")
    return corners


def _align_shape(
    x: TensorType, rois: TensorType, batch_indices: TensorType, *, output_height: int, output_width: int
) -> Shape:
    shape = _region_shape(x, rois, 4, (output_height, output_width))
    require_shape("batch_indices", batch_indices, shape[:1])
    return shape


def _align_dtype(
    x: TensorType,
    rois: TensorType,
    batch_indices: TensorType,
    *,
    coordinate_transformation_mode: str,
    mode: str,
) -> np.dtype | None:
    require_choice("mode", mode, "avg", "max")
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, "half_pixel", "output_half_pixel"
    )
    integer_dtype(batch_indices)
    return float_dtype(x, rois)


def _bin_taps(
    start: np.floating, length: np.floating, bins: int, ratio: int, size: int
) -> tuple[Array, Array]:
    """Along one side of a region, the indices and weights of each bin's samples, as (bins, 2 * samples)."""
    step = length / bins
    samples = ratio if ratio > 0 else max(math.ceil(step), 0)
    if samples * bins > _MOST_SAMPLES:
        raise ValueError(
            f"a region's side would take {samples * bins} samples, and the limit is {_MOST_SAMPLES}"
        )
    starts = start + np.arange(bins, dtype=step.dtype)[:, None] * step
    positions = starts + (np.arange(samples, dtype=step.dtype) + 0.5) * step / samples
    whole, weights = filter_taps(np, positions.clip(0, size - 1), "linear")
    weights *= (positions >= -1) & (positions <= size)
    return np.hstack(np.minimum(whole, size - 1)).astype(np.intp), np.hstack(weights)


def _averaging_matrix(xp: Namespace, indices: np.ndarray, weights: np.ndarray) -> tuple[slice, Array]:
    """The span of pixels that the bins read, and the matrix that takes it to their means."""
    low, high = int(indices.min()), int(indices.max()) + 1
    matrix = np.zeros((len(indices), high - low), weights.dtype)
    np.add.at(matrix, (np.arange(len(indices))[:, None], indices - low), weights * (2 / indices.shape[1]))
    return slice(low, high), xp.asarray(matrix)


@operator("RoiAlign", shape=_align_shape, dtype=_align_dtype, flops=lambda *_: 32)
@promoting
def roi_align(
    xp: Namespace,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    y = xp.zeros(
        _align_shape(x, rois, batch_indices, output_height=output_height, output_width=output_width), x.dtype
    )
    require_indices("batch_indices", batch_indices, len(x))
    if not y.size:
        return y
    half_pixel = coordinate_transformation_mode == "half_pixel"
    corners = _on_host(rois) * spatial_scale - (0.5 if half_pixel else 0)
    lengths = np.maximum(corners[:, 2:] - corners[:, :2], -math.inf if half_pixel else 1)
    pixels = xp.ascontiguousarray(x.transpose(0, 2, 3, 1))
    for index, image in enumerate(batch_indices.tolist()):
        down = _bin_taps(corners[index, 1], lengths[index, 1], output_height, sampling_ratio, x.shape[2])
        across = _bin_taps(corners[index, 0], lengths[index, 0], output_width, sampling_ratio, x.shape[3])
        if not down[0].size or not across[0].size:
            continue
        if mode == "avg":
            (rows, vertical), (columns, horizontal) = (
                _averaging_matrix(xp, *down),
                _averaging_matrix(xp, *across),
            )
            region = pixels[image, rows, columns]
            lines = xp.matmul(vertical, region.reshape(len(region), -1))
            pooled = xp.matmul(horizontal, lines.reshape(output_height, *region.shape[1:]))
        else:
            # The standard takes the largest weighted corner, not the largest interpolated sample.
            row_of, row_weight, column_of, column_weight = map(xp.asarray, (*down, *across))
            lines = (pixels[image][row_of] * row_weight[:, :, None, None]).max(axis=1)
            pooled = (lines[:, column_of] * column_weight[:, :, None]).max(axis=2)
        y[index] = pooled.transpose(2, 0, 1)
    return y


def _max_pool_shape(x: TensorType, rois: TensorType, *, pooled_shape: Sequence[int]) -> Shape:
    return _region_shape(x, rois, 5, pooled_shape)


def _bin_spans(first: int, last: int, bins: int, size: int) -> list[slice]:
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / bins)
    starts, ends = (
        np.clip(edge + first, 0, size).astype(int) for edge in (np.floor(edges[:-1]), np.ceil(edges[1:]))
    )
    return list(map(slice, starts.tolist(), ends.tolist()))


@operator("MaxRoiPool", shape=_max_pool_shape, dtype=float_dtype, flops=lambda *_: 16)
@promoting
def max_roi_pool(
    xp: Namespace, x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    count, channels, height, width = _region_shape(x, rois, 5, pooled_shape)
    rois = _on_host(rois)
    require_indices("the batch column of rois", rois[:, 0], len(x))
    corners = rois[:, 1:] * spatial_scale
    corners = np.trunc(corners + np.copysign(0.5, corners)).astype(int)
    pixels = xp.ascontiguousarray(x.transpose(0, 2, 3, 1))
    y = xp.zeros((count, height, width, channels), x.dtype)
    for index, (left, top, right, bottom) in enumerate(corners.tolist()):
        across = _bin_spans(left, right, width, x.shape[3])
        start = across[0].start
        region = pixels[int(rois[index, 0]), :, start : across[-1].stop]
        lines = xp.zeros((height, *region.shape[1:]), x.dtype)
        for row, span in enumerate(_bin_spans(top, bottom, height, x.shape[2])):
            if span.start < span.stop:
                lines[row] = region[span].max(axis=0)
        for column, span in enumerate(across):
            if span.start < span.stop:
                y[index, :, column] = lines[:, span.start - start : span.stop - start].max(axis=1)
    return y.transpose(0, 3, 1, 2)


def _suppression_shape(boxes: TensorType, scores: TensorType, *_: TensorType | None) -> Shape:
    require_rank("scores", scores, 3)
    require_shape("boxes", boxes, (scores.shape[0], scores.shape[2], 4))
    return unknown(), 3


def _suppression_dtype(
    boxes: TensorType, scores: TensorType, *_: TensorType | None, center_point_box: int
) -> type:
    require_choice("center_point_box", center_point_box, 0, 1)
    if float_dtype(boxes, scores) == np.float64:
        raise ValueError("it needs float32 boxes and scores, and has float64")
    return np.int64


def _overlaps(xp: Namespace, a: Array, b: Array, threshold: float) -> Array:
    """Which pairs overlap by more than the threshold. Boxes are columns: two lows, two highs, the area."""
    sides = xp.minimum(a[2:4, :, None], b[2:4, None]) - xp.maximum(a[:2, :, None], b[:2, None])
    xp.maximum(sides, 0, out=sides)
    shared = sides[0] * sides[1]
    return shared / (a[4, :, None] + b[4] - shared) > threshold


def _best_first(xp: Namespace, scores: Array, candidates: Array) -> Array:
    """The candidates by falling score, the earlier first among equals."""
    # As one integer, a score and its index sort several times faster than a stable argsort takes.
    bits = (0 - scores[candidates].astype(np.float32)).view(np.int32).astype(np.int64)
    return xp.sort((xp.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32) | candidates) & 0xFFFFFFFF


def _survivors(xp: Namespace, boxes: Array, candidates: Array, most: int, threshold: float) -> Array:
    """Greedy suppression among candidates, best first, a block of them at a time."""
    kept = candidates[:0]
    for start in range(0, len(candidates), _CANDIDATES):
        if len(kept) >= most:
            break
        block = candidates[start : start + _CANDIDATES]
        winners = boxes.take(kept, axis=1)
        block = block[~_overlaps(xp, winners, boxes.take(block, axis=1), threshold).any(axis=0)]
        rivals = boxes.take(block, axis=1)
        beats = xp.triu(_overlaps(xp, rivals, rivals, threshold), 1)
        # A box lives if no living better one overlaps it. Each round settles at least one more.
        alive = xp.ones(len(block), bool)
        while not xp.array_equal(alive, unbeaten := ~beats[alive].any(axis=0)):
            alive = unbeaten
        kept = xp.concatenate([kept, block[alive]])
    return kept[:most]


@operator("NonMaxSuppression", shape=_suppression_shape, dtype=_suppression_dtype)
def non_max_suppression(
    xp: Namespace,
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array = None,
    iou_threshold: Array = None,
    score_threshold: Array = None,
    *,
    center_point_box: int = 0,
) -> Array:
    def number(tensor: Array, name: str, default: float) -> Any:
        return default if tensor is None or not tensor.size else read_scalar(tensor, name)

    _suppression_shape(boxes, scores)
    most = number(max_output_boxes_per_class, "max_output_boxes_per_class", 0)
    threshold = number(iou_threshold, "iou_threshold", 0)
    if not 0 <= threshold <= 1:
        raise ValueError(f"iou_threshold must be between 0 and 1, and is {threshold}")
    scores, boxes = promote(scores), promote(boxes).swapaxes(1, 2)
    eligible = scores > number(score_threshold, "score_threshold", -math.inf)
    a, b = boxes[:, :2], boxes[:, 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (xp.minimum(a, b), xp.maximum(a, b))
    boxes = xp.concatenate([low, high, (high - low).prod(axis=1, keepdims=True)], axis=1)
    selected = [xp.empty((0, 3), np.int64)]
    for image, label in xp.argwhere(eligible.any(axis=2)).tolist():
        candidates = xp.flatnonzero(eligible[image, label])
        candidates = _best_first(xp, scores[image, label], candidates)
        kept = _survivors(xp, boxes[image], candidates, most, threshold)
        selected.append(xp.stack([xp.full_like(kept, image), xp.full_like(kept, label), kept], axis=1))
    return xp.concatenate(selected)
