"""Products as the libraries and our own kernel see them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dataflow_rt.backends.cuda.launching import Launch
from dataflow_rt.ops.fused import Activation
from dataflow_rt.ops.windows import Window

# The addresses that every product's launch takes. One that is absent is any address.
X, W, BIAS, RESIDUAL, Y, WORKSPACE = range(6)
MOST_WORKSPACE_BYTES = 32 << 20


class Candidate(NamedTuple):
    """One way to compute something."""

    name: str
    launch: Launch
    workspace_bytes: int = 0


@dataclass(frozen=True)
class Product:
    """activation(x * w + bias + residual) on dense channels-last tensors. A matrix is one line of pixels."""

    dtype: np.dtype
    allows_tf32: bool
    x: tuple[int, ...]
    filters: int
    window: Window
    group: int
    has_bias: bool
    has_residual: bool
    activation: Activation | None
    has_constant_weights: bool
    sum_dtype: np.dtype
    """That of the bias, the residual and the result."""

    @property
    def w(self) -> tuple[int, ...]:
        return (self.filters, *self.window.kernel, self.x[-1] // self.group)

    @property
    def y(self) -> tuple[int, ...]:
        return (self.x[0], *self.window.output, self.filters)

    @property
    def rows(self) -> int:
        return math.prod(self.y[:-1])

    @property
    def is_matrix_product(self) -> bool:
        window = self.window
        is_pointwise = {*window.kernel, *window.strides, self.group} == {1}
        return is_pointwise and not any((*window.pads_before, *window.pads_after))

    @property
    def bare(self) -> Product:
        return replace(self, has_bias=False, has_residual=False, activation=None)

    @property
    def geometry(self) -> list[int]:
        """The window, as kernels' `Axis` structures."""
        window = self.window
        axes = (window.output, window.kernel, window.strides, window.dilations, window.pads_before)
        return [int(number) for axis in zip(*axes, strict=True) for number in axis]

    @property
    def has_relu(self) -> bool:
        return self.activation is not None and self.activation.operator == "Relu"


class Matrices(NamedTuple):
    """A stack of matrices, by strides in elements. The stride of the rows or of the columns is 1."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    stack: int = 1
    matrix_stride: int = 0
