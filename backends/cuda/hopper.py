"""Our own product kernel for Hopper, as candidates beside the libraries'.

It applies any activation in registers, where they stop at ReLU, and it fetches its weights while the
kernel before it still runs, which is most of the time of a small product.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from dataflow_rt.backends.cuda.compiling import kernel_source
from dataflow_rt.backends.cuda.expressions import C_TYPES, PTX_TYPES, activation_expression
from dataflow_rt.backends.cuda.launching import Kernel, Lane, blocks_for, card, checked
from dataflow_rt.backends.cuda.problems import Candidate, Product
from dataflow_rt.ops.fused import Activation
from dataflow_rt.ops.windows import Window, extent

TILES = ((64, 32), (64, 64), (128, 64), (128, 128))
# A stage holds this much of the depth, and one instruction takes a quarter of it.
_ROW_BYTES = 128
_MOST_STAGES = 8
# Two blocks, of one kernel or of two, fit a multiprocessor with this much each.
_HALF_OF_SHARED_BYTES = 111 << 10
_ALIGNING_BYTES = 1024


def product_source(
    dtype: np.dtype, is_wide: bool, tile: tuple[int, int], activation: Activation | None
) -> str:
    count, ptx = tile[1] // 2, PTX_TYPES[dtype.name]
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{tile[1]}k{_ROW_BYTES // 4 // dtype.itemsize}.f32.{ptx}.{ptx} "
        f"{{{', '.join(f'%{at}' for at in range(count))}}}, %{count}, %{count + 1}, 1, 1, 1"
        + (";" if ptx == "tf32" else ", 0, 0;")  # Only 16-bit operands can be transposed.
    )
    sums = ", ".join(f'"+f"(sums[{at}])' for at in range(count))
    macros = {"WGMMA(sums, x, w)": f'asm volatile("{instruction}" : {sums} : "l"(x), "l"(w))'}
    return kernel_source(
        "tiles",
        "tensor_cores",
        "hopper_product",
        T=C_TYPES[dtype],
        F="float",
        PTX_TYPE=f'"{ptx}"',
        WIDE=int(is_wide),
        WARPGROUPS=tile[0] // 64,
        TILE_N=tile[1],
        MOST_STAGES=_MOST_STAGES,
        ACTIVATION=activation_expression(activation, "x"),
        **macros,
    )


def products(product: Product) -> list[Candidate]:
    if not _applies(product):
        return []
    image = _image_of(product)
    depth = math.prod(image.window.kernel) * blocks_for(image.shape[-1] * product.dtype.itemsize, _ROW_BYTES)
    return [candidate for tile in TILES for candidate in _with_tile(product, image, depth, tile)]


def _applies(product: Product) -> bool:
    """The limits are those of the copy engine."""
    window = product.window
    is_true_float32 = product.dtype == np.float32 and not product.allows_tf32
    if card().capability != 90 or is_true_float32 or not product.has_constant_weights:
        return False
    reach = [*map(extent, window.kernel, window.dilations), *window.pads_before, *window.pads_after]
    return (
        len(window.kernel) == 2
        and product.group == 1
        and product.x[-1] % 8 == product.filters % 8 == 0
        and max(window.strides) <= 8
        and max(reach) < 128
        and max(product.rows, math.prod(product.x[:-1])) < 1 << 30
    )


@dataclass(frozen=True)
class _Image:
    """The input as the copy engine walks it. Strides count bytes, from the pixel's outward."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    window: Window


def _image_of(product: Product) -> _Image:
    images, height, width, channels = product.x
    pixel = channels * product.dtype.itemsize
    strides, window = (pixel, pixel * width, pixel * width * height), product.window
    if pixel % _ROW_BYTES == 0 or window.dilations[1] > 1 or window.pads_before[1] or window.pads_after[1]:
        return _Image(product.x, strides, window)
    # A line of taps lies together in memory, so it is read as one deeper pixel, and pixels overlap.
    taps = window.kernel[1]
    shape = (images, height, width - taps + 1, channels * taps)
    return _Image(shape, strides, replace(window, kernel=(window.kernel[0], 1)))


