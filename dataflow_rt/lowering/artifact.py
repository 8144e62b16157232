"""A lowered graph and its weights on disk, named by their content, in a folder private to the user.

The weights are mapped from there. So processes on one host share them, nothing of the user's own file
stays mapped, and a task can name its model in a few bytes.

The name is the hash of the graph's file, whose header has the hashes of the constants and of our source.
So those two files are the whole artifact, and a copy of them can be checked wherever it is opened.
"""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dataflow_rt.cache import cache_errors, cache_folder, source_digest, writing_to
from dataflow_rt.errors import Error
from dataflow_rt.eviction import mark_used, record_write
from dataflow_rt.ir.graph import Graph
from dataflow_rt.lowering.graph_pickle import GraphWriter, read_graph
from dataflow_rt.lowering.mapped_file import checksum, map_file, release_pages
from dataflow_rt.staging import replacing

GRAPH_FILE = "graph.pickle"
CONSTANTS_FILE = "constants"

_FORMAT = 1
# The format, our source's digest, and the constants' SHA-256 (to name them), length and CRC-32 (to check
# them at each start, at several times the speed).
_HEADER = struct.Struct("<I16s32sQI")


class UnusableArtifact(Error):
    """It is missing, damaged, or made by other code. Compiling the model makes it again."""

    @staticmethod
    def at(folder: Path, fault: str) -> UnusableArtifact:
        return UnusableArtifact(f"the compiled model in {folder} {fault}; compile the model again")


class Artifact:
    """An open artifact, checked. The graph's constants are read-only views of its map."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with cache_errors():
            try:
                self._described = (folder / GRAPH_FILE).read_bytes()
                self._bytes = self._map_constants()
            except FileNotFoundError as cause:
                raise UnusableArtifact.at(folder, "is missing") from cause
        self._address = self._bytes.ctypes.data
        mark_used(folder)
        self.graph: Graph = read_graph(self._described[_HEADER.size :], self._bytes)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def nbytes(self) -> int:
        return len(self._described) + self._bytes.size

    def offset_of(self, array: np.ndarray) -> int | None:
        """Where an array starts among the mapped constants, if it is one of them."""
        offset = array.ctypes.data - self._address
        return offset if 0 <= offset < self._bytes.size else None

    def ensure_stored(self) -> None:
        """Write it again from the map if its folder was deleted, so that other processes can open it."""
        if not _is_stored(self.folder):
            with cache_errors(), writing_to(self.folder):
                if not _is_stored(self.folder):
                    _write(self.folder, self._described, [self._bytes.data])
                    release_pages(self._bytes)
                    record_write(self.nbytes)

    def _map_constants(self) -> np.ndarray:
        if _name_of(self._described) != self.name:
            raise UnusableArtifact.at(self.folder, "is damaged")
        version, made_by, _, nbytes, crc = _HEADER.unpack_from(self._described)
        if (version, made_by) != (_FORMAT, source_digest("").encode()):
            raise UnusableArtifact.at(self.folder, "was made by another version of dataflow-rt")
        with (self.folder / CONSTANTS_FILE).open("rb") as file:
            if file.seek(0, 2) != nbytes or checksum(constants := map_file(file)) != crc:
                raise UnusableArtifact.at(self.folder, "is damaged")
        return constants


def store_artifact(graph: Graph) -> Artifact:
    """The graph's artifact, written now unless it is there and sound."""
    writer = GraphWriter(graph)
    digest, nbytes, crc = hashlib.sha256(), 0, 0
    for chunk in writer.chunks():
        digest.update(chunk)
        nbytes, crc = nbytes + len(chunk), zlib.crc32(chunk, crc)
    described = (
        _HEADER.pack(_FORMAT, source_digest("").encode(), digest.digest(), nbytes, crc) + writer.pickled
    )
    with cache_errors():
        folder = cache_folder("artifacts") / _name_of(described)
        with suppress(UnusableArtifact):
            return Artifact(folder)
        with writing_to(folder):
            with suppress(UnusableArtifact):  # Another process may have been writing it.
                return Artifact(folder)
            _write(folder, described, writer.chunks())
            artifact = Artifact(folder)
        record_write(artifact.nbytes)
    return artifact


def _name_of(described: bytes) -> str:
    return hashlib.sha256(described).hexdigest()[:32]


def _is_stored(folder: Path) -> bool:
    return (folder / GRAPH_FILE).exists() and (folder / CONSTANTS_FILE).exists()


def _write(folder: Path, described: bytes, constants: Iterable[Any]) -> None:
    with replacing(folder / CONSTANTS_FILE) as draft, draft.open("wb") as file:
        file.writelines(constants)
    with replacing(folder / GRAPH_FILE) as draft:  # Last, since it marks the artifact as whole.
        draft.write_bytes(described)
