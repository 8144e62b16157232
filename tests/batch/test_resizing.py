"""Resizing gives exactly Pillow's pixels."""

import numpy as np
import pytest
from PIL import Image

from dataflow_rt.batch.encoders.resizing import resize
from dataflow_rt.batch.recipe import INTERPOLATIONS


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_any_sizes_and_boxes(interpolation, channels):
    rng = np.random.default_rng(0)
    for _ in range(150):
        height, width, *size = (2 ** rng.uniform(0, 6.6, 4)).astype(int).tolist()
        pixels = rng.choice(np.uint8([0, 1, 77, 200, 255]), (height, width, 4))
        left, top = rng.uniform(0, 0.3, 2) * (width, height) * rng.integers(2)
        box = (left, top, width - left, height - top)
        actual = np.empty((*size, channels), np.uint8)
        resize(pixels.view(np.int32)[..., 0], box, interpolation, actual)
        # Pass by pass, since some releases of Pillow choose the order.
        way, image = Image.Resampling[interpolation.upper()], Image.fromarray(pixels[..., :3])
        narrowed = image.resize((size[1], height), way, (left, 0, box[2], height))
        expected = narrowed.resize(size[::-1], way, (0, top, size[1], box[3]))
        np.testing.assert_array_equal(actual, np.asarray(expected)[..., :channels])
