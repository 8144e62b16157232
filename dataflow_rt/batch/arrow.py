"""Moves between NumPy and Arrow through their buffers.

`pyarrow.array` and `to_numpy` import pandas, which would add half a second to every job and worker.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa


def flat_array(values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """All the elements in one column. Types that Parquet's readers lack are widened."""
    values = values.ravel()
    if values.dtype.kind in "OSUMm":
        return pa.array(values, pa.string() if values.dtype.kind in "OU" else None)
    if values.dtype == np.float16 or values.dtype.isbuiltin == 2:
        values = values.astype(np.float32 if "float" in values.dtype.name else np.int8)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    data = _bits(values) if values.dtype == np.bool_ else pa.py_buffer(values)
    validity = None if valid is None else _bits(valid)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, data])


def nested_array(values: np.ndarray) -> pa.Array:
    """A column with an entry for each index of the first axis, and a level of lists for each other axis.

    Plain lists, since many readers fail on a fixed-size list that is null.
    """
    return nest(flat_array(values), values.shape)


def nest(elements: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    for axis in reversed(range(1, len(shape))):
        offsets = np.arange(math.prod(shape[:axis]) + 1, dtype=np.int32) * np.int32(shape[axis])
        elements = pa.ListArray.from_arrays(flat_array(offsets), elements)
    return elements


def numpy_values(array: pa.Array) -> np.ndarray:
    """A flat column's values. Those of nulls mean nothing."""
    if pa.types.is_boolean(array.type):
        return numpy_values(array.cast(pa.uint8())).astype(np.bool_)
    if pa.types.is_decimal(array.type) or pa.types.is_null(array.type):
        return numpy_values(array.cast(pa.float64()))
    for kind, applies in (
        ("f", pa.types.is_floating),
        ("i", pa.types.is_signed_integer),
        ("u", pa.types.is_unsigned_integer),
    ):
        if applies(array.type):
            dtype = np.dtype(f"{kind}{array.type.byte_width}")
            return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)
    return array.to_numpy(zero_copy_only=False)


def sparse_strings(strings: Mapping[int, str], length: int) -> pa.Array:
    """A column that is null but for the given rows."""
    data = [strings[row].encode(errors="backslashreplace") for row in sorted(strings)]
    sizes, valid = np.zeros(length + 1, np.int32), np.zeros(length + 1, np.bool_)
    ends = np.array(sorted(strings), np.intp) + 1
    sizes[ends], valid[ends] = list(map(len, data)), True
    buffers = [_bits(valid[1:]), pa.py_buffer(sizes.cumsum(dtype=np.int32)), pa.py_buffer(b"".join(data))]
    return pa.Array.from_buffers(pa.string(), length, buffers)


def string_array(strings: list[str]) -> pa.Array:
    return sparse_strings(dict(enumerate(strings)), len(strings))


def plain(array: pa.Array) -> pa.Array:
    """The values behind a dictionary or an extension type."""
    if isinstance(array, pa.FixedShapeTensorArray) and not array.null_count and len(array):
        return nested_array(array.to_numpy_ndarray())
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return storable(array)


def storable(array: pa.Array) -> pa.Array:
    """A column to keep. A dictionary would differ from part to part, which not every reader takes."""
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def is_text(type_: pa.DataType) -> bool:
    return type_ in (pa.string(), pa.large_string(), pa.string_view())


def is_list(type_: pa.DataType) -> bool:
    return pa.types.is_list(type_) or pa.types.is_large_list(type_) or pa.types.is_fixed_size_list(type_)


def _bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
