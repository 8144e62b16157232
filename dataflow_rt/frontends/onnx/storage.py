"""Reads the bytes of weights that lie outside the parsed message: in the model file, or beside it.

They are read straight into their arrays and never mapped, since a graph may outlive its files.
"""

from __future__ import annotations

import io
import posixpath
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np
import psutil
from onnx import TensorProto

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.companions import will_read
from dataflow_rt.frontends.onnx.limits import MOST_SPARSE_BYTES
from dataflow_rt.frontends.onnx.wire import EMBEDDED_AT


class Storage:
    """One model's files, and a count of what its weights have taken so far."""

    def __init__(self, stream: BinaryIO | None = None, path: Path | None = None) -> None:
        self._stream = stream
        self._path = path
        self._memory_left = psutil.virtual_memory().total
        self._sparse_left = MOST_SPARSE_BYTES

    def read(self, tensor: TensorProto, size: int) -> np.ndarray | None:
        """The tensor's `size` bytes, or None if it lists its values in a typed field."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location == TensorProto.EXTERNAL:
            with self._weight_file(entries.get("location", "")).open("rb", buffering=0) as stream:
                return self._read_span(stream, entries.get("offset", "0"), entries.get("length"), size)
        if EMBEDDED_AT in entries and self._stream:
            return self._read_span(self._stream, entries[EMBEDDED_AT], entries.get("length"), size)
        if not tensor.HasField("raw_data"):
            return None
        data = np.frombuffer(tensor.raw_data, np.uint8)
        _check_length(data.size, size)
        return data

    def reserve_dense(self, size: int) -> None:
        self._sparse_left -= size
        if self._sparse_left < 0:
            raise ValueError(f"sparse tensors may fill at most {MOST_SPARSE_BYTES >> 30} GiB once dense")

    def _read_span(self, stream: Any, offset: str, length: str | None, size: int) -> np.ndarray:
        if length is not None:
            _check_length(int(length), size)
        start, available = int(offset), stream.seek(0, io.SEEK_END)
        if not 0 <= start <= available - size:
            raise ValueError(
                f"it needs bytes {start:,} to {start + size:,} of a file of {available:,}, "
                "which is truncated or a Git LFS pointer"
            )
        self._memory_left -= size
        if self._memory_left < 0:
            raise ValueError("the model's weights are larger than this machine's memory")
        data = np.empty(size, np.uint8)
        stream.seek(start)
        done = 0
        while done < size:  # One read gives at most 2 GB.
            count = stream.readinto(data[done:])
            if not count:
                raise ValueError("its file was truncated while it was being read")
            done += count
        return data

    def _weight_file(self, location: str) -> Path:
        if self._path is None:
            raise ValueError(f"its data is in the file {location!r}; load the model by its path")
        file = (self._path.parent / checked_location(location)).resolve()
        # In a Hugging Face cache, the model and its weights are both links into one folder of blobs.
        if not any(map(file.is_relative_to, (self._path.parent.resolve(), self._path.resolve().parent))):
            raise ValueError(f"its weight file {location!r} is a link that leaves the model's folder")
        if not file.is_file():
            raise ValueError(f"its weight file {location!r} is missing; keep it beside the model")
        will_read(self._path.parent / checked_location(location))
        return file


def checked_location(location: str) -> str:
    """A weight file's path in normal form, if it stays in the model's folder on every platform."""
    relative = posixpath.normpath(location.replace("\\", "/"))
    if PureWindowsPath(relative).anchor or relative.split("/")[0] == "..":
        raise ModelError(f"the weight file {location!r} is outside the model's folder; move it inside")
    return relative


def _check_length(length: int, size: int) -> None:
    if length != size:
        raise ValueError(f"its shape and type need {size:,} bytes, and it has {length:,}")
