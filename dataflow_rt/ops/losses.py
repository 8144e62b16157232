"""Classification losses."""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, integer_dtype, promote, promoting
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, batch_at, require_choice, require_indices, require_shape
from dataflow_rt.ops.softmax import log_softmax


def _loss_shape(
    scores: TensorType, labels: TensorType, weights: TensorType | None = None, *, reduction: str
) -> Shape:
    require_choice("reduction", reduction, "none", "sum", "mean")
    if len(scores.shape) < 2:
        raise ValueError(f"the scores must have a batch and classes, and have shape {scores.shape}")
    samples = scores.shape[:1] + scores.shape[2:]
    require_shape("the labels", labels, samples)
    require_shape("the weights", weights, scores.shape[1:2])
    return samples if reduction == "none" else ()


def _dtype(scores: TensorType, labels: TensorType, weights: TensorType | None = None) -> np.dtype | None:
    integer_dtype(labels)
    return float_dtype(scores, weights)


def _rows(axes: BatchAxes, *inputs: TensorType | None, reduction: str) -> bool:
    return reduction == "none" and batch_at(0, 0)(axes, *inputs)


@operator("NegativeLogLikelihoodLoss", shape=_loss_shape, dtype=_dtype, rows=_rows)
@promoting
def negative_log_likelihood_loss(
    xp: Namespace,
    scores: Array,
    labels: Array,
    weights: Array = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    _loss_shape(scores, labels, weights, reduction=reduction)
    counted = xp.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = xp.where(counted, labels, 0)
    require_indices("the labels", labels, scores.shape[1])
    shares = counted.astype(scores.dtype) if weights is None else xp.where(counted, weights[labels], 0)
    losses = xp.where(counted, -xp.take_along_axis(scores, labels[:, None], axis=1)[:, 0] * shares, 0)
    return losses if reduction == "none" else losses.sum() / (shares.sum() if reduction == "mean" else 1)


def _cross_entropy_shapes(
    scores: TensorType, labels: TensorType, weights: TensorType | None = None, *, reduction: str
) -> list[Shape]:
    return [_loss_shape(scores, labels, weights, reduction=reduction), scores.shape]


@operator("SoftmaxCrossEntropyLoss", shape=_cross_entropy_shapes, dtype=_dtype, rows=_rows)
def softmax_cross_entropy_loss(
    xp: Namespace,
    scores: Array,
    labels: Array,
    weights: Array = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Array, Array]:
    logs = log_softmax(xp, promote(scores), axis=1)
    loss = negative_log_likelihood_loss(
        xp, logs, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss.astype(scores.dtype, copy=False), logs.astype(scores.dtype, copy=False)
