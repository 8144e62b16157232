"""Kernel generators for convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dataflow_rt.backends.cuda import float_product, hopper
from dataflow_rt.backends.cuda.compiling import kernel_source
from dataflow_rt.backends.cuda.cublas import Gemm
from dataflow_rt.backends.cuda.epilogue import finishing_pass
from dataflow_rt.backends.cuda.expressions import C_TYPES
from dataflow_rt.backends.cuda.functions import Launched
from dataflow_rt.backends.cuda.launching import Kernel, blocks_for, in_turn, index_type
from dataflow_rt.backends.cuda.memory import LEAST_ALIGNMENT
from dataflow_rt.backends.cuda.pooling import channels_last, is_dense
from dataflow_rt.backends.cuda.problems import Candidate, Matrices, Product
from dataflow_rt.backends.cuda.rewriting import is_stem
from dataflow_rt.backends.cuda.tuning import emit_fastest
from dataflow_rt.backends.cuda.weights import Weights
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.convolution import convolution_window
from dataflow_rt.ops.windows import Window, extent, resolve_window
from dataflow_rt.scheduler.tensors import Tensor, contiguous_strides, merge_axes

# Each of cuDNN's plans loads a kernel, which is most of a first call.
_CUDNN_PLANS = 4
_THREADS = 256


@dataclass(frozen=True)
class Products:
    weights: Weights
    allows_tf32: bool

    def generate_fully_connected(self, site: Site) -> None:
        x, w = site.input(0, fits=is_dense), self._weights(site, (1, 0))
        rows = x.size // x.shape[-1]
        x = _reshaped(x, (1, 1, rows, x.shape[-1]))
        self._emit(site, site.attributes, x, w, resolve_window((1, rows), (1, 1)), None)

    def generate_conv(self, site: Site) -> None:
        """Also for the chain of a cast and a convolution."""
        attributes = (
            site.attributes["steps"][-1].attributes if "steps" in site.attributes else site.attributes
        )
        image, filters = site.operand(0), site.operand(1)
        window = convolution_window(image.type, filters.type, None, **attributes["conv"])
        order = channels_last(image.type.rank)
        if is_stem(filters, attributes["conv"]["group"]):
            x, w, window = self._fold(site, window)
        else:
            x, w = site.input(0, order, is_dense), self._weights(site, order)
        if len(order) == 3:
            x = _reshaped(x, (x.shape[0], 1, *x.shape[1:]))
            window = Window(
                *((first, *rest) for first, rest in zip((1, 1, 1, 0, 0, 1), _fields(window), strict=True))
            )
        self._emit(site, attributes, x, w, window, order)

    def generate_matmul(self, site: Site) -> None:
        a, b = (site.input(index, fits=any_strides) for index in range(2))
        a = a if len(a.shape) > 1 else replace(a, shape=(1, *a.shape), strides=(0, *a.strides))
        b = b if len(b.shape) > 1 else replace(b, shape=(*b.shape, 1), strides=(*b.strides, 0))
        self.emit_matmul(site, a, b, site.output(fits=is_dense))

    def emit_matmul(self, site: Site, a: Tensor, b: Tensor, y: Tensor) -> None:
        """Stacks of matrices of any strides, into a dense result."""
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        (a, left), (b, right) = (_as_matrices(site, x.broadcast_to((*stack, *x.shape[-2:]))) for x in (a, b))
        problem = (y.dtype, self.allows_tf32, left, right)
        emit_fastest(site, problem, lambda: Gemm(*problem).candidates(), [a, b, None, None], y)

    def _weights(self, site: Site, order: Sequence[int]) -> Tensor:
        w = site.operand(1)
        return (
            self.weights.transposed(w.name, w.type.contents, order)
            if w.is_constant
            else site.input(1, order, is_dense)
        )

    def _emit(
        self,
        site: Site,
        attributes: Mapping[str, Any],
        x: Tensor,
        w: Tensor,
        window: Window,
        order: Sequence[int] | None,
    ) -> None:
        bias = site.input(2, fits=is_dense) if site.has_input(2) else None
        residual = site.input(3, order, is_dense) if site.has_input(3) else None
        y = site.output(0, order, is_dense)
        product = Product(
            w.dtype,
            self.allows_tf32,
            x.shape,
            w.shape[0],
            window,
            x.shape[-1] // w.shape[-1],
            bias is not None,
            residual is not None,
            attributes["activation"],
            all(tensor.buffer.constant is not None for tensor in (w, bias) if tensor),
            y.dtype,
        )
        emit_fastest(site, product, partial(candidates_for, product), [x, w, bias, residual], y)

    def _fold(self, site: Site, window: Window) -> tuple[Tensor, Tensor, Window]:
        """Each stride's block of pixels becomes one deep pixel, under a smaller kernel of stride 1."""
        x, filters = site.input(0, fits=any_strides), site.operand(1)
        w = self.weights.arranged(
            filters.name, filters.type.contents, (window.strides, window.dilations), partial(_folded, window)
        )
        sizes = [count + taps - 1 for count, taps in zip(window.output, w.shape[1:3], strict=True)]
        folded = site.extra((x.shape[0], *sizes, w.shape[-1]), w.dtype)
        threads = folded.size // 8
        source = kernel_source(
            "space_to_depth",
            SOURCE=C_TYPES[x.dtype],
            T=C_TYPES[w.dtype],
            Index=index_type(threads + _THREADS),
            CHANNELS=x.shape[1],
            BLOCK_HEIGHT=window.strides[0],
            BLOCK_WIDTH=window.strides[1],
            PACKS=w.shape[-1] // 8,
        )
        numbers = [threads, *x.shape[2:], *sizes, *window.pads_before, *x.strides]
        kernel = Kernel(source, (blocks_for(threads, _THREADS), 1), (_THREADS, 1), numbers)
        site.emit(Launched(kernel), [x], [folded], operator="SpaceToDepth")
        return folded, w, resolve_window(sizes, w.shape[1:3])


