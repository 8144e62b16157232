"""The last step for images, which runs where the model does, so that only bytes travel to a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow_rt.batch.forward import quantize
from dataflow_rt.batch.layout import Slot
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.errors import Error
from dataflow_rt.ir.types import Array

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Scaling:
    """From bytes with the channels last to the model's own layout and values."""

    slot: Slot
    channels_last: bool
    factor: tuple[float, ...]
    offset: tuple[float, ...]

    @staticmethod
    def of(recipe: Recipe, slot: Slot, channels: int, channels_last: bool) -> Scaling:
        integers = slot.dtype is not None and slot.dtype.kind in "iu"
        mean, std = recipe.mean, recipe.std
        if not mean and not std:
            if integers:
                return Scaling(slot, channels_last, (), ())
            if channels_last or channels != 3:
                raise Error(
                    f"say how input {slot} wants its pixels: --mean 0 --std 1 gives 0..1, --mean 0.5 "
                    "--std 0.5 gives -1..1, and --mean 0 --std 0.00392157 gives 0..255"
                )
            mean, std = IMAGENET_MEAN, IMAGENET_STD
        elif integers and not slot.operand.quantization:
            raise Error(f"input {slot} takes pixels as they are; leave out --mean and --std")
        if not {len(mean), len(std)} <= {1, channels}:
            raise Error(f"--mean and --std go together, each with one value or {channels}")
        factor, offset = np.broadcast_arrays(1 / (255 * np.array(std)), -np.array(mean) / std)
        return Scaling(slot, channels_last, tuple(factor), tuple(offset))

    def __call__(self, xp: Any, pixels: Array) -> Array:
        if not self.channels_last:
            pixels = pixels.transpose(0, 3, 1, 2)
        dtype = self.slot.dtype or np.dtype(np.float32)
        if not self.factor:  # Quantised models spread the pixels over the whole range of their type.
            return (pixels ^ np.uint8(0x80)).view(np.int8) if dtype == np.int8 else pixels.astype(dtype)
        shape = (-1,) if self.channels_last else (-1, 1, 1)
        real = pixels.astype(np.float32, order="C")
        real *= xp.asarray(self.factor, np.float32).reshape(shape)
        real += xp.asarray(self.offset, np.float32).reshape(shape)
        return quantize(xp, self.slot, real) if dtype.kind in "iu" else real.astype(dtype, copy=False)
