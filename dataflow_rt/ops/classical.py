"""The operators of `ai.onnx.ml` that prepare features."""

from __future__ import annotations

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
