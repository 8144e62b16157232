"""Matrix products and convolutions of quantised tensors.

BLAS has no integer kernels, but floats sum integers exactly while every partial sum stays small enough.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, differ
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.convolution import conv_flops, convolution_window, convolve, per_channel
from dataflow_rt.ops.elements import float_dtype, is_float, is_integer, promote
from dataflow_rt.ops.matmul import (
    exact_float,
    magnitude,
    matmul_flops,
    matmul_rows,
    matmul_shape,
    matrix_product,
)
from dataflow_rt.ops.parameters import with_size
from dataflow_rt.ops.quantization import is_single, saturated
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, common_dtype, leading_axis, require_broadcast
from dataflow_rt.ops.windows import Window


def _check_bytes(
    values: TensorType, zero_point: TensorType | None, allow_floats: bool = False
) -> np.dtype | None:
    dtype = common_dtype(values, zero_point)
    if dtype is not None and (
        dtype.itemsize != 1 or not (is_integer(dtype) or (allow_floats and is_float(dtype)))
    ):
        raise ValueError(f"it needs int8 or uint8, and has {dtype}")
    return dtype


def _integer_dtype(
    a: TensorType, b: TensorType, a_zero: TensorType | None = None, b_zero: TensorType | None = None
) -> type:
    _check_bytes(a, a_zero)
    _check_bytes(b, b_zero)
    return np.int32


def _requantized_dtype(*inputs: TensorType, allow_floats: bool = False) -> np.dtype | None:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, *bias = inputs
    _check_bytes(a, a_zero, allow_floats)
    _check_bytes(b, b_zero, allow_floats)
    float_dtype(a_scale, b_scale, y_scale)
    if bias and bias[0].dtype is not None and bias[0].dtype != np.int32:
        raise ValueError(f"the bias must be int32, and is {bias[0].dtype}")
    return _check_bytes(y_zero, None, allow_floats)


def _check_vectors(name: str, length: Dim, *parameters: TensorType | None) -> None:
    for parameter in parameters:
        if parameter is not None and (
            len(parameter.shape) > 1 or (differ(parameter.size, 1) and differ(parameter.size, length))
        ):
            counts = "one number" if length == 1 else f"one number or {length}"
            raise ValueError(
                f"a scale or zero point of {name} must be {counts}, and has shape {parameter.shape}"
            )


def _centred(xp: Namespace, values: Array, zero_point: Array) -> Array:
    values = values.astype(np.float32)
    if zero_point is not None:
        values -= xp.asarray(zero_point).astype(np.float32)
    return values


def _summable(xp: Namespace, x: Array, weights: Array, summed: int | tuple[int, ...]) -> tuple[Array, Array]:
    """Both operands in a type that is exact for any order of summation."""
    dtype = exact_float(magnitude(x) * magnitude(xp.abs(weights).sum(axis=summed))) or np.float64
    return x.astype(dtype, copy=False), weights.astype(dtype, copy=False)


def _as_int32(sums: Array) -> Array:
    # Sums wrap around, as a 32-bit accumulator's would.
    return (sums if sums.dtype == np.float32 else sums.astype(np.int64)).astype(np.int32)


def _requantize(
    xp: Namespace, sums: Array, a_scale: Array, b_scale: Array, y_scale: Array, y_zero: Array
) -> Array:
    a_scale, b_scale, y_scale = (promote(xp.asarray(scale)) for scale in (a_scale, b_scale, y_scale))
    scaled = sums.astype(np.float32, copy=False)
    scaled *= a_scale * b_scale / y_scale.reshape(())
    return saturated(xp, scaled, xp.asarray(y_zero).astype(np.float32).reshape(()), y_zero.dtype)


def _check_matrix_parameters(
    name: str, matrix: TensorType, summed: int, *parameters: TensorType | None
) -> None:
    """Each must be constant along the summed axis: -1 for the first matrix, and -2 for the second."""
    for parameter in parameters:
        if parameter is not None and len(parameter.shape) > 1 and len(matrix.shape) > 1:
            require_broadcast(
                f"a scale or zero point of {name}", parameter, with_size(matrix.shape, summed, 1)
            )
        else:
            _check_vectors(name, matrix.shape[-3 - summed] if len(matrix.shape) > 1 else 1, parameter)


def _per_row(parameter: Array) -> Array:
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(() if parameter.size == 1 else (parameter.size, 1))


def _matrix_sums(xp: Namespace, a: Array, b: Array, a_zero: Array, b_zero: Array) -> Array:
    """The product of the centred operands, with a vector kept as a matrix so that scales broadcast."""
    integers = is_integer(a.dtype) and is_integer(b.dtype)
    a = _centred(xp, a[None] if a.ndim == 1 else a, _per_row(a_zero))
    b = _centred(xp, b[:, None] if b.ndim == 1 else b, b_zero)
    return matrix_product(xp, *(_summable(xp, a, b, -2) if integers else (a, b)))


def _matmul_shape(
    a: TensorType, b: TensorType, a_zero: TensorType | None = None, b_zero: TensorType | None = None
) -> Shape:
    shape = matmul_shape(a, b)
    _check_matrix_parameters("A", a, -1, a_zero)
    _check_matrix_parameters("B", b, -2, b_zero)
    return shape


def _matmul_rows(axes: BatchAxes, a: TensorType, b: TensorType, *parameters: TensorType | None) -> bool:
    if any(axis is not None for axis in axes[2:]) or not matmul_rows(axes[:2], a, b):
        return False
    # The parameters alternate between the matrices. Those of one that carries the batch must not vary.
    return all(
        p is None or axes[index % 2] is None or is_single(p) for index, p in enumerate(parameters)
    ) and all(p is None or p.rank < 3 for p in parameters)


@operator("MatMulInteger", shape=_matmul_shape, dtype=_integer_dtype, rows=_matmul_rows, flops=matmul_flops)
def matmul_integer(xp: Namespace, a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Array:
    shape = _matmul_shape(a, b, a_zero, b_zero)
    return _as_int32(_matrix_sums(xp, a, b, a_zero, b_zero)).reshape(shape)


def _qlinear_matmul_shape(*inputs: TensorType) -> Shape:
    a, a_scale, a_zero, b, b_scale, b_zero, *of_output = inputs
    _check_vectors("the output", 1, *of_output)
    _matmul_shape(a, b, a_scale, b_scale)
    return _matmul_shape(a, b, a_zero, b_zero)


def _qlinear_matmul_rows(axes: BatchAxes, *inputs: TensorType) -> bool:
    order = (0, 3, 1, 4, 2, 5, 6, 7)
    return _matmul_rows([axes[index] for index in order], *(inputs[index] for index in order))


@operator(
    "QLinearMatMul",
    shape=_qlinear_matmul_shape,
    dtype=lambda *inputs: _requantized_dtype(*inputs, allow_floats=True),
    rows=_qlinear_matmul_rows,
    flops=matmul_flops,
)
def qlinear_matmul(
    xp: Namespace,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    shape = _qlinear_matmul_shape(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero)
    sums = _matrix_sums(xp, a, b, a_zero, b_zero)
    return _requantize(xp, sums, _per_row(a_scale), b_scale, y_scale, y_zero).reshape(shape)


def _convolution_sums(
    xp: Namespace, x: Array, w: Array, x_zero: Array, w_zero: Array, window: Window, group: int
) -> Array:
    _check_vectors("the input", 1, x_zero)
    _check_vectors("the weights", len(w), w_zero)
    w = _centred(xp, w, None if w_zero is None else per_channel(w_zero, w.ndim + 1))
    # Once centred, padding with zeros is padding with the zero point.
    return convolve(xp, *_summable(xp, _centred(xp, x, x_zero), w, tuple(range(1, w.ndim))), window, group)


def _conv_shape(
    *inputs: TensorType,
    auto_pad: str,
    dilations: Sequence[int] | None,
    group: int,
    kernel_shape: Sequence[int] | None,
    pads: Sequence[int] | None,
    strides: Sequence[int] | None,
) -> Shape:
    """For ConvInteger, which has at most four inputs, and QLinearConv, which has at least eight."""
    if len(inputs) <= 4:
        x, w, bias, singles, per_filter = inputs[0], inputs[1], None, inputs[2:3], inputs[3:]
    else:
        x, w, bias = inputs[0], inputs[3], inputs[8] if len(inputs) > 8 else None
        singles, per_filter = inputs[1:3] + inputs[6:8], inputs[4:6]
    window = convolution_window(x, w, bias, auto_pad, dilations, group, kernel_shape, pads, strides)
    _check_vectors("the input or output", 1, *singles)
    _check_vectors("the weights", w.shape[0], *per_filter)
    return (x.shape[0], w.shape[0], *window.output)


@operator("ConvInteger", shape=_conv_shape, dtype=_integer_dtype, rows=leading_axis, flops=conv_flops)
def conv_integer(
    xp: Namespace,
    x: Array,
    w: Array,
    x_zero: Array = None,
    w_zero: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = convolution_window(x, w, None, auto_pad, dilations, group, kernel_shape, pads, strides)
    return _as_int32(_convolution_sums(xp, x, w, x_zero, w_zero, window, group))


@operator(
    "QLinearConv",
    shape=_conv_shape,
    dtype=_requantized_dtype,
    rows=leading_axis,
    flops=lambda *inputs: conv_flops(inputs[0], inputs[3]),
)
def qlinear_conv(
    xp: Namespace,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window = convolution_window(x, w, bias, auto_pad, dilations, group, kernel_shape, pads, strides)
    sums = _convolution_sums(xp, x, w, x_zero, w_zero, window, group)
    if bias is not None:
        sums = _as_int32(sums)
        sums += per_channel(xp.asarray(bias), x.ndim)
    return _requantize(xp, sums, x_scale.reshape(()), per_channel(w_scale, x.ndim), y_scale, y_zero)
