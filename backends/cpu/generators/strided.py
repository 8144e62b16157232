"""Copies and elementwise chains, over tensors of any strides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.generators.functions import BINARY, POWERS, UNARY, Function, unary_function
from dataflow_rt.backends.cpu.generators.launching import FLOAT32, ints, is_float32, launch
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES
from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.fused import ElementStep
from dataflow_rt.passes.fuse_elementwise import MOST_INPUTS
from dataflow_rt.passes.matching import scalar
from dataflow_rt.scheduler.tensors import Tensor, merge_axes

COPIED_ITEMSIZES = (1, 2, 4, 8)
# Elements in a block: a chain's values should share the first-level cache.
_CHAIN_BLOCK = 2048
_COPY_BLOCK = 8192


def merged_axes(*tensors: Tensor) -> tuple[list[int], list[list[int]]]:
    """Sizes and strides of at least two axes."""
    sizes, strides = merge_axes(tensors[0].shape, *(tensor.strides for tensor in tensors))
    missing = max(0, 2 - len(sizes))
    return [1] * missing + sizes, [[1] * missing + own for own in strides]


def block_space(sizes: Sequence[int], block: int, most_columns: int) -> tuple[np.ndarray, int]:
    """The table that kernels/strided.py walks, and its number of blocks."""
    *outer, rows, columns = sizes
    block_columns = min(columns, most_columns)
    block_rows = min(rows, block // block_columns)
    items = math.prod(outer) * math.ceil(rows / block_rows) * math.ceil(columns / block_columns)
    return ints(len(outer), block_rows, block_columns, *sizes), items


def permute(site: Site, source: Tensor, target: Tensor) -> None:
    order = target.order
    sizes, (source_strides, target_strides) = merged_axes(source.transposed(order), target.transposed(order))
    # A transposition goes in squares, over the axis that is innermost on each side.
    transposes = abs(source_strides[-1]) > 1 and 1 in source_strides[:-1]
    if transposes:
        axis = source_strides.index(1)
        for values in sizes, source_strides, target_strides:
            values.insert(len(values) - 2, values.pop(axis))
    most_columns = max(4 * LANES, _COPY_BLOCK // sizes[-2] // LANES * LANES) if transposes else _COPY_BLOCK
    space, items = block_space(sizes, _COPY_BLOCK, most_columns)
    launch(
        site,
        load_kernel("strided.copy", source.dtype.itemsize),
        items,
        target,
        operator="Permute",
        space=space,
        source=source,
        source_strides=ints(*source_strides),
        target=target,
        target_strides=ints(*target_strides),
    )


def joins_chain(operation: Operation) -> bool:
    if operation.type == "Pow":
        return operation.outputs[0].type.dtype == FLOAT32 and scalar(operation.input(1)) in POWERS
    if not is_float32(operation):
        return False
    if operation.type in BINARY:
        return len(operation.operands) == 2
    return operation.type in UNARY and all(scalar(x) is not None for x in operation.operands[1:])


def is_native_chain(chain: Operation) -> bool:
    """False for a chain that another backend made of operators that have no native function."""
    tensors = chain.operands
    for step in chain.attributes["steps"]:
        inputs = tuple(None if source is None else tensors[source] for source in step.sources)
        if not joins_chain(Operation(step.operator, inputs, chain.outputs, step.attributes, chain.name)):
            return False
        tensors.append(chain.outputs[0])
    return len(chain.operands) <= MOST_INPUTS


def _instruction(step: ElementStep, operands: Sequence[Operand]) -> tuple[Function, int, int]:
    first, *others = step.sources
    assert first is not None
    if step.operator in BINARY:
        return Function(BINARY[step.operator]), first, others[0] or 0
    parameters = [None if source is None else scalar(operands[source]) for source in others]
    if step.operator == "Pow":
        return Function(POWERS[parameters[0] or 0]), first, first
    return unary_function(step.operator, step.attributes, parameters), first, first


def elementwise_tensors(site: Site, in_place: bool = False) -> tuple[list[Tensor], Tensor]:
    """The inputs at the output's shape, and the output, all in the order that the largest input lies."""
    shape = tuple(map(int, site.operation.outputs[0].type.shape))
    given = [site.input(index, fits=any_strides) for index in range(len(site.operation.operands))]
    spread = [tensor.broadcast_to(shape) for tensor in given]
    order = max(spread, key=lambda x: math.prod(n for n, s in zip(shape, x.strides, strict=True) if s)).order
    spread = [tensor.transposed(order) for tensor in spread]
    whole = [x for x, own in zip(spread, given, strict=True) if in_place and own.shape == shape]
    return spread, site.output(0, order, lambda x: merged_axes(x)[1][0][-1] == 1, overwrite=whole)


def chain(site: Site) -> None:
    operands, steps = site.operation.operands, site.attributes["steps"]
    spread, y = elementwise_tensors(site, in_place=True)
    sizes, strides = merged_axes(*spread, y)
    space, items = block_space(sizes, _CHAIN_BLOCK, _CHAIN_BLOCK)
    instructions = [_instruction(step, operands) for step in steps]
    values = len(operands) + len(steps)
    # The kernel reads only float32 inputs: Pow's exponent, whatever its type, is part of the code.
    pointers: list[Any] = [x if x.dtype == FLOAT32 else y for x in spread] + [None] * MOST_INPUTS
    launch(
        site,
        load_kernel("strided.chain"),
        items,
        y,
        flops=16 * len(steps) * y.size,
        scratch_bytes=values * (4 * int(space[1] * space[2]) + 3 * POINTER_BYTES),
        space=space,
        strides=np.array(strides, np.int64),
        inputs=len(operands),
        steps=len(steps),
        program=np.array([(function.code, a, b) for function, a, b in instructions], np.int64),
        parameters=np.array([function[1:] for function, _, _ in instructions], np.float32),
        y=y,
        **{f"x{index}": pointers[index] for index in range(MOST_INPUTS)},
    )
