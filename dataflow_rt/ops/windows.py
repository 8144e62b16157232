"""The geometry of a kernel that slides over spatial axes, shared by convolutions and pooling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from dataflow_rt.ir.dims import Dim, Shape, ceil_div, differ, dim_max, dim_min, is_nonnegative
from dataflow_rt.ir.types import Array
from dataflow_rt.ops.registry import Namespace
from dataflow_rt.ops.rules import require_choice

# A tuple of dimensions, which are all integers once shapes are concrete.
Sizes = tuple[Any, ...]


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. With `ceil_mode` the last window may reach past `pads_after`."""

    kernel: Sizes
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: Sizes
    pads_after: Sizes
    output: Sizes

    @property
    def reach(self) -> Sizes:
        """The length from the start of the first window to the end of the last."""
        axes = zip(self.output, self.strides, self.kernel, self.dilations, strict=True)
        return tuple((count - 1) * stride + extent(taps, dilation) for count, stride, taps, dilation in axes)

    def tap_slices(self, axis: int) -> list[slice]:
        """For each tap along a spatial axis, the positions of the padded input that it visits."""
        stride, dilation = self.strides[axis], self.dilations[axis]
        starts = range(0, self.kernel[axis] * dilation, dilation)
        return [slice(start, start + self.output[axis] * stride, stride) for start in starts]

    def taps(self) -> Iterator[tuple[slice, ...]]:
        """The same for each tap of the whole kernel, in row-major order."""
        return product(*map(self.tap_slices, range(len(self.kernel))))


def extent(taps: Dim, dilation: int) -> Dim:
    return (taps - 1) * dilation + 1


def spatial_sizes(shape: Shape) -> Sizes:
    if len(shape) < 3:
        raise ValueError(f"the input must have a batch, channels and a spatial axis, and has shape {shape}")
    return shape[2:]


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> tuple[int, ...]:
    """A checked attribute of `count` integers, which are all `least` where it is omitted."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} must be {count} integers of at least {least}, and is {tuple(values)}")
    return tuple(map(int, values))


def declared_pads(auto_pad: str, pads: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    require_choice("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = per_axis("pads", pads, 2 * rank, 0)
    if auto_pad != "NOTSET" and any(pads):
        raise ValueError(f"it has both pads {pads} and auto_pad {auto_pad}; keep one")
    return pads


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """The amounts before and after. Only SAME_UPPER puts an odd one after."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def check_kernel(kernel: Sequence[Dim], rank: int) -> None:
    if len(kernel) != rank or any(is_nonnegative(-taps) for taps in kernel):
        raise ValueError(f"the kernel must have {rank} positive sizes, and has {tuple(kernel)}")


def resolve_window(
    spatial: Sequence[Dim],
    kernel: Sequence[Dim],
    *,
    auto_pad: str = "NOTSET",
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> Window:
    """Check the attributes against the input's spatial sizes, and work out the padding and the output.

    >>> resolve_window((7,), (3,), auto_pad="SAME_UPPER", strides=(2,))
    Window(kernel=(3,), strides=(2,), dilations=(1,), pads_before=(1,), pads_after=(1,), output=(4,))
    """
    rank = len(spatial)
    check_kernel(kernel, rank)
    strides = per_axis("strides", strides, rank, 1)
    dilations = per_axis("dilations", dilations, rank, 1)
    pads = declared_pads(auto_pad, pads, rank)
    axes: list[tuple[Dim, Dim, Dim]] = []
    for axis, (size, stride) in enumerate(zip(spatial, strides, strict=True)):
        span = extent(kernel[axis], dilations[axis])
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            axes.append((*split_padding(dim_max((count - 1) * stride + span - size, 0), auto_pad), count))
            continue
        before, after = pads[axis], pads[rank + axis]
        slack = size + before + after - span
        count = slack // stride + 1
        if ceil_mode and auto_pad == "NOTSET":
            count = ceil_div(slack, stride) + 1
            if not is_nonnegative(span - after - stride):
                # A window that would start in the padding at the end is dropped.
                count = dim_min(count, ceil_div(size + before, stride))
        if is_nonnegative(-count):
            raise ValueError(
                f"a kernel that spans {span} does not fit spatial axis {axis}, "
                f"of size {size} with {before + after} of padding"
            )
        axes.append((before, after, count))
    pads_before, pads_after, output = (tuple(entry[index] for entry in axes) for index in range(3))
    return Window(tuple(kernel), strides, dilations, pads_before, pads_after, output)


def kernel_of(weights: Shape, kernel_shape: Sequence[int] | None) -> Sizes:
    """The kernel's sizes, which a convolution may state as well as carry in its weights."""
    kernel = weights[2:]
    if kernel_shape and (len(kernel_shape) != len(kernel) or any(map(differ, kernel_shape, kernel))):
        raise ValueError(f"kernel_shape is {tuple(kernel_shape)}, and the weights have {kernel}")
    return tuple(kernel_shape or kernel)


def pad_for(xp: Namespace, x: Array, window: Window, fill: float = 0) -> Array:
    """The input with its trailing, spatial axes padded as far as any window reaches."""
    rank = len(window.kernel)
    inner = [slice(pad, pad + size) for pad, size in zip(window.pads_before, x.shape[-rank:], strict=True)]
    sizes = tuple(max(part.stop, reach) for part, reach in zip(inner, window.reach, strict=True))
    if sizes == x.shape[-rank:]:
        return x
    padded = xp.full(x.shape[:-rank] + sizes, fill, x.dtype)
    padded[(..., *inner)] = x
    return padded


def patches(xp: Namespace, padded: Array, window: Window) -> Array:
    """A view of a padded input as (..., *kernel, *output)."""
    rank = len(window.kernel)
    steps = padded.strides[-rank:] * 2
    moves = (step * factor for step, factor in zip(steps, window.dilations + window.strides, strict=True))
    shape = padded.shape[:-rank] + window.kernel + window.output
    return xp.lib.stride_tricks.as_strided(padded, shape, (*padded.strides[:-rank], *moves))