def _folded(window: Window, w: np.ndarray) -> np.ndarray:
    (down, across), (filters, channels) = window.strides, w.shape[:2]
    height, width = (int(span) for span in map(extent, window.kernel, window.dilations))
    spread = np.zeros(
        (filters, blocks_for(height, down) * down, blocks_for(width, across) * across, channels), w.dtype
    )
    spread[:, : height : window.dilations[0], : width : window.dilations[1]] = w.transpose(0, 2, 3, 1)
    blocks = spread.reshape(filters, -1, down, spread.shape[2] // across, across * channels).swapaxes(2, 3)
    deep = blocks.reshape(*blocks.shape[:3], -1)
    return np.pad(deep, [(0, 0)] * 3 + [(0, -deep.shape[-1] % 8)])


def candidates_for(product: Product) -> list[Candidate]:
    # First, so that these compile while the libraries start.
    found = hopper.products(product) + float_product.products(product)
    fused = product if product.has_relu else replace(product, activation=None)
    bare = product.bare
    library = _finished(_from_library(fused), fused, product)
    # Depthwise convolutions have quick kernels only without an epilogue.
    if fused != bare and (not library or product.group > 1):
        library += _finished(_from_library(bare), bare, product)
    return library + found or _finished(_from_library(bare, last_resort=True), bare, product)


def _from_library(product: Product, last_resort: bool = False) -> list[Candidate]:
    if product.is_matrix_product and not last_resort:
        depth = product.x[-1]
        x, w = Matrices(product.rows, depth, depth, 1), Matrices(depth, product.filters, 1, depth)
        w = w if depth > 1 else Matrices(1, product.filters, product.filters, 1)
        epilogue = (product.has_bias, product.has_residual, product.has_relu)
        return Gemm(product.dtype, product.allows_tf32, x, w, *epilogue, product.sum_dtype).candidates()
    from dataflow_rt.backends.cuda.cudnn_graphs import convolutions

    return convolutions(product, _CUDNN_PLANS, last_resort)


def _finished(candidates: Sequence[Candidate], done: Product, wanted: Product) -> list[Candidate]:
    """Each followed by a pass over the result that applies what it leaves out."""
    if done == wanted or not candidates:
        return list(candidates)
    epilogue = finishing_pass(done, wanted)
    return [c._replace(name=f"{c.name} and a pass", launch=in_turn(c.launch, epilogue)) for c in candidates]


def _as_matrices(site: Site, x: Tensor) -> tuple[Tensor, Matrices]:
    """The tensor as it lies if cuBLAS can walk it, or else a dense copy."""
    (rows, columns), (row_stride, column_stride) = x.shape[-2:], x.strides[-2:]
    counts, (steps,) = merge_axes(x.shape[:-2], x.strides[:-2])
    by_rows, by_columns = (
        column_stride == 1 and row_stride >= columns,
        row_stride == 1 and column_stride >= max(rows, 2),
    )
    is_aligned = not x.offset * x.dtype.itemsize % LEAST_ALIGNMENT
    if len(counts) > 1 or min(steps, default=0) < 0 or not (by_rows or by_columns) or not is_aligned:
        dense = site.extra(x.shape, x.dtype)
        site.permute(x, dense)
        return _as_matrices(site, dense)
    return x, Matrices(rows, columns, row_stride, column_stride, math.prod(counts), sum(steps))


def _reshaped(dense: Tensor, shape: Sequence[int]) -> Tensor:
    return replace(dense, shape=tuple(shape), strides=contiguous_strides(shape))


def _fields(window: Window) -> tuple[Any, ...]:
    return (
        window.kernel,
        window.strides,
        window.dilations,
        window.pads_before,
        window.pads_after,
        window.output,
    )
