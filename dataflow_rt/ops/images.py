"""Image decoding."""

from __future__ import annotations

import io

import numpy as np

from dataflow_rt.extras import require
from dataflow_rt.ir.dims import Shape, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import require_choice, require_rank

# Only the standard's formats: some of Pillow's others run external programs on the data.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


def _shape(stream: TensorType, *, pixel_format: str) -> Shape:
    require_rank("the encoded stream", stream, 1)
    return unknown(), unknown(), _CHANNELS[pixel_format]


def _dtype(stream: TensorType, *, pixel_format: str) -> type:
    require_choice("pixel_format", pixel_format, *_CHANNELS)
    if stream.dtype is not None and stream.dtype != np.uint8:
        raise ValueError(f"the encoded stream must be uint8, and is {stream.dtype}")
    return np.uint8


@operator("ImageDecoder", shape=_shape, dtype=_dtype)
def image_decoder(xp: Namespace, stream: Array, *, pixel_format: str = "RGB") -> Array:
    """As the standard asks, a stream that cannot be decoded gives an empty image."""
    require("ImageDecoder", "PIL")
    from PIL import Image

    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
            # Pillow would clip 16-bit grey to 255, not scale it.
            deep = image.mode.startswith("I")
            source = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)) if deep else image
            pixels = np.asarray(source.convert("L" if pixel_format == "Grayscale" else "RGB"))
    except Image.DecompressionBombError as cause:
        raise ValueError(f"the image is too large to decode: {cause}") from cause
    except (OSError, SyntaxError, ValueError, EOFError):
        return xp.empty((0, 0, _CHANNELS[pixel_format]), np.uint8)
    return xp.asarray(pixels[..., ::-1] if pixel_format == "BGR" else np.atleast_3d(pixels))
