"""The operators of `ai.onnx.ml` that prepare features, or finish scores."""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.lookup import positions_in
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, any_axis, leading_axis, require_shape, same_shape

_MOST_SWEEPS, _COUPLING_TOLERANCE = 100, 0.005


def _extracted_shape(x: TensorType | Array, indices: TensorType | Array) -> Shape:
    return (*(x.shape[:-1] or (1,)), indices.size)


def _extracted_rows(axes: BatchAxes, x: TensorType, indices: TensorType) -> bool:
    """It takes the same features from each row, or looks each row's class up in one list."""
    return axes[1] == 0 if axes[0] is None else axes[1] is None and axes[0] < x.rank - 1


@operator("ai.onnx.ml.ArrayFeatureExtractor", shape=_extracted_shape, rows=_extracted_rows)
def array_feature_extractor(xp: Namespace, x: Array, indices: Array) -> Array:
    if ((indices < 0) | (indices >= x.shape[-1])).any():
        raise IndexError(f"an index is out of range for {x.shape[-1]} features")
    return x[..., indices.ravel()].reshape(_extracted_shape(x, indices))


@operator("ai.onnx.ml.Binarizer", shape=same_shape, rows=any_axis)
def binarizer(xp: Namespace, x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


def _label_dtype(_: TensorType, *, values: np.ndarray) -> np.dtype:
    return values.dtype


@operator("ai.onnx.ml.LabelEncoder", shape=same_shape, dtype=_label_dtype, rows=any_axis)
def label_encoder(xp: Namespace, x: Array, *, keys: np.ndarray, values: np.ndarray) -> Array:
    """`values` has one more entry than `keys`, for inputs that match none."""
    return values[positions_in(keys, x), ...]


def _encoded_shape(x: TensorType, *, categories: np.ndarray) -> Shape:
    return (*x.shape, len(categories))


@operator("ai.onnx.ml.OneHotEncoder", shape=_encoded_shape, dtype=lambda _: np.float32, rows=any_axis)
def one_hot_encoder(xp: Namespace, x: Array, *, categories: np.ndarray, zeros: int = 1) -> Array:
    positions = positions_in(categories, x)
    if not zeros and (positions < 0).any():
        raise ValueError(f"{x[positions < 0].tolist()[0]!r} is not one of its categories")
    return (positions[..., None] == np.arange(len(categories))).astype(np.float32)


def _coupled_shape(pairwise: TensorType, *, classes: int) -> Shape:
    require_shape(
        "the probabilities of the pairs", pairwise, (pairwise.shape[0], classes * (classes - 1) // 2)
    )
    return pairwise.shape[0], classes


@operator("CouplePairs", shape=_coupled_shape, rows=leading_axis)
def couple_pairs(xp: Namespace, pairwise: Array, *, classes: int) -> Array:
    """Each class's probability, from that of the first of each pair. This is Wu, Lin and Weng's iteration.

    A row stops where libsvm's would, well short of the solution, so that it gets scikit-learn's numbers.
    """
    first, second = np.triu_indices(classes, 1)
    beats = np.zeros((len(pairwise), classes, classes))
    beats[:, first, second], beats[:, second, first] = pairwise, 1 - pairwise
    q = np.eye(classes) * (beats**2).sum(axis=1)[:, None] - beats * beats.swapaxes(1, 2)
    p = np.full(beats.shape[:2], 1 / classes)

    def residuals() -> Array:
        products = np.einsum("rij,rj->ri", q, p)
        return (p * products).sum(axis=1, keepdims=True) - products

    for _ in range(_MOST_SWEEPS):
        unsettled = np.abs(residuals()).max(axis=1) >= _COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        for index in range(classes):
            p[:, index] += unsettled * residuals()[:, index] / q[:, index, index]
            p /= p.sum(axis=1, keepdims=True)
    return p.astype(pairwise.dtype)
