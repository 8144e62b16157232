"""A constant's bytes as an array, however they are packed."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.tflite.schema import FileTensor
from dataflow_rt.ops.gguf_blocks import dequantize_packed

# A few bytes can describe zeros of any size, as a sparse tensor or a variable.
MOST_IMPLIED_ELEMENTS = 1 << 28


def constant_value(tensor: FileTensor) -> np.ndarray:
    """Read-only, aligned and dense."""
    try:
        if tensor.data is None:
            value = _zeros(tensor.shape, tensor.dtype)
            if tensor.quantization and tensor.quantization.axis is None:
                value[...] = tensor.quantization.zero_point
            return value
        values = _elements(tensor, tensor.data)
        return values.reshape(tensor.shape) if tensor.sparsity is None else _densify(tensor, values)
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as cause:
        raise ModelError(
            f"the data of tensor {tensor.name!r} is damaged, or does not fit its shape {list(tensor.shape)} "
            f"({cause}); download or convert the model again"
        ) from cause


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if math.prod(shape) > MOST_IMPLIED_ELEMENTS:
        raise ValueError(f"it would have over {MOST_IMPLIED_ELEMENTS} elements")
    return np.zeros(shape, dtype)


def _elements(tensor: FileTensor, data: np.ndarray) -> np.ndarray:
    if tensor.kind == "STRING":
        count = int(data[:4].view("<i4")[0])
        bounds = data[4 : 8 + 4 * count].view("<i4").tolist()
        return np.array([data[start:end].tobytes().decode() for start, end in pairwise(bounds)], object)
    if tensor.kind in ("INT4", "UINT4"):
        nibbles = np.stack([data << 4, data], axis=1).view(tensor.dtype) >> 4
        return nibbles.ravel()[: math.prod(tensor.shape)]
    if tensor.kind.startswith("GGML_"):
        return dequantize_packed(np, data, format=f"gguf:{tensor.kind[5:].lower()}", shape=tensor.shape)
    return data != 0 if tensor.kind == "BOOL" else np.require(data.view(tensor.dtype), requirements="A")


def _densify(tensor: FileTensor, values: np.ndarray) -> np.ndarray:
    """Each level of the traversal is dense or compressed like a CSR matrix. The last may be blocks."""
    sparsity, rank = tensor.sparsity, len(tensor.shape)
    dense = _zeros(tensor.shape, tensor.dtype)
    count = 1
    levels: list[np.ndarray] = []
    for level in sparsity.dimMetadata:
        if level.format == 0:
            if count * level.denseSize > dense.size:
                raise ValueError("its blocks are larger than it is")
            repeats, indices = np.full(count, level.denseSize), np.tile(np.arange(level.denseSize), count)
        else:
            repeats = np.diff(level.arraySegments.values.astype(np.int64))
            indices = level.arrayIndices.values.astype(np.int64)
            if repeats.sum() != len(indices) or (indices < 0).any():
                raise ValueError("its segments do not match its indices")
        count, levels = len(indices), [*(np.repeat(outer, repeats) for outer in levels), indices]
    by_axis = dict(zip(sparsity.traversalOrder, zip(levels, sparsity.dimMetadata, strict=True), strict=True))
    if sorted(by_axis) != list(range(len(levels))):
        raise ValueError("its axes are not each traversed once")
    position = [indices for _, (indices, _) in sorted(by_axis.items())]
    for block, axis in enumerate(() if sparsity.blockMap is None else sparsity.blockMap, rank):
        position[axis] = position[axis] * by_axis[block][1].denseSize + position[block]
    dense[tuple(position[:rank])] = values[:count]
    return dense
