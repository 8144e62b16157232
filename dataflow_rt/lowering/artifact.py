"""A lowered graph and its weights on disk, named by their content, in a folder private to the user.

The weights are mapped from there. So processes on one host share them, nothing of the user's own file
stays mapped, and a task can name its model in a few bytes.
"""

from __future__ import annotations

import hashlib
import io
import mmap
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from dataflow_rt.cache import cache_folder, source_digest
from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph
from dataflow_rt.scheduler.planners import aligned
from dataflow_rt.staging import replacing

_GRAPH_FILE = "graph.pickle"
_CONSTANTS_FILE = "constants"
# Smaller arrays stay in the pickled graph.
_LEAST_MAPPED_BYTES = 1024


class Artifact:
    """An open artifact. The graph's constants are read-only views of its map."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with cache_errors():
            self._map = map_file(folder / _CONSTANTS_FILE)
            self._bytes = np.frombuffer(self._map, np.uint8)
            self.graph: Graph = _GraphReader((folder / _GRAPH_FILE).read_bytes(), self._bytes).load()

    @property
    def name(self) -> str:
        return self.folder.name

    def offset_of(self, array: np.ndarray) -> int | None:
        """Where an array starts among the mapped constants, if it is one of them."""
        offset = array.ctypes.data - self._bytes.ctypes.data
        return offset if 0 <= offset < self._bytes.size else None

    def release_pages(self, array: np.ndarray) -> None:
        """Free a constant that no function reads. Should a later binding need it, it comes back from disk."""
        start, end = (bound - self._bytes.ctypes.data for bound in byte_bounds(array))
        start -= start % mmap.PAGESIZE
        self._map.madvise(mmap.MADV_DONTNEED, start, end - start)


def store_artifact(graph: Graph) -> Path:
    """The folder of the graph's artifact, written now unless it is there."""
    writer = _GraphWriter()
    writer.dump(graph)
    digest = hashlib.sha256(source_digest("").encode() + writer.buffer.getbuffer())
    for chunk in writer.chunks():
        digest.update(chunk)
    with cache_errors():
        folder = cache_folder("artifacts") / digest.hexdigest()[:32]
        if not (folder / _GRAPH_FILE).exists():
            folder.mkdir(mode=0o700, exist_ok=True)
            with replacing(folder / _CONSTANTS_FILE) as draft, draft.open("wb") as file:
                file.writelines(writer.chunks())
            with replacing(folder / _GRAPH_FILE) as draft:  # Last, since it marks the artifact as whole.
                draft.write_bytes(writer.buffer.getbuffer())
    return folder


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextmanager
def cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise Error(f"cannot use the cache ({cause}); set DATAFLOW_RT_CACHE to a writable folder") from cause


class _GraphWriter(pickle.Pickler):
    """Pickles a graph with its large arrays set aside."""

    def __init__(self) -> None:
        self.buffer = io.BytesIO()
        super().__init__(self.buffer, protocol=5)
        self._arrays: dict[int, tuple[int, np.ndarray]] = {}
        self._end = 0

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.hasobject or value.nbytes < _LEAST_MAPPED_BYTES:
            return None
        if id(value) not in self._arrays:
            self._arrays[id(value)] = (self._end, value)
            self._end += aligned(value.nbytes)
        return self._arrays[id(value)][0], value.dtype, value.shape

    def chunks(self) -> Iterator[Any]:
        for _, array in self._arrays.values():
            yield array.ravel().view(np.uint8).data
            yield bytes(aligned(array.nbytes) - array.nbytes)
        yield b"\0"  # An empty file cannot be mapped.


class _GraphReader(pickle.Unpickler):
    def __init__(self, pickled: bytes, constants: np.ndarray) -> None:
        super().__init__(io.BytesIO(pickled))
        self._constants = constants

    def persistent_load(self, reference: Any) -> np.ndarray:
        offset, dtype, shape = reference
        return np.ndarray(shape, dtype, self._constants, offset)
