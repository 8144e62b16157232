"""Images, from files or from a column of bytes, as a model's pixels."""

from __future__ import annotations

import errno
import math
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import plain
from dataflow_rt.batch.encoders.base import Encoder
from dataflow_rt.batch.encoders.scaling import Scaling
from dataflow_rt.batch.groups import Encoded, Group, reason
from dataflow_rt.batch.layout import Layout, Slot
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.errors import Error, InputError
from dataflow_rt.extras import require

DEFAULT_SIDE = 224
DEFAULT_CROP_FRACTION = 0.875
# A JPEG is decoded at a fraction of its size, as long as this many pixels remain for each that is kept.
_SPARE_RESOLUTION = 2
_BAD_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, ValueError)


class ImageEncoder(Encoder):
    def __init__(self, recipe: Recipe, layout: Layout, column: str, folder: str) -> None:
        require("reading images", "PIL")
        self.columns = (column,)
        self._folder = folder
        self._slot, channels_last = _find_input(layout)
        assert self._slot.sizes is not None
        *sides, channels = self._slot.sizes if channels_last else (*self._slot.sizes[1:], self._slot.sizes[0])
        self._shape = (*_image_size(recipe, self._slot, sides), channels or 3)
        self._crop_fraction = (
            None if recipe.fit == "stretch" else recipe.crop_fraction or DEFAULT_CROP_FRACTION
        )
        self._interpolation = (recipe.interpolation or "bilinear").upper()
        self.finish = Scaling.of(recipe, self._slot, self._shape[2], channels_last)

    def row_bytes(self) -> int:
        return math.prod(self._shape)

    def encode(self, rows: pa.RecordBatch) -> Encoded:
        encoded = Encoded()
        good: list[int] = []
        pixels = np.empty((len(rows), *self._shape), np.uint8)
        for row, cell in enumerate(_cells(rows)):
            if cell is None:
                encoded.add_null(row, self.columns[0])
                continue
            try:
                pixels[len(good)] = self._decode(self._read(cell) if isinstance(cell, str) else cell)
                good.append(row)
            except InputError as cause:
                encoded.errors[row] = f"{cell[-200:]}: {cause}" if isinstance(cell, str) else str(cause)
        if good:
            encoded.groups.append(Group(np.array(good), {self._slot.name: pixels[: len(good)]}))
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
                cell = self._read(cell) if isinstance(cell, str) else cell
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

    def _read(self, path: str) -> bytes:
        location = self._locate(path)
        try:
            if "://" not in location:
                with open(location, "rb") as file:
                    return file.read()
            import fsspec

            system, inner = fsspec.url_to_fs(location)
            return system.cat_file(inner)
        except (OSError, ValueError) as cause:
            if not isinstance(cause, _BAD_PATH) and cause.errno not in (errno.ENAMETOOLONG, errno.ELOOP):
                raise  # A disk or a network that fails is not the row's fault, and stops the job.
            raise InputError(
                f"cannot read it: {getattr(cause, 'strerror', None) or reason(cause)}"
            ) from cause

    def _decode(self, data: Any) -> np.ndarray:
        from PIL import Image, UnidentifiedImageError

        from dataflow_rt.batch.encoders.decoding import FORMATS, open_image

        height, width, channels = self._shape
        side = math.ceil(_SPARE_RESOLUTION * max(height, width) / (self._crop_fraction or 1))
        try:
            image = open_image(data, "L" if channels == 1 else "RGB", side)
            image = image.resize(
                (width, height), Image.Resampling[self._interpolation], self._box(*image.size)
            )
        except UnidentifiedImageError as cause:
            raise InputError(f"it is not an image in any of the formats {', '.join(FORMATS)}") from cause
        except Exception as cause:  # Damaged files raise all kinds.
            raise InputError(f"cannot decode the image: {reason(cause)}") from cause
        return np.frombuffer(image.tobytes(), np.uint8).reshape(self._shape)

    def _box(self, width: int, height: int) -> tuple[float, float, float, float] | None:
        """The middle of the image. Resizing only that gives the pixels of resizing all and then cropping."""
        if self._crop_fraction is None:
            return None
        scale = self._crop_fraction * min(height / self._shape[0], width / self._shape[1])
        left, top = max(0, width - scale * self._shape[1]) / 2, max(0, height - scale * self._shape[0]) / 2
        return left, top, width - left, height - top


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
