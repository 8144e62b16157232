"""Kernel generators for convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dataflow_rt.backends.cuda.candidates import candidates_for
from dataflow_rt.backends.cuda.cublas import Gemm
from dataflow_rt.backends.cuda.memory import LEAST_ALIGNMENT, is_dense
from dataflow_rt.backends.cuda.problems import Matrices, Product
from dataflow_rt.backends.cuda.rewriting import is_stem
from dataflow_rt.backends.cuda.stem import fold_stem
from dataflow_rt.backends.cuda.tuning import emit_fastest
from dataflow_rt.backends.cuda.weights import Weights
from dataflow_rt.lowering.site import Site, any_strides, channels_last
from dataflow_rt.ops.convolution import convolution_window
from dataflow_rt.ops.windows import Window, resolve_window
from dataflow_rt.scheduler.tensors import Tensor, contiguous_strides, merge_axes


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
            x, w, window = fold_stem(self.weights, site, window)
        else:
            x, w = site.input(0, order, is_dense), self._weights(site, order)
        if len(order) == 3:
            x = _reshaped(x, (x.shape[0], 1, *x.shape[1:]))
            window = Window(
                *((first, *rest) for first, rest in zip((1, 1, 1, 0, 0, 1), astuple(window), strict=True))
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
