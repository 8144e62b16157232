"""Weights rearranged for kernels: made once, kept in the artifact's folder, and mapped from there."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import RLock
from typing import IO

import numpy as np

from dataflow_rt.lowering.artifact import Artifact, cache_errors, map_file
from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.planners import aligned
from dataflow_rt.staging import replacing

_PATTERN = "packed-*"
_HEADER_LENGTH_BYTES = 8


class Packing:
    """One arrangement of one constant. A function calls `get()` in its `prepare()`."""

    def __init__(
        self, key: str, source: np.ndarray, nbytes: int, pack: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        self.key = key
        self.source = source
        self.nbytes = nbytes
        self.block: np.ndarray | None = None
        self.fill: Callable[[np.ndarray], None] | None = None
        self._pack = pack

    def get(self) -> np.ndarray:
        """The packed bytes, aligned for vectors."""
        assert self.block is not None, "packings have memory only once all kernels are generated"
        if self.fill is not None:
            packed = np.ascontiguousarray(self._pack(self.source)).reshape(-1).view(np.uint8)
            assert packed.size == self.nbytes
            self.fill(packed)
            self.fill = None
        return self.block


class PackingStore(ForkAware):
    """A binding's new packings share one file, since each map holds a descriptor. Bind under `lock`."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._blocks: dict[str, np.ndarray] = {}
        self._files_read: set[str] = set()
        super().__init__()

    def renew(self) -> None:
        self.lock = RLock()

    def request(
        self, source: np.ndarray, variant: str, nbytes: int, pack: Callable[[np.ndarray], np.ndarray]
    ) -> Packing:
        offset = self._artifact.offset_of(source)
        if offset is None:  # Small enough to live in the program, or computed for one shape.
            return Packing("", source, nbytes, pack)
        return Packing(
            f"{offset} {source.dtype} {source.shape} {source.strides} {variant}", source, nbytes, pack
        )

    @contextmanager
    def preparing(self, packings: Sequence[Packing]) -> Iterator[None]:
        """Give the packings memory, for functions to fill inside the block, and then keep the new ones."""
        for packing in packings:
            if not packing.key:
                packing.block = _aligned_block(packing.nbytes)
                packing.fill = partial(np.copyto, packing.block)
        stored = [packing for packing in packings if packing.key]
        if any(packing.key not in self._blocks for packing in stored):
            self._read_new_files()
        missing = {packing.key: packing for packing in stored if packing.key not in self._blocks}
        with self._new_file(list(missing.values())):
            for packing in stored:
                packing.block = (
                    missing[packing.key].block if packing.key in missing else self._blocks[packing.key]
                )
            yield

    @contextmanager
    def _new_file(self, packings: Sequence[Packing]) -> Iterator[None]:
        if not packings:
            yield
            return
        index, end = {}, 0
        for packing in packings:
            index[packing.key] = (end, packing.nbytes)
            end += aligned(packing.nbytes)
        header = json.dumps(index).encode()
        start = aligned(_HEADER_LENGTH_BYTES + len(header))
        name = _PATTERN.replace("*", hashlib.sha256(header).hexdigest()[:16])
        with cache_errors():
            self._artifact.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Written through the file and read through the map: a full disk is then an error, not a signal.
            with replacing(self._artifact.folder / name) as draft, draft.open("wb") as file:
                file.write(len(header).to_bytes(_HEADER_LENGTH_BYTES, "little") + header)
                file.truncate(start + end)
                blocks = _blocks_of(draft)
                for packing in packings:
                    packing.block = blocks[packing.key]
                    packing.fill = partial(self._write, file, start + index[packing.key][0], packing.source)
                yield
                for packing in packings:
                    packing.get()
        self._files_read.add(name)
        self._blocks.update(blocks)

    def _write(self, file: IO[bytes], offset: int, source: np.ndarray, packed: np.ndarray) -> None:
        file.seek(offset)
        file.write(packed.data)
        file.flush()
        self._artifact.release_pages(source)

    def _read_new_files(self) -> None:
        for path in sorted(self._artifact.folder.glob(_PATTERN)):
            if path.name not in self._files_read:
                self._blocks = _blocks_of(path) | self._blocks
                self._files_read.add(path.name)


def _blocks_of(path: Path) -> dict[str, np.ndarray]:
    data = np.frombuffer(map_file(path), np.uint8)
    header_end = _HEADER_LENGTH_BYTES + int.from_bytes(data[:_HEADER_LENGTH_BYTES].tobytes(), "little")
    index = json.loads(data[_HEADER_LENGTH_BYTES:header_end].tobytes())
    body = data[aligned(header_end) :]
    return {key: body[offset : offset + nbytes] for key, (offset, nbytes) in index.items()}


def _aligned_block(nbytes: int) -> np.ndarray:
    block = np.empty(nbytes + 64, np.uint8)
    return block[-block.ctypes.data % 64 :][:nbytes]
