"""The operators of `ai.onnx.ml` that prepare features."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.lookup import positions_in
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import any_axis, same_shape


def _extracted_shape(x: TensorType | Array, indices: TensorType | Array) -> Shape:
    return (*(x.shape[:-1] or (1,)), indices.size)


@operator("ai.onnx.ml.ArrayFeatureExtractor", shape=_extracted_shape)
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


@operator("ai.onnx.ml.ZipMap")
def zip_map(xp: Namespace, x: Array, *, labels: Sequence[int | str]) -> Array:
    """A list with a dictionary for each row."""
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ValueError(f"it needs rows of {len(labels)} scores, and has shape {list(x.shape)}")
    return [dict(zip(labels, row, strict=True)) for row in x.reshape(-1, len(labels)).tolist()]
