"""Packs the right-hand side of a product: once if it is constant, and on every run if not."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dataflow_rt.backends.cpu.generators import pairing
from dataflow_rt.backends.cpu.generators.launching import launch, offsets_of
from dataflow_rt.backends.cpu.host import HAS_SEPARATE_ADDERS, LANES, PANEL, round_up
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.layout import PAIRED_PANEL, PAIRED_PITCH
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.lowering.site import Site
from dataflow_rt.scheduler.tensors import Tensor


class Weights(NamedTuple):
    """Packed matrices, and which of the two products they are packed for."""

    packed: Packing | Tensor
    is_paired: bool = False

    @property
    def panel(self) -> int:
        return PAIRED_PANEL if self.is_paired else PANEL

    def work_floats(self, rows: int) -> int:
        """The scratch that the product needs for itself."""
        return (rows + 1) * PAIRED_PITCH if self.is_paired else 0


def pack_constant(
    site: Site,
    source: np.ndarray,
    variant: str,
    shape: tuple[int, int, int],
    as_matrices: Callable[[np.ndarray], np.ndarray],
) -> Weights:
    """`as_matrices` rearranges the source into `shape`: (matrices, depth, columns)."""
    count, depth, columns = shape
    is_paired = HAS_SEPARATE_ADDERS and site.attributes.get("dense_weights", False)
    is_paired &= depth >= pairing.LEAST_DEPTH and columns >= pairing.LEAST_COLUMNS
    size = pairing.paired_size(depth, columns) if is_paired else depth * round_up(columns, LANES)

    def pack(array: np.ndarray) -> np.ndarray:
        matrices = np.require(as_matrices(array).reshape(shape), np.float32, "A")
        packed = np.empty((count, size), np.float32)
        for matrix, target in zip(matrices, packed, strict=True):
            (pairing.pack_paired if is_paired else _pack_plain)(matrix, target)
        return packed

    variant = f"{variant} {shape} {'paired' if is_paired else 'plain'} in panels of {PANEL} by {LANES}"
    return Weights(site.packed(source, variant, 4 * count * size, pack), is_paired)


def _pack_plain(matrix: np.ndarray, target: np.ndarray) -> None:
    pack = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(load_kernel("gemm.pack").address)
    (depth, columns), (depth_bytes, column_bytes) = matrix.shape, matrix.strides
    pack(target.ctypes.data, matrix.ctypes.data, depth, depth_bytes // 4, columns, column_bytes // 4)


def pack_now(site: Site, matrices: Tensor) -> Weights:
    """Pack [..., depth, columns] into an extra tensor."""
    *leading, depth, columns = matrices.shape
    offsets = offsets_of(leading, matrices.strides)
    packed = site.extra((len(offsets), depth, round_up(columns, LANES)))
    launch(
        site,
        load_kernel("gemm.pack_matrices"),
        len(offsets) * round_up(columns, PANEL) // PANEL,
        packed,
        operator="Permute",
        target=packed,
        source=matrices,
        offsets=offsets,
        depth=depth,
        depth_stride=matrices.strides[-2],
        columns=columns,
        column_stride=matrices.strides[-1],
    )
    return Weights(packed)
