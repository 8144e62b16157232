"""ONNX tensors as arrays: one element to a byte at least, and strings as object arrays of `str`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.onnx.limits import HIGHEST_RANK
from dataflow_rt.frontends.onnx.storage import Storage

_PACKED_BITS = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}
_FIELD_DTYPES = {
    "float_data": np.float32,
    "double_data": np.float64,
    "int32_data": np.int32,
    "int64_data": np.int64,
    "uint64_data": np.uint64,
}


def element_type(code: int) -> np.dtype | None:
    """The dtype for one of `TensorProto.DataType`, or None for "undefined"."""
    if code == TensorProto.UNDEFINED:
        return None
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ValueError(f"{code} is not an element type that ONNX defines") from None


def read_tensor(tensor: TensorProto, storage: Storage) -> np.ndarray:
    try:
        shape = _checked_shape(tensor.dims)
        return _elements(tensor, math.prod(shape), storage).reshape(shape)
    # A loop of links raises RuntimeError, and a path that is not UTF-8 arrives as bytes.
    except (ValueError, TypeError, OSError, RuntimeError) as cause:
        raise ModelError(f"tensor {tensor.name!r}: {cause}") from cause


def read_sparse_tensor(sparse: SparseTensorProto, storage: Storage) -> np.ndarray:
    values, indices = read_tensor(sparse.values, storage), read_tensor(sparse.indices, storage)
    try:
        shape = _checked_shape(sparse.dims)
        storage.reserve_dense(math.prod(shape) * values.itemsize)
        if indices.ndim == 2:
            indices = np.ravel_multi_index(tuple(indices.T), shape)
        if indices.shape != values.shape or indices.dtype.kind != "i" or (indices < 0).any():
            raise ValueError("it needs one index, at least 0, for each value")
        dense = np.full(shape, "", object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
        dense.reshape(-1)[indices] = values
    except (ValueError, IndexError, TypeError) as cause:
        raise ModelError(f"sparse tensor {sparse.values.name!r}: {cause}") from cause
    return dense


def _checked_shape(dims: Sequence[int]) -> tuple[int, ...]:
    if len(dims) > HIGHEST_RANK:
        raise ValueError(f"its rank is {len(dims)}, and the limit is {HIGHEST_RANK}")
    if any(dim < 0 for dim in dims):
        raise ValueError(f"its shape {list(dims)} has a negative size")
    return tuple(dims)


def _elements(tensor: TensorProto, count: int, storage: Storage) -> np.ndarray:
    dtype = element_type(tensor.data_type)
    if dtype is None:
        raise ValueError("it has no element type")
    if dtype.hasobject:
        return _counted(np.array([text.decode() for text in tensor.string_data], object), count)
    bits = _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)
    size = -(-count * bits // 8)
    data = storage.read(tensor, size)
    if data is None:
        field = helper.tensor_dtype_to_field(tensor.data_type)
        listed = np.array(getattr(tensor, field), _FIELD_DTYPES[field])
        # Integer fields hold the bit patterns of narrower types.
        data = listed if listed.dtype.kind == "f" else listed.astype(f"u{dtype.itemsize}")
        if bits == 6:
            return _counted(data & 0x3F, count).view(dtype)
        _counted(data, size // data.itemsize)
    if dtype == np.bool_:
        return data != 0
    return (unpack_bits(data, bits)[:count] if bits < 8 else data).view(dtype)


def _counted(values: np.ndarray, count: int) -> np.ndarray:
    if values.size != count:
        raise ValueError(f"its shape needs {count:,} values, and it has {values.size:,}")
    return values


def unpack_bits(data: np.ndarray, bits: int) -> np.ndarray:
    """Split a stream of bits, lowest first, into fields of one byte each."""
    if bits == 6:
        groups = np.pad(data, (0, -data.size % 3)).reshape(-1, 3).astype(np.uint32)
        data = groups[:, 0] | groups[:, 1] << 8 | groups[:, 2] << 16
    fields = np.empty((data.size, math.lcm(bits, 8) // bits), np.uint8)
    for index in range(fields.shape[1]):
        fields[:, index] = data >> index * bits & (1 << bits) - 1
    return fields.reshape(-1)
