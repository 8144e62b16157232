"""Operators that are a few strided copies, in whatever layout their input has."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

import numpy as np

from dataflow_rt.backends.cpu.generators.strided import COPIED_ITEMSIZES
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.rearranging import pad_margins
from dataflow_rt.scheduler.tensors import Tensor


def _is_copied(operation: Operation) -> bool:
    return np.dtype(operation.operands[0].type.dtype).itemsize in COPIED_ITEMSIZES


def _input_and_output(site: Site) -> tuple[Tensor, Tensor]:
    x = site.input(0, fits=any_strides)
    return x, site.output(0, x.order, any_strides).transposed(np.argsort(x.order).tolist())


def _margins(operation: Operation) -> list[tuple[int, int]]:
    x, pads, _, axes = (*operation.input_types, None, None)[:4]
    assert x is not None
    return [(int(before), int(after)) for before, after in pad_margins(x.rank, pads, axes)]


def is_plain_pad(operation: Operation) -> bool:
    """Nothing is cropped, and no margin needs the input more than once."""
    parameters = [x for x in (operation.input(1), operation.input(3)) if x]
    if not _is_copied(operation) or not all(x.is_constant for x in parameters):
        return False
    if (value := operation.input(2)) and value.type.size != 1:
        return False
    repeats = operation.attributes["mode"] in ("reflect", "wrap")
    pairs = zip(operation.operands[0].type.shape, _margins(operation), strict=True)
    return all(min(margin) >= 0 and not (repeats and max(margin) >= size) for size, margin in pairs)


def pad(site: Site) -> None:
    (x, y), margins, mode = _input_and_output(site), _margins(site.operation), site.attributes["mode"]
    fill = Tensor.contiguous("zero", x.dtype, (), np.zeros(x.dtype.itemsize, np.uint8))
    if site.has_input(2):
        fill = replace(site.input(2), shape=(), strides=())
    # Each axis is padded over the whole of those before it, so that the corners follow from the sides.
    regions = [y]
    for axis in reversed(range(len(margins))):
        regions.insert(0, regions[0].narrowed(axis, margins[axis][0], x.shape[axis]))
    site.permute(x, regions[0])
    for axis, (before, after) in enumerate(margins):
        inside, size = regions[axis], x.shape[axis]
        for start, length, is_after in (0, before, False), (before + size, after, True):
            if length:
                margin = regions[axis + 1].narrowed(axis, start, length)
                source = fill if mode == "constant" else _padding(inside, axis, length, is_after, mode)
                site.permute(source.broadcast_to(margin.shape), margin)


def _padding(x: Tensor, axis: int, length: int, is_after: bool, mode: str) -> Tensor:
    size = x.shape[axis]
    if mode == "edge":
        return x.narrowed(axis, size - 1 if is_after else 0, 1)
    if mode == "wrap":
        return x.narrowed(axis, 0 if is_after else size - length, length)
    mirrored = x.narrowed(axis, size - 2 if is_after else length, length)
    return replace(mirrored, strides=(*x.strides[:axis], -x.strides[axis], *x.strides[axis + 1 :]))


def tile(site: Site) -> None:
    x, y = _input_and_output(site)
    shape = tuple(chain(*((whole // size, size) for whole, size in zip(y.shape, x.shape, strict=True))))
    source_strides = tuple(chain(*((0, stride) for stride in x.strides)))
    target_strides = tuple(
        chain(*((n * stride, stride) for n, stride in zip(x.shape, y.strides, strict=True)))
    )
    site.permute(
        replace(x, shape=shape, strides=source_strides), replace(y, shape=shape, strides=target_strides)
    )


GENERATORS = {"Pad": (pad, is_plain_pad), "Tile": (tile, _is_copied)}
