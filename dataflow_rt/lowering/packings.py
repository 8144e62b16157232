"""Weights rearranged for kernels: made once, kept in the artifact's folder, and mapped from there.

A file holds the packings that one binding was first to need. After their bytes comes an index, with each
one's place and checksum, and then the index's own length and checksum.
"""

from __future__ import annotations

import hashlib
import json
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import RLock
from typing import IO, NamedTuple

import numpy as np

from dataflow_rt.cache import cache_errors, writing_to
from dataflow_rt.eviction import record_write
from dataflow_rt.lowering.artifact import Artifact
from dataflow_rt.lowering.mapped_file import checksum, map_file, release_pages, return_freed_memory
from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.planners import aligned
from dataflow_rt.staging import replacing

_PREFIX = "packed-"
_TRAILER = struct.Struct("<QI")


class Packing:
    """One arrangement of one constant. A function calls `get()` in its `prepare()`."""

    def __init__(
        self, key: str, source: np.ndarray, nbytes: int, pack: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.key = key
        self.source = source
        self.nbytes = nbytes
        self.block: np.ndarray | None = None
        self.fill: Callable[[], object] | None = None
        self._pack = pack

    def get(self) -> np.ndarray:
        """The packed bytes, aligned for vectors."""
        assert self.block is not None, "packings have memory only once all kernels are generated"
        if self.fill is not None:
            self.fill()
            self.fill = None
        return self.block

    def compute(self) -> np.ndarray:
        packed = np.ascontiguousarray(self._pack(self.source)).reshape(-1).view(np.uint8)
        assert packed.size == self.nbytes
        return packed


class _Unchecked(NamedTuple):
    block: np.ndarray
    crc: int
    path: Path


class PackingStore(ForkAware):
    """Bind under `lock`."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._blocks: dict[str, np.ndarray] = {}
        self._unchecked: dict[str, _Unchecked] = {}
        self._files_read: set[tuple[str, int]] = set()
        # For each constant, the keys of its packings that may be resident.
        self._in_use: dict[int, set[str]] = defaultdict(set)
        super().__init__()

    def renew(self) -> None:
        self.lock = RLock()

    def request(
        self, source: np.ndarray, variant: str, nbytes: int, pack: Callable[[np.ndarray], np.ndarray]
    ) -> Packing:
        offset = self._artifact.offset_of(source)
        if offset is None or not nbytes:  # Small enough to live in the program, or computed for one shape.
            return Packing("", source, nbytes, pack)
        key = f"{offset} {source.dtype.str} {source.shape} {source.strides} {nbytes} {variant}"
        return Packing(key, source, nbytes, pack)

    @contextmanager
    def preparing(self, packings: Sequence[Packing]) -> Iterator[None]:
        """Give the packings memory, for functions to fill inside the block, and then keep the new ones."""
        for packing in packings:
            if not packing.key:
                packing.block = _aligned_block(packing.nbytes)
                np.copyto(packing.block, packing.compute())
        stored = [packing for packing in packings if packing.key]
        with ExitStack() as stack:
            if self._missing(stored):
                stack.enter_context(cache_errors())
                stack.enter_context(writing_to(self._artifact.folder))
                if missing := self._missing(stored):  # Another process may have been making them.
                    stack.enter_context(self._new_file(missing))
            for packing in stored:
                if packing.key in self._blocks:
                    packing.block = self._blocks[packing.key]
                elif (first := missing[packing.key]) is not packing:
                    packing.block, packing.fill = first.block, first.get
            yield
        self._release_others(stored)

    def _missing(self, packings: Sequence[Packing]) -> dict[str, Packing]:
        """Those that no file has. The rest are checked as they are first used, and so never read in vain."""
        missing = {packing.key: packing for packing in packings if packing.key not in self._blocks}
        if missing:
            self._read_new_files()
        found = {key: self._unchecked.pop(key) for key in missing if key in self._unchecked}
        damaged = {path for block, crc, path in found.values() if checksum(block) != crc}
        for path in damaged:
            with suppress(OSError):
                path.unlink()
        self._blocks.update((key, block) for key, (block, _, path) in found.items() if path not in damaged)
        return {key: packing for key, packing in missing.items() if key not in self._blocks}

    @contextmanager
    def _new_file(self, packings: dict[str, Packing]) -> Iterator[None]:
        name = _PREFIX + hashlib.sha256(json.dumps(sorted(packings)).encode()).hexdigest()[:16]
        index: dict[str, tuple[int, int, int]] = {}
        nbytes = sum(aligned(packing.nbytes) for packing in packings.values())
        # Written through the file and read through the map: a full disk is then an error, not a signal.
        with replacing(self._artifact.folder / name) as draft, draft.open("w+b") as file:
            file.truncate(nbytes)
            mapped, start = map_file(file), 0
            for packing in packings.values():
                packing.block = mapped[start : start + packing.nbytes]
                packing.fill = partial(_write_packing, file, start, packing, index)
                start += aligned(packing.nbytes)
            yield
            blocks = {key: packing.get() for key, packing in packings.items()}
            listed = json.dumps(index).encode()
            file.seek(nbytes)
            file.write(listed + _TRAILER.pack(len(listed), zlib.crc32(listed)))
            self._files_read.add((name, draft.stat().st_ino))
        self._blocks.update(blocks)
        record_write(nbytes)
        return_freed_memory(nbytes)

    def _read_new_files(self) -> None:
        for path in sorted(self._artifact.folder.glob(f"{_PREFIX}*")):
            with suppress(OSError):  # Whatever cannot be read is packed again.
                if (identity := (path.name, path.stat().st_ino)) not in self._files_read:
                    self._unchecked = _listed_in(path) | self._unchecked
                    self._files_read.add(identity)

    def _release_others(self, packings: Sequence[Packing]) -> None:
        """Where a binding changes a weight's packing, the weight and its other packings leave memory."""
        wanted: dict[int, set[str]] = defaultdict(set)
        for packing in packings:
            wanted[int(packing.key.partition(" ")[0])].add(packing.key)
        changed = {offset for offset, keys in wanted.items() if keys != self._in_use[offset]}
        for offset in changed:
            for key in self._in_use[offset] - wanted[offset]:
                release_pages(self._blocks[key])
            self._in_use[offset] = wanted[offset]
        for packing in packings if changed else ():
            release_pages(packing.source)


def _write_packing(
    file: IO[bytes], start: int, packing: Packing, index: dict[str, tuple[int, int, int]]
) -> None:
    packed = packing.compute()
    file.seek(start)
    file.write(packed.data)
    file.flush()
    index[packing.key] = (start, packed.size, zlib.crc32(packed.data))
    release_pages(packing.source)


def _listed_in(path: Path) -> dict[str, _Unchecked]:
    """The packings in a file. One with a damaged index is deleted."""
    with path.open("rb") as file:
        end = file.seek(0, 2) - _TRAILER.size
        if end > 0:
            file.seek(end)
            length, crc = _TRAILER.unpack(file.read())
            file.seek(max(end - length, 0))
            if 0 < length <= end and zlib.crc32(listed := file.read(length)) == crc:
                body = map_file(file)[: end - length]
                return {
                    key: _Unchecked(body[start : start + nbytes], crc, path)
                    for key, (start, nbytes, crc) in json.loads(listed).items()
                }
    path.unlink()
    return {}


def _aligned_block(nbytes: int) -> np.ndarray:
    block = np.empty(nbytes + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:nbytes]
