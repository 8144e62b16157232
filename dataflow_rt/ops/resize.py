"""Resize. Every mode is separable, so each axis is resampled in turn from a small table of taps."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Sym, Undecided, is_nonnegative, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import integer_dtype, is_float, is_integer, is_number, promote
from dataflow_rt.ops.interpolation import filter_taps
from dataflow_rt.ops.parameters import distinct_axes, read_dims, read_sizes
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, require_choice, require_shape
from dataflow_rt.ops.working import CACHED_BLOCK, blocks

CROP = "tf_crop_and_resize"
# The last of these was dropped at opset 13, and has no equal among the others.
_TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *(CROP, "tf_half_pixel_for_nn"),
)
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """How one axis changes. `scale` is None where it is just the ratio of the sizes."""

    index: int
    size: Any
    new_size: Any
    scale: float | None = None


def _scaled(size: Dim, scale: Any) -> Dim:
    if not 0 < scale < math.inf:
        raise ValueError(f"scales must be positive, and one is {scale}")
    ratio = Fraction(scale)
    if ratio.denominator <= 256:
        return size * ratio.numerator // ratio.denominator
    # In float32, as the scale is stored: 0.7 of 10 is 7, though the stored 0.7 is a little less.
    return unknown() if isinstance(size, Sym) else int(np.float32(size) * np.float32(scale))


def _resized_axes(
    x: TensorType,
    scales: TensorType | None,
    sizes: TensorType | None,
    axes: Sequence[int] | None,
    policy: str,
) -> list[_Axis]:
    """The axes that the operands name, for types or arrays."""
    axes = distinct_axes(axes or range(len(x.shape)), len(x.shape))
    old = [x.shape[axis] for axis in axes]
    # Older exporters pass an empty tensor for the one that is not used.
    scales, sizes = (None if given is None or given.size == 0 else given for given in (scales, sizes))
    require_shape("scales", scales, (len(axes),))
    require_shape("sizes", sizes, (len(axes),))
    factors: Sequence[Any] = [None] * len(axes)
    if scales is not None and sizes is None:
        try:
            factors = read_dims(scales)
            new = [_scaled(size, factor) for size, factor in zip(old, factors, strict=True)]
        except Undecided:
            new = [unknown() for _ in axes]
    elif sizes is not None and scales is None:
        new = read_sizes(sizes)
        if policy != "stretch" and any(isinstance(size, Sym) for size in old + new):
            new = [unknown() for _ in axes]
        elif policy != "stretch":
            ratios = (Fraction(int(wanted), int(size)) for wanted, size in zip(new, old, strict=True))
            ratio = min(ratios) if policy == "not_larger" else max(ratios)
            new, factors = (
                [int(ratio * int(size) + Fraction(1, 2)) for size in old],
                [float(ratio)] * len(old),
            )
    else:
        raise ValueError("it needs either scales or sizes, and not both")
    if any(size == 0 and is_nonnegative(wanted - 1) for size, wanted in zip(old, new, strict=True)):
        raise ValueError(f"an empty input cannot be resized to {tuple(new)}")
    return list(map(_Axis, axes, old, new, factors))


def _shape(
    x: TensorType,
    roi: TensorType | None = None,
    scales: TensorType | None = None,
    sizes: TensorType | None = None,
    *,
    axes: Sequence[int] | None,
    coordinate_transformation_mode: str,
    keep_aspect_ratio_policy: str,
) -> Shape:
    resized = _resized_axes(x, scales, sizes, axes, keep_aspect_ratio_policy)
    if coordinate_transformation_mode == CROP:
        require_shape("roi", roi, (2 * len(resized),))
    return _new_shape(x.shape, resized)


def _new_shape(shape: Shape, resized: list[_Axis]) -> tuple[Any, ...]:
    changes = {axis.index: axis.new_size for axis in resized}
    return tuple(changes.get(index, size) for index, size in enumerate(shape))


def _dtype(
    x: TensorType,
    roi: TensorType | None = None,
    scales: TensorType | None = None,
    sizes: TensorType | None = None,
    *,
    coordinate_transformation_mode: str,
    keep_aspect_ratio_policy: str,
    mode: str,
    nearest_mode: str,
) -> np.dtype | None:
    require_choice("mode", mode, "nearest", "linear", "cubic")
    require_choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    require_choice("coordinate_transformation_mode", coordinate_transformation_mode, *_TRANSFORMATIONS)
    require_choice(
        "keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch", "not_larger", "not_smaller"
    )
    if coordinate_transformation_mode == CROP and roi is None:
        raise ValueError(f"{CROP} needs a roi")
    if mode != "nearest" and x.dtype is not None and not is_number(x.dtype):
        raise ValueError(f"{x.dtype} can only be resized in nearest mode")
    integer_dtype(sizes)
    return x.dtype


def _rows(
    batch: BatchAxes,
    x: TensorType,
    roi: TensorType | None = None,
    scales: TensorType | None = None,
    sizes: TensorType | None = None,
    *,
    axes: Sequence[int] | None,
    coordinate_transformation_mode: str,
    keep_aspect_ratio_policy: str,
) -> bool:
    if batch[0] is None or any(axis is not None for axis in batch[1:]):
        return False
    return all(
        axis.new_size == axis.size and coordinate_transformation_mode != CROP
        for axis in _resized_axes(x, scales, sizes, axes, keep_aspect_ratio_policy)
        if axis.index == batch[0]
    )


def _positions(
    axis: _Axis, transformation: str, crop: Sequence[float], real: type[np.floating]
) -> np.ndarray:
    """Where in the input each output index lies."""
    index, size, new_size = np.arange(axis.new_size, dtype=real), real(axis.size), real(axis.new_size)
    scale = new_size / size if axis.scale is None else real(axis.scale)
    if transformation == CROP:
        start, end = map(real, crop)
        if new_size == 1:
            return index + 0.5 * (start + end) * (size - 1)
        return start * (size - 1) + index * (end - start) * (size - 1) / (new_size - 1)
    if transformation in ("align_corners", "pytorch_half_pixel") and new_size == 1:
        return index
    if transformation == "align_corners":
        return index * (size - 1) / (new_size - 1)
    if transformation == "asymmetric":
        return index / scale
    if transformation == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    offset = size / 2 * (1 - new_size / (scale * size)) if transformation == "half_pixel_symmetric" else 0
    return offset + (index + 0.5) / scale - 0.5


def _weighted_taps(
    axis: _Axis, positions: np.ndarray, mode: str, antialias: int, cubic_a: float, exclude_outside: int
) -> tuple[np.ndarray, np.ndarray]:
    stretch = max(1, 1 / (axis.scale or axis.new_size / axis.size)) if antialias else 1
    whole, weights = filter_taps(np, positions, mode, cubic_a, stretch)
    if exclude_outside:
        weights = weights * ((whole >= 0) & (whole < axis.size))
    return whole, weights / weights.sum(axis=0)


class Resampling(NamedTuple):
    """One axis's taps, as (taps, new size). `outside` marks the positions that lie beyond the input."""

    axis: int
    indices: np.ndarray
    weights: np.ndarray | None
    outside: np.ndarray


