"""Images, from files or from a column of bytes, as a model's pixels."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import plain
from dataflow_rt.batch.encoders.base import Encoder
from dataflow_rt.batch.encoders.fitting import Fitting, blaming_the_path, contents
from dataflow_rt.batch.encoders.scaling import Scaling
from dataflow_rt.batch.groups import Encoded, Group
from dataflow_rt.batch.layout import Layout, Slot
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.errors import Error, InputError
from dataflow_rt.extras import require
from dataflow_rt.servants import ServantDied, Servants

DEFAULT_SIDE = 224
DEFAULT_CROP_FRACTION = 0.875


class ImageEncoder(Encoder):
    def __init__(self, recipe: Recipe, layout: Layout, column: str, folder: str) -> None:
        require("reading images", "PIL")
        self.columns = (column,)
        self._folder = folder
        self._slot, channels_last = _find_input(layout)
        assert self._slot.sizes is not None
        *sides, channels = self._slot.sizes if channels_last else (*self._slot.sizes[1:], self._slot.sizes[0])
        self._fitting = Fitting(
            (*_image_size(recipe, self._slot, sides), channels or 3),
            None if recipe.fit == "stretch" else recipe.crop_fraction or DEFAULT_CROP_FRACTION,
            recipe.interpolation or "bilinear",
        )
        self.finish = Scaling.of(recipe, self._slot, channels or 3, channels_last)

    def row_bytes(self) -> int:
        return math.prod(self._fitting.shape)

    def encode(self, rows: pa.RecordBatch) -> Encoded:
        return self._encode(rows, self._fitting.pixels)

    def encode_apart(self, rows: pa.RecordBatch, servants: Servants) -> Encoded:
        # If an image crashes the decoder, it must do so here too, where the job can isolate its row.
        with suppress(ServantDied):
            return self._encode(rows, partial(servants.call, self._fitting.pixels))
        return self.encode(rows)

    def _encode(self, rows: pa.RecordBatch, fit: Callable[..., tuple[np.ndarray, dict[int, str]]]) -> Encoded:
        encoded, cells = Encoded(), _cells(rows)
        sources, unread = {}, {}
        for row, cell in enumerate(cells):
            if cell is None:
                encoded.add_null(row, self.columns[0])
                continue
            try:
                sources[row] = self._source(cell) if isinstance(cell, str) else cell
            except InputError as cause:
                unread[row] = str(cause)
        pixels, undecoded = fit(sources)
        for row, error in (unread | undecoded).items():
            encoded.errors[row] = f"{cells[row][-200:]}: {error}" if isinstance(cells[row], str) else error
        if good := [row for row in sources if row not in undecoded]:
            encoded.groups.append(Group(np.array(good), {self._slot.name: pixels}))
        return encoded

    def local_files(self, rows: pa.RecordBatch) -> Iterator[str]:
        """The files on this host's disk that the rows name."""
        for cell in _cells(rows) if "://" not in self._folder else ():
            if isinstance(cell, str) and "://" not in cell:
                yield posixpath.join(self._folder, cell)

    def with_contents(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """For a worker that cannot see this disk. A file that cannot be read here is reported there."""
        cells = []
        for cell in _cells(rows):
            with suppress(InputError):
                cell = contents(self._source(cell)) if isinstance(cell, str) else cell
            cells.append({"path" if isinstance(cell, str) else "bytes": cell})
        type_ = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})
        return pa.RecordBatch.from_arrays([pa.array(cells, type_)], list(self.columns))

    def _locate(self, path: str) -> str:
        """The file that a cell names. Data never sends us to another file system than its own."""
        protocol = self._folder.rpartition("://")[0]
        if path.rpartition("://")[0] == protocol and (protocol or path.startswith("/")):
            return path
        if "://" in path or "::" in path:
            raise InputError("it is not on the source's file system; fetch it with --preprocess")
        return posixpath.join(self._folder, path.lstrip("/"))

    def _source(self, path: str) -> Path | bytes:
        """A local file, or the contents of another."""
        if "://" not in (location := self._locate(path)):
            return Path(location)
        import fsspec

        with blaming_the_path():
            system, inner = fsspec.url_to_fs(location)
            return system.cat_file(inner)


def _cells(rows: pa.RecordBatch) -> list[Any]:
    """Bytes, paths or None. Hugging Face data sets store a pair of the first two."""
    cells = plain(rows.column(0)).to_pylist()
    return [cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell for cell in cells]


def _find_input(layout: Layout) -> tuple[Slot, bool]:
    """The model's one input, and whether its channels come last."""
    slot, *others = layout.inputs.values()
    if not others and slot.sizes and len(slot.sizes) == 3:
        if slot.sizes[0] in (1, 3) or slot.sizes[2] in (1, 3):
            return slot, slot.sizes[0] not in (1, 3)
        if slot.sizes[0] is None:
            return slot, False
    raise Error(
        f"images need a model with one input of 1 or 3 channels, first or last; {layout.describe_inputs()}. "
        "For other models use --preprocess"
    )


def _image_size(recipe: Recipe, slot: Slot, declared: list[int | None]) -> tuple[int, int]:
    given = (*recipe.image_size, *recipe.image_size)[:2] or (None, None)
    if any(ours and theirs and ours != theirs for ours, theirs in zip(given, declared, strict=True)):
        raise Error(f"--image-size is {given[0]} by {given[1]}, which does not fit input {slot}")
    return declared[0] or given[0] or DEFAULT_SIDE, declared[1] or given[1] or DEFAULT_SIDE
