"""Fourier transforms and mel filters. A signal's last axis holds a real part, or both parts."""

from __future__ import annotations

from operator import index
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Undecided, differ, is_nonnegative, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, integer_dtype, promoting
from dataflow_rt.ops.parameters import read_scalar, unknown_shape, with_size
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, leading_axis, normalize_axis, require_rank, require_shape
from dataflow_rt.ops.windows import Sizes, patches, resolve_window


def _positive(tensor: TensorType, name: str) -> Any:
    try:
        value = read_scalar(tensor, name)
    except Undecided:
        return unknown()
    if is_nonnegative(-value):
        raise ValueError(f"{name} must be positive, and is {value}")
    return value


def _check_parts(x: TensorType, *allowed: int) -> None:
    if len(x.shape) < 2 or all(differ(x.shape[-1], parts) for parts in allowed):
        raise ValueError(
            f"the signal needs a last axis of size {' or '.join(map(str, allowed))} after its own"
        )


def _as_numbers(xp: Namespace, x: Array) -> Array:
    if x.shape[-1] == 1:
        return x[..., 0]
    return xp.ascontiguousarray(x).view(np.result_type(x.dtype, np.complex64))[..., 0]


def _as_parts(xp: Namespace, spectrum: Array) -> Array:
    return xp.ascontiguousarray(spectrum).view(spectrum.real.dtype).reshape(*spectrum.shape, 2)


def _dft_axis(x: TensorType, axis: TensorType | None) -> int:
    rank = len(x.shape)
    along = normalize_axis(-2 if axis is None else index(read_scalar(axis, "axis")), rank)
    if along == rank - 1:
        raise ValueError("the last axis holds real and imaginary parts, and cannot be transformed")
    return along


def _dft_length(size: Dim, length: TensorType | None, to_real: int) -> Dim:
    return _positive(length, "dft_length") if length is not None else 2 * (size - 1) if to_real else size


def _dft_shape(
    x: TensorType,
    length: TensorType | None = None,
    axis: TensorType | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Shape:
    _check_parts(x, *((2,) if onesided and inverse else (1,) if onesided else (1, 2)))
    parts = 1 if onesided and inverse else 2
    try:
        along = _dft_axis(x, axis)
    except Undecided:
        return (*unknown_shape(x.rank - 1), parts)
    count = _dft_length(x.shape[along], length, onesided and inverse)
    if is_nonnegative(-count):
        raise ValueError("the signal is too short to transform")
    return (*with_size(x.shape[:-1], along, count // 2 + 1 if onesided and not inverse else count), parts)


def _dft_dtype(
    x: TensorType, length: TensorType | None = None, axis: TensorType | None = None
) -> np.dtype | None:
    integer_dtype(length)
    integer_dtype(axis)
    return float_dtype(x)


def _dft_rows(
    axes: BatchAxes, x: TensorType, length: TensorType | None = None, axis: TensorType | None = None
) -> bool:
    return axes[0] not in (None, _dft_axis(x, axis), x.rank - 1) and all(other is None for other in axes[1:])


@operator("DFT", shape=_dft_shape, dtype=_dft_dtype, rows=_dft_rows, flops=lambda *_: 32)
@promoting
def dft(
    xp: Namespace, x: Array, length: Array = None, axis: Array = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    _dft_shape(x, length, axis, inverse=inverse, onesided=onesided)
    along = _dft_axis(x, axis)
    count = _dft_length(x.shape[along], length, onesided and inverse)
    if onesided and inverse:
        return xp.fft.irfft(_as_numbers(xp, x), count, along)[..., None]
    transform = xp.fft.ifft if inverse else xp.fft.rfft if onesided else xp.fft.fft
    return _as_parts(xp, transform(_as_numbers(xp, x), count, along))


def _stft_shape(
    x: TensorType,
    step: TensorType,
    window: TensorType | None = None,
    length: TensorType | None = None,
    *,
    onesided: int,
) -> Sizes:
    require_rank("the signal", x, 3)
    _check_parts(x, *((1,) if onesided else (1, 2)))
    size = _frame_length(x, window, length)
    require_shape("the window", window, (size,))
    if is_nonnegative(size - x.shape[1] - 1) or size == 0:
        raise ValueError(f"frames of {size} samples do not fit a signal of {x.shape[1]}")
    frames = (x.shape[1] - size) // _positive(step, "frame_step") + 1
    return x.shape[0], frames, size // 2 + 1 if onesided else size, 2


def _frame_length(x: TensorType, window: TensorType | None, length: TensorType | None) -> Dim:
    return (
        _positive(length, "frame_length")
        if length is not None
        else x.shape[1]
        if window is None
        else window.size
    )


def _stft_dtype(
    x: TensorType, step: TensorType, window: TensorType | None = None, length: TensorType | None = None
) -> np.dtype | None:
    integer_dtype(step)
    integer_dtype(length)
    return float_dtype(x, window)


@operator("STFT", shape=_stft_shape, dtype=_stft_dtype, rows=leading_axis, flops=lambda *_: 32)
@promoting
def stft(
    xp: Namespace, x: Array, step: Array, window: Array = None, length: Array = None, *, onesided: int = 1
) -> Array:
    _stft_shape(x, step, window, length, onesided=onesided)
    sliding = resolve_window(x.shape[1:2], (_frame_length(x, window, length),), strides=(step.item(),))
    frames = patches(xp, _as_numbers(xp, x), sliding).swapaxes(1, 2)
    transform = xp.fft.rfft if onesided else xp.fft.fft
    return _as_parts(xp, transform(frames if window is None else frames * xp.asarray(window)))


def _mel_shape(bands: TensorType, length: TensorType, *_: TensorType) -> Shape:
    return _positive(length, "dft_length") // 2 + 1, _positive(bands, "num_mel_bins")


def _mel_dtype(
    bands: TensorType, length: TensorType, *_: TensorType, output_datatype: np.dtype | None
) -> np.dtype:
    integer_dtype(bands)
    integer_dtype(length)
    return np.dtype(np.float32 if output_datatype is None else output_datatype)


@operator("MelWeightMatrix", shape=_mel_shape, dtype=_mel_dtype)
def mel_weight_matrix(
    xp: Namespace,
    bands: Array,
    length: Array,
    sample_rate: Array,
    lower_hertz: Array,
    upper_hertz: Array,
    *,
    output_datatype: np.dtype | None = None,
) -> Array:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole bins."""
    bins, count = map(index, _mel_shape(bands, length))
    rate, lower, upper = _positive(sample_rate, "sample_rate"), lower_hertz.item(), upper_hertz.item()
    if not 0 <= lower <= upper or (length.item() + 1) * upper // rate > bins:
        raise ValueError(
            f"the band edges {lower} and {upper} must rise from 0 to half the sample rate, {rate}"
        )
    hertz = 700 * np.expm1(
        np.linspace(np.log1p(lower / 700), np.log1p(upper / 700), count + 2, endpoint=False)
    )
    corners = (length.item() + 1) * hertz // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    distance = np.arange(bins)[:, None] - peak
    weights = 1 - np.abs(distance) / np.maximum(np.where(distance < 0, peak - left, right - peak), 1)
    return xp.asarray(weights.clip(0).astype(_mel_dtype(bands, length, output_datatype=output_datatype)))