def resampling_steps(
    x: Array | TensorType,
    roi: Array = None,
    scales: Array = None,
    sizes: Array = None,
    *,
    attributes: Mapping[str, Any],
) -> list[Resampling]:
    """The axes that change, in the order in which to resample them."""
    resized = _resized_axes(x, scales, sizes, attributes["axes"], attributes["keep_aspect_ratio_policy"])
    mode, transformation = attributes["mode"], attributes["coordinate_transformation_mode"]
    crops = {axis: [0, 1] for axis in resized}
    if transformation == CROP:
        require_shape("roi", roi, (2 * len(resized),))
        crops = dict(zip(resized, np.reshape(roi.tolist(), (2, -1)).T.tolist(), strict=True))
    # Which side of a tie is nearest, or inside a crop, is decided in float32, as exporters expect.
    real = np.float64 if mode != "nearest" and transformation != CROP else np.float32
    steps = []
    # Gathers along inner axes are the slow ones, so they go where the tensor is smallest.
    for axis in sorted(resized, key=lambda a: (1, -a.index) if a.new_size > a.size else (0, a.index)):
        if axis.new_size == axis.size and axis.scale in (None, 1) and crops[axis] == [0, 1]:
            continue
        positions = _positions(axis, transformation, crops[axis], real)
        if mode == "nearest":
            whole, weights = _ROUNDINGS[attributes["nearest_mode"]](positions)[None], None
        else:
            filtering = (attributes[name] for name in ("antialias", "cubic_coeff_a", "exclude_outside"))
            whole, weights = _weighted_taps(axis, positions, mode, *filtering)
        indices = np.nan_to_num(whole).clip(0, axis.size - 1).astype(np.intp)
        steps.append(
            Resampling(axis.index, indices, weights, ~((positions >= 0) & (positions <= axis.size - 1)))
        )
    return steps


