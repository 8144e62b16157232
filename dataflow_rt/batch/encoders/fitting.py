"""From images' files or bytes to pixels of one size. It imports little, since it may run in new processes."""

from __future__ import annotations

import errno
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dataflow_rt.batch.groups import reason
from dataflow_rt.errors import InputError

# A JPEG is decoded at a fraction of its size, as long as this many pixels remain for each that is kept.
_SPARE_RESOLUTION = 2
_BAD_PATH = (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError, ValueError)


@contextmanager
def blaming_the_path() -> Iterator[None]:
    """A disk or a network that fails is not the row's fault, and stops the job."""
    try:
        yield
    except (OSError, ValueError) as cause:
        if not isinstance(cause, _BAD_PATH) and cause.errno not in (errno.ENAMETOOLONG, errno.ELOOP):
            raise
        raise InputError(f"cannot read it: {getattr(cause, 'strerror', None) or reason(cause)}") from cause


def contents(source: Path | bytes) -> bytes:
    with blaming_the_path():
        return source.read_bytes() if isinstance(source, Path) else source


@dataclass(frozen=True)
class Fitting:
    """`shape` is height, width and channels. Without a `crop_fraction`, images are stretched."""

    shape: tuple[int, int, int]
    crop_fraction: float | None
    interpolation: str

    def pixels(self, sources: Mapping[int, Path | bytes]) -> tuple[np.ndarray, dict[int, str]]:
        """Those of the good rows, in order, and the reason for each of the others."""
        pixels = np.empty((len(sources), *self.shape), np.uint8)
        errors: dict[int, str] = {}
        for index, (row, source) in enumerate(sources.items()):
            try:
                self._fit(contents(source), pixels[index - len(errors)])
            except InputError as cause:
                errors[row] = str(cause)
        return pixels[: len(sources) - len(errors)], errors

    def _fit(self, data: bytes, result: np.ndarray) -> None:
        from PIL import UnidentifiedImageError

        from dataflow_rt.batch.encoders.decoding import FORMATS, open_image
        from dataflow_rt.batch.encoders.resizing import resize

        height, width, channels = self.shape
        side = math.ceil(_SPARE_RESOLUTION * max(height, width) / (self.crop_fraction or 1))
        try:
            image = open_image(data, "L" if channels == 1 else "RGB", side)
            words = (image.convert("RGB") if channels == 1 else image).tobytes("raw", "RGBX")
        except UnidentifiedImageError as cause:
            raise InputError(f"it is not an image in any of the formats {', '.join(FORMATS)}") from cause
        except Exception as cause:  # Damaged files raise all kinds.
            raise InputError(f"cannot decode the image: {reason(cause)}") from cause
        pixels = np.frombuffer(words, np.int32).reshape(image.height, image.width)
        try:
            resize(pixels, self._box(*image.size), self.interpolation, result)
        except MemoryError as cause:  # Any other failure, such as a full cache, is not the row's.
            raise InputError(f"cannot resize the image: {reason(cause)}") from cause

    def _box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The middle of the image. Resizing only that gives the pixels of resizing all and then cropping."""
        if self.crop_fraction is None:
            return 0, 0, width, height
        scale = self.crop_fraction * min(height / self.shape[0], width / self.shape[1])
        left, top = max(0, width - scale * self.shape[1]) / 2, max(0, height - scale * self.shape[0]) / 2
        return left, top, width - left, height - top
