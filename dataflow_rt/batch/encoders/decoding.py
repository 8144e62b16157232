"""From a file's bytes to an upright, opaque image."""

from __future__ import annotations

import io
import struct
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image, ImageOps

# Not all of Pillow's: some of the others start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ORIENTATION_TAG = 0x0112
_JPEG_START = b"\xff\xd8"
# JFIF's header, a colour profile, a comment, tables and a restart interval: none changes how we decode.
_PLAIN_MARKERS = (0xFFE0, 0xFFE2, 0xFFFE, 0xFFDB, 0xFFC4, 0xFFDD)
_FRAME_MARKERS, _SCAN_MARKER = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFDA
_MOST_PLAIN_PIXELS = 1 << 22


def open_image(data: bytes, mode: str, least_side: int) -> Image.Image:
    """A JPEG is decoded at a half, a quarter or an eighth of its size, if its sides stay that long."""
    image = _small_plain_jpeg(data, 2 * least_side)
    if image is None:
        image = Image.open(io.BytesIO(data), formats=_formats())
        image.draft(None, (least_side, least_side))
        if image.getexif().get(_ORIENTATION_TAG, 1) != 1:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
            image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _small_plain_jpeg(data: bytes, shorter_than: int) -> Image.Image | None:
    """The pixels that `Image.open` gives, for a colour JPEG with no EXIF. None for anything else.

    `Image.open` parses every table in Python. For small images that holds the interpreter lock long enough
    to keep a process to a few cores, which is too few to feed a GPU.
    """
    position, frame = len(_JPEG_START), (0, 0, 0, 0)
    with suppress(struct.error, ValueError, OSError):
        while data.startswith(_JPEG_START):
            marker, length = struct.unpack_from(">HH", data, position)
            if marker == _SCAN_MARKER:
                break
            if marker in _FRAME_MARKERS and not any(frame):
                frame = struct.unpack_from(">BHHB", data, position + 4)
            elif marker not in _PLAIN_MARKERS:
                return None
            position += 2 + length
        bits, height, width, channels = frame
        if (
            (bits, channels) == (8, 3)
            and 0 < min(height, width) < shorter_than
            and height * width <= _MOST_PLAIN_PIXELS
        ):
            image = Image.new("RGB", (width, height), None)
            image.frombytes(data, "jpeg", "RGB", "")
            return image
    return None


@cache
def _formats() -> list[str]:
    """Those that this Pillow has. Finding out loads all of its plugins."""
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]