def _resample(xp: Namespace, axis: int, indices: Array, weights: Array, x: Array) -> Array:
    """`axis` counts from the end, and there are no weights for the nearest element."""
    if weights is None:
        return xp.take(x, indices[0], axis=axis)
    y = None
    for index, weight in zip(indices, weights, strict=True):
        term = xp.take(x, index, axis=axis)
        term *= weight.reshape(-1, *(1,) * (-axis - 1))
        y = term if y is None else xp.add(y, term, out=y)
    return y


def _restore(xp: Namespace, y: Array, dtype: np.dtype) -> Array:
    if is_integer(dtype) and is_float(y.dtype):
        return xp.clip(xp.rint(y), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return y


@operator("Resize", shape=_shape, dtype=_dtype, rows=_rows, shape_inputs=(3,), flops=lambda *_: 4)
def resize(
    xp: Namespace,
    x: Array,
    roi: Array = None,
    scales: Array = None,
    sizes: Array = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    resized = _resized_axes(x, scales, sizes, axes, keep_aspect_ratio_policy)
    y = xp.empty(_new_shape(x.shape, resized), x.dtype)
    if not y.size:
        return y
    attributes = {
        "antialias": antialias,
        "axes": axes,
        "coordinate_transformation_mode": coordinate_transformation_mode,
        "cubic_coeff_a": cubic_coeff_a,
        "exclude_outside": exclude_outside,
        "keep_aspect_ratio_policy": keep_aspect_ratio_policy,
        "mode": mode,
        "nearest_mode": nearest_mode,
    }
    steps = resampling_steps(x, roi, scales, sizes, attributes=attributes)
    working = np.result_type(promote(x[:0]).dtype, np.float32) if mode != "nearest" else x.dtype
    tables = [
        (
            step.axis - x.ndim,
            xp.asarray(step.indices),
            None if mode == "nearest" else xp.asarray(step.weights, working),
        )
        for step in steps
    ]
    first = min((step.axis for step in steps), default=x.ndim)
    sources, targets = x.reshape(-1, *x.shape[first:]), y.reshape(-1, *y.shape[first:])
    for block in blocks(xp, len(sources), max(x.size, y.size) // len(sources), CACHED_BLOCK):
        part = sources[block].astype(working, copy=False)
        for table in tables:
            part = _resample(xp, *table, part)
        targets[block] = _restore(xp, part, x.dtype)
    for step in steps if coordinate_transformation_mode == CROP else ():
        xp.moveaxis(y, step.axis, 0)[xp.asarray(step.outside)] = extrapolation_value
    return y
