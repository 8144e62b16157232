"""Kernel generators for chains and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dataflow_rt.backends.cuda.functions import Launched
from dataflow_rt.backends.cuda.loops import IDENTITY, Lookup, Read, loop_launch
from dataflow_rt.backends.cuda.memory import fault_number
from dataflow_rt.backends.cuda.rewriting import ALONG_ROWS
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.fused import ElementStep
from dataflow_rt.scheduler.tensors import Tensor

# Constants up to this size are searched for axes along which they do not change.
_MOST_SEARCHED_ELEMENTS = 1 << 14


def emit_loop(site: Site, reads: Sequence[Read], steps: Sequence[ElementStep], output: Tensor) -> None:
    name = "+".join(step.operator for step in steps if step.operator != "Identity")
    inputs = [tensor for read in reads for tensor in read.tensors]
    site.emit(Launched(loop_launch(reads, steps, output)), inputs, [output], operator=name)


def generate_chain(site: Site) -> None:
    shape = _output_shape(site)
    tensors = [site.input(index, fits=any_strides) for index in range(len(site.operation.inputs))]
    reads, steps = _resolve_gathers(site, tensors)
    if site.operation.type == "Elementwise":
        # An attention mask that is spread over the queries is still computed, and read, as one row.
        reads = [Read(_without_repeats(x, site.operand(at).type.value)) for at, x in enumerate(tensors)]
        least = np.broadcast_shapes((1,) * len(shape), *(read.tensor.shape for read in reads))
        if least != shape:
            emit_loop(site, reads, steps, result := site.extra(least, site.attributes["dtype"]))
            return site.output_is(result.broadcast_to(shape))
    has_rows = any(step.operator in ALONG_ROWS for step in steps)
    order = None if has_rows else next((x.order for x in tensors if x.shape == shape), None)
    output = site.output(0, order, any_strides)
    emit_loop(site, reads, steps, output.transposed(np.argsort(order).tolist()) if order else output)


def _without_repeats(tensor: Tensor, value: np.ndarray | None) -> Tensor:
    is_searched = value is not None and value.size <= _MOST_SEARCHED_ELEMENTS
    bits = value.view(f"u{value.itemsize}") if value is not None and is_searched else None
    for axis, stride in enumerate(tensor.strides):
        if not stride or (bits is not None and (bits == bits.take([0], axis)).all()):
            tensor = tensor.narrowed(axis, 0, 1)
    return tensor


def _resolve_gathers(site: Site, tensors: Sequence[Tensor]) -> tuple[list[Read], list[ElementStep]]:
    """Each Gather becomes a read, and tables and indices are read in no other way unless a step does."""
    given = list(enumerate(site.attributes["steps"], len(tensors)))
    kept = {at: step for at, step in given if step.operator != "Gather"}
    used = {source for step in kept.values() for source in step.sources}
    reads = {at: Read(tensor) for at, tensor in enumerate(tensors) if at in used}
    for at, step in given:
        if at not in kept:
            reads[at] = _gathered(
                step.attributes["node"], tensors[step.sources[0]], tensors[step.sources[1]], 0
            )
    moved = {old: new for new, old in enumerate([*reads, *kept])}
    steps = [step._replace(sources=tuple(map(moved.get, step.sources))) for step in kept.values()]
    return list(reads.values()), steps


def generate_gather(site: Site) -> None:
    x, indices = (site.input(index, fits=any_strides) for index in range(2))
    read = _gathered(site.operation, x, indices, site.attributes["axis"] % len(x.shape))
    emit_loop(site, [read], IDENTITY, site.output(fits=any_strides))


def _gathered(node: object, x: Tensor, indices: Tensor, axis: int) -> Read:
    rank, after = len(indices.shape), len(x.shape) - axis - 1
    spread = _replacing_axes(x, axis, axis + 1, rank)
    return Read(spread, (_lookup(node, _replacing_axes(indices, rank, rank, after), x, axis),))


def generate_gather_elements(site: Site) -> None:
    x, indices = (site.input(index, fits=any_strides) for index in range(2))
    axis = site.attributes["axis"] % len(x.shape)
    spread = replace(x, shape=indices.shape).narrowed(axis, 0, 1)
    emit_loop(
        site,
        [Read(spread, (_lookup(site.operation, indices, x, axis),))],
        IDENTITY,
        site.output(fits=any_strides),
    )


def generate_gather_nd(site: Site) -> None:
    x, indices = (site.input(index, fits=any_strides) for index in range(2))
    first, last, count = site.attributes["batch_dims"], len(indices.shape) - 1, indices.shape[-1]
    after = len(x.shape) - first - count
    lookups = tuple(
        _lookup(
            site.operation,
            _replacing_axes(indices.narrowed(last, at, 1), last, last + 1, after),
            x,
            first + at,
        )
        for at in range(count)
    )
    read = Read(_replacing_axes(x, first, first + count, last - first), lookups)
    emit_loop(site, [read], IDENTITY, site.output(fits=any_strides))


def _lookup(node: object, indices: Tensor, x: Tensor, axis: int) -> Lookup:
    label = str(node).replace("\0", "")
    fault = fault_number(f"{label}: index \0 is out of range for size {x.shape[axis]}")
    return Lookup(indices, x.shape[axis], x.strides[axis], fault)


def _replacing_axes(tensor: Tensor, start: int, stop: int, count: int) -> Tensor:
    """The tensor with a run of axes replaced by `count` that broadcast."""
    shape = (*tensor.shape[:start], *[1] * count, *tensor.shape[stop:])
    return replace(
        tensor, shape=shape, strides=(*tensor.strides[:start], *[0] * count, *tensor.strides[stop:])
    )


def _output_shape(site: Site) -> tuple[int, ...]:
    return tuple(map(int, site.operation.outputs[0].type.shape))
