"""Packs the right-hand side of a product: once if it is constant, and on every run if not."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import launch, offsets_of
from dataflow_rt.backends.cpu.host import LANES, PANEL, round_up
from dataflow_rt.backends.cpu.native.loader import load_kernel
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.lowering.site import Site
from dataflow_rt.scheduler.tensors import Tensor


def pack_constant(
    site: Site,
    source: np.ndarray,
    variant: str,
    shape: tuple[int, int, int],
    as_matrices: Callable[[np.ndarray], np.ndarray],
) -> Packing:
    """`as_matrices` rearranges the source into `shape`: (matrices, depth, columns)."""
    count, depth, columns = shape

    def pack(array: np.ndarray) -> np.ndarray:
        matrices = np.require(as_matrices(array).reshape(shape), np.float32, "A")
        packed = np.empty((count, depth * round_up(columns, LANES)), np.float32)
        native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(load_kernel("gemm.pack").address)
        for matrix, target in zip(matrices, packed, strict=True):
            native(
                target.ctypes.data,
                matrix.ctypes.data,
                depth,
                matrix.strides[0] // 4,
                columns,
                matrix.strides[1] // 4,
            )
        return packed

    nbytes = 4 * count * depth * round_up(columns, LANES)
    return site.packed(source, f"{variant} {shape} in panels of {PANEL} by {LANES}", nbytes, pack)


def pack_now(site: Site, matrices: Tensor) -> Tensor:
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
    return packed