def _with_tile(product: Product, image: _Image, depth: int, tile: tuple[int, int]) -> Iterator[Candidate]:
    across = blocks_for(product.filters, tile[1])
    tiles, processors = blocks_for(product.rows, tile[0]) * across, card().multiprocessors
    if tile[0] == 64 and tiles > 8 * processors and tile[1] < product.filters:
        return
    stage_bytes, geometry = sum(tile) * _ROW_BYTES, replace(product, window=image.window).geometry
    for splits in 1, 2, 4, 8:
        if splits > 1 and (tiles * splits > 2 * processors or depth < 2 * splits):
            return
        partial_bytes = (splits - 1) * math.prod(tile) * 4
        is_alone = tiles * splits <= processors and tile[0] > 64
        room = _HALF_OF_SHARED_BYTES * (2 if is_alone else 1) - partial_bytes
        needed = blocks_for(depth, splits) + 1 if tiles <= 2 * processors else _MOST_STAGES
        stages = min(room // stage_bytes, needed, _MOST_STAGES)
        if stages < 2:
            return
        numbers = [tiles, across, product.rows, product.filters, image.shape[-1], depth, stages]
        kernel = Kernel(
            product_source(product.dtype, product.sum_dtype == np.float32, tile, product.activation),
            (min(tiles, 2 * processors), splits),
            (2 * tile[0] + 64, 1),
            [*numbers, product.has_residual, not product.is_matrix_product, *geometry],
            stages * stage_bytes + partial_bytes + _ALIGNING_BYTES,
        )
        yield Candidate(f"Hopper {tile[0]}x{tile[1]}/{splits}", _Launch(kernel, product, image, tile))


@dataclass(frozen=True)
class _Launch:
    kernel: Kernel
    product: Product
    image: _Image
    tile: tuple[int, int]

    def __call__(self, addresses: Sequence[int], lane: Lane) -> None:
        x, w, bias, residual, y, _ = addresses
        product, (tile_m, tile_n) = self.product, self.tile
        rows, filters, size = product.rows, product.filters, product.dtype.itemsize
        tile_k, box_n = _ROW_BYTES // size, min(tile_n, _ROW_BYTES // size)
        # With a wide result, the last two are not used.
        maps = (
            _matrix_map(x, size, rows, product.x[-1], tile_m, tile_k)
            if product.is_matrix_product
            else _unfolding_map(x, size, self.image, tile_m),
            _matrix_map(w, size, filters, math.prod(product.w[1:]), tile_n, tile_k),
            _matrix_map(residual if product.has_residual else y, size, rows, filters, tile_m, box_n),
            _matrix_map(y, size, rows, filters, 16, box_n),
        )
        pointers = (bias * product.has_bias, residual, y)
        self.kernel([*(word for words in maps for word in words), *pointers], lane)


@lru_cache(maxsize=256)
def _matrix_map(
    address: int, size: int, rows: int, columns: int, box_rows: int, box_columns: int
) -> list[int]:
    box = (_words32(box_columns, box_rows), _words32(1, 1))
    sizes = (_words64(columns, rows), _words64(size * columns))
    return _encode(driver.cuTensorMapEncodeTiled, size, (2, address, *sizes, *box), size * box_columns)


@lru_cache(maxsize=64)
def _unfolding_map(address: int, size: int, image: _Image, pixels: int) -> list[int]:
    window = image.window
    lower = [-int(pad) for pad in window.pads_before]
    spans = map(extent, window.kernel, window.dilations)
    upper = [int(pad - span + 1) for pad, span in zip(window.pads_after, spans, strict=True)]
    sizes = (_words64(*image.shape[::-1]), _words64(*image.strides))
    walk = (lower[::-1], upper[::-1], _ROW_BYTES // size, pixels, _words32(1, *window.strides[::-1], 1))
    return _encode(driver.cuTensorMapEncodeIm2col, size, (4, address, *sizes, *walk), _ROW_BYTES)


def _encode(encoder: Any, size: int, description: Sequence[Any], box_bytes: int) -> list[int]:
    """The sixteen words of a tensor map. What lies outside the tensor reads as zeros, and is not written."""
    types = driver.CUtensorMapDataType
    status, encoded = encoder(
        # The copy engine rounds to TF32, where tensor cores would only cut the last bits off.
        types.CU_TENSOR_MAP_DATA_TYPE_UINT16 if size == 2 else types.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        *description,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return list((ctypes.c_int64 * 16).from_address(checked(status, encoded).getPtr()))


def _words64(*numbers: int) -> list[Any]:
    return [driver.cuuint64_t(number) for number in numbers]


def _words32(*numbers: int) -> list[Any]:
    return [driver.cuuint32_t(number) for number in numbers]
