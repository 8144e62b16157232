"""NumPy's files, with a row in each entry of the first axis. They are streamed, and never unpickled."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from dataflow_rt.batch.arrow import nested_array
from dataflow_rt.batch.sources.base import BATCH_BYTES, Reader

# The one column of a .npy file.
ARRAY = "array"


class _Stored:
    """An array in an open stream."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream = stream
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        self.shape, self._by_column, self.dtype = read_header(stream)
        self._start = stream.tell()
        self._whole: np.ndarray | None = None
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if self.dtype.kind not in "biufSUMm":
            raise ValueError(f"{name!r} holds {self.dtype} values; save numbers or str, which need no pickle")

    def read(self, start: int, stop: int) -> np.ndarray:
        if not self._by_column:
            return self._values(start * self.row_bytes, (stop - start, *self.shape[1:]))
        # As pandas' `to_numpy` gives. Rows lie across the whole file, and an archive cannot seek cheaply.
        if isinstance(self._stream, zipfile.ZipExtFile):
            if self._whole is None:
                self._whole = self._values(0, self.shape[::-1]).T
            return self._whole[start:stop]
        firsts = range(start, math.prod(self.shape), self.shape[0])
        columns = [self._values(first * self.dtype.itemsize, (stop - start,)) for first in firsts]
        return np.reshape(columns, (*self.shape[:0:-1], stop - start)).T

    def _values(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        self._stream.seek(self._start + offset)
        nbytes = math.prod(shape) * self.dtype.itemsize
        data = self._stream.read(nbytes)
        if len(data) < nbytes:
            raise EOFError("it ends before its last row")
        return np.frombuffer(data, self.dtype).reshape(shape)


class NpyReader(Reader):
    faults: tuple[type[Exception], ...] = (ValueError, zipfile.BadZipFile, zlib.error)

    def inspect(self) -> tuple[Sequence[str], int]:
        with self._arrays() as arrays:
            lengths = {name: array.shape[0] for name, array in arrays.items() if array.shape}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"its arrays must have one number of rows, and have {lengths or 'none'}")
        return list(lengths), max(lengths.values())

    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        with self._arrays() as arrays:
            wanted = [arrays[name] for name in columns]
            rows = wanted[0].shape[0]
            step = max(1, BATCH_BYTES // max(1, sum(array.row_bytes for array in wanted)))
            for first in range(start, rows, step):
                values = [nested_array(array.read(first, min(rows, first + step))) for array in wanted]
                yield pa.RecordBatch.from_arrays(values, list(columns))

    @contextmanager
    def _arrays(self) -> Iterator[dict[str, _Stored]]:
        with self.file.open(compression="infer") as stream:
            yield {ARRAY: _Stored(stream, ARRAY)}


class NpzReader(NpyReader):
    @contextmanager
    def _arrays(self) -> Iterator[dict[str, _Stored]]:
        with ExitStack() as stack:
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(self.file.open())))
            names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            yield {name: _Stored(stack.enter_context(archive.open(f"{name}.npy")), name) for name in names}
