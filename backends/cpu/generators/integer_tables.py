"""What the integer kernels read besides tensors: packed weights, scales, limits and paddings."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import ints
from dataflow_rt.backends.cpu.host import BYTE_LANES, SIGNED_DOT, round_up
from dataflow_rt.backends.cpu.native.layout import SCALING_ROWS, Scaling
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.lowering.site import Site
from dataflow_rt.ops.fixed_point import Storage, split_multipliers
from dataflow_rt.ops.windows import Window
from dataflow_rt.scheduler.tensors import Tensor

_INT32_MAX = 2**31 - 1


def unsigned_flip(dtype: np.dtype | None) -> int:
    """What to xor a byte with, or add to its value, to make it unsigned."""
    return 128 * (dtype == np.int8)


def dot_flip(dtype: np.dtype) -> int:
    """What to xor a byte with for the dot product."""
    return unsigned_flip(dtype) ^ 128 * SIGNED_DOT


def storage_table(storage: Storage) -> np.ndarray:
    flip = unsigned_flip(storage.dtype)
    return ints(storage.zero_point + flip, storage.low + flip, storage.high + flip, flip)


def shifts_of(mantissas: np.ndarray | int, exponents: np.ndarray | int) -> np.ndarray:
    """The arguments of `scale_twice`. Beyond the limit, a sum would overflow, and saturates anyway."""
    left = np.maximum(exponents, 0)
    limit = np.where(left, 2**30 >> left, _INT32_MAX)
    return np.array([mantissas, np.maximum(np.negative(exponents), 0), left, limit], np.int64)


@dataclass(frozen=True)
class Weights:
    """The constant weights of a product, with the output channels first.

    Less their zero points they may need nine bits. They are then the sum of several `planes` of int8.
    """

    site: Site
    source: np.ndarray
    zero_points: np.ndarray

    @staticmethod
    def of(site: Site, transposed: bool = False) -> Weights:
        source = site.operand(1).type.contents
        zero_points = site.operand(3).type.contents if site.has_input(3) else np.zeros((), source.dtype)
        return Weights(site, source.T if transposed else source, zero_points.ravel().astype(np.int16))

    @property
    def planes(self) -> int:
        limits = np.iinfo(self.source.dtype)
        highest, lowest = limits.max - int(self.zero_points.min()), limits.min - int(self.zero_points.max())
        return max(math.ceil(highest / 127), math.ceil(lowest / -128))

    def packed(
        self, variant: str, nbytes: int, pack: Callable[[np.ndarray], np.ndarray], *others: np.ndarray
    ) -> Packing:
        """`pack` takes the centred weights. `others` are any more constants that it reads."""
        digest = hashlib.sha256(b"".join(x.tobytes() for x in (self.zero_points, *others))).hexdigest()[:32]
        zero_points = self.zero_points.reshape(-1, *[1] * (self.source.ndim - 1))
        return self.site.packed(
            self.source, f"{variant} {BYTE_LANES} {digest}", nbytes, lambda w: pack(w - zero_points)
        )

    def split(self, centred: np.ndarray) -> np.ndarray:
        planes = []
        for _ in range(self.planes):
            planes.append(centred.clip(-128, 127))
            centred = centred - planes[-1]
        return np.stack(planes).astype(np.int8)


def channel_totals(centred: np.ndarray) -> np.ndarray:
    return centred.sum(axis=tuple(range(1, centred.ndim)), dtype=np.int64)


def scaling_table(weights: Weights, channels: np.ndarray, variant: str) -> tuple[Scaling, Packing]:
    """For a QuantizedConv or QuantizedMatMul, with an entry for each of `channels`."""
    site, count = weights.site, len(weights.source)
    storage, dtype = site.attributes["storage"], site.operand(0).type.dtype
    x_zero, bias, multipliers = (site.operand(index).type.contents for index in (2, 4, 5))
    multipliers = np.broadcast_to(multipliers, count)
    scaling = Scaling[storage.rounding.upper()]
    if scaling == Scaling.TWICE:
        rows = shifts_of(*split_multipliers(multipliers))
        if storage.low >= storage.zero_point and ((rows[1] >= 2) | (rows[0] == 0)).all():
            scaling, rows[1] = Scaling.RECTIFIED, np.maximum(rows[1] - 2, 0)
        elif ((rows[1] >= 1) | (rows[0] == 0)).all():
            scaling, rows[1] = Scaling.SHRINKING, np.maximum(rows[1] - 1, 0)
    else:
        real = np.float32 if scaling == Scaling.EVEN else np.float64
        rows = np.resize(
            multipliers.astype(real).view(np.int32).reshape(count, -1).T, (SCALING_ROWS - 1, count)
        )
    # The kernels multiply the input as it is, and so the bias takes its zero point.
    zero = int(x_zero.item()) + unsigned_flip(dtype) - 128 * SIGNED_DOT

    def pack(centred: np.ndarray) -> np.ndarray:
        return np.vstack([bias - zero * channel_totals(centred), rows])[:, channels].astype(np.int32)

    name = f"{scaling.name} scales {variant} {len(channels)} from {zero}"
    return scaling, weights.packed(name, 4 * SCALING_ROWS * len(channels), pack, bias, rows)


class Staging(NamedTuple):
    """How kernels/integer_windows.py pads an image: each line as `phases` runs of `columns` pixels."""

    height: int
    width: int
    channels: int
    top: int
    left: int
    phases: int
    columns: int
    pitch: int

    @staticmethod
    def of(image: Tensor, window: Window, phases: int) -> Staging:
        _, height, width, channels = image.shape
        columns = math.ceil(window.reach[1] / phases)
        pitch = round_up(columns * channels, BYTE_LANES) + BYTE_LANES
        top, left = window.pads_before
        return Staging(height, width, channels, top, left, phases, columns, pitch)

    def tap_offsets(self, window: Window) -> np.ndarray:
        lines, columns = (
            np.arange(taps) * step for taps, step in zip(window.kernel, window.dilations, strict=True)
        )
        across = columns % self.phases * self.pitch + columns // self.phases * self.channels
        return (lines[:, None] * self.phases * self.pitch + across).ravel()
