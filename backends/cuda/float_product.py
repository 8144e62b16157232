"""Our own product kernel for true float32, as candidates beside the libraries'.

cuDNN's float32 kernels for channels-last images reach a third of the card's peak, and neither library
applies an activation but ReLU.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dataflow_rt.backends.cuda.compiling import kernel_source
from dataflow_rt.backends.cuda.epilogue import finishing_pass
from dataflow_rt.backends.cuda.expressions import activation_expression
from dataflow_rt.backends.cuda.launching import Kernel, Lane, blocks_for, card, in_turn
from dataflow_rt.backends.cuda.problems import MOST_WORKSPACE_BYTES, Candidate, Product

TILES = ((128, 64), (64, 64))
_TILE_K, _STAGES = 16, 3
_SUMS_PER_THREAD = 64
# Where tiles are few, blocks share the depth of each, until a multiprocessor has this many threads.
_BUSY_THREADS = 384
_SPLITS = (16, 8, 4, 2)
# cuBLASLt is as quick on a deeper matrix product, and often sums it in parts, which rounds less.
_DEEPEST_WHOLE_SUM = 256


def products(product: Product) -> list[Candidate]:
    applies = (
        product.dtype == np.float32
        and not product.allows_tf32
        and card().capability >= 80
        and len(product.window.kernel) == 2
        and product.group == 1
        and product.x[-1] % 4 == product.filters % 4 == 0
        and max(map(math.prod, (product.x, product.w, product.y))) < 1 << 30
    )
    return [candidate for tile in TILES for candidate in _with_tile(product, tile)] if applies else []


def product_source(tile: tuple[int, int], activation: str) -> str:
    sizes = {"TILE_M": tile[0], "TILE_N": tile[1], "TILE_K": _TILE_K, "STAGES": _STAGES}
    return kernel_source("tiles", "float_product", F="float", ACTIVATION=activation, **sizes)


def _with_tile(product: Product, tile: tuple[int, int]) -> list[Candidate]:
    across, threads = blocks_for(product.filters, tile[1]), math.prod(tile) // _SUMS_PER_THREAD
    tiles, depth = blocks_for(product.rows, tile[0]) * across, math.prod(product.w[1:])
    result_bytes = 4 * product.rows * product.filters
    most_splits = min(
        _BUSY_THREADS * card().multiprocessors // (tiles * threads),
        depth // (2 * _TILE_K),
        MOST_WORKSPACE_BYTES // result_bytes,
    )
    splits = next((count for count in _SPLITS if count <= most_splits), 1)
    if splits == 1 and product.is_matrix_product and depth > _DEEPEST_WHOLE_SUM:
        return []
    done = product if splits == 1 else product.bare
    kernel = Kernel(
        product_source(tile, activation_expression(done.activation, "x")),
        (tiles * splits, 1),
        (threads, 1),
        [product.rows, product.filters, *product.x[1:], depth, across, splits, *product.geometry],
        _STAGES * sum(tile) * (_TILE_K + 4) * 4,
    )

    def launch(addresses: Sequence[int], lane: Lane) -> None:
        x, w, bias, residual, y, workspace = addresses
        kernel(
            [x, w, bias * done.has_bias, residual * done.has_residual, y if splits == 1 else workspace], lane
        )

    name = f"float32 {tile[0]}x{tile[1]}/{splits}"
    if splits == 1:
        return [Candidate(name, launch)]
    return [Candidate(name, in_turn(launch, finishing_pass(done, product, splits)), splits * result_bytes)]
