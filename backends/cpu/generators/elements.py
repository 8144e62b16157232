"""Elementwise operators that a float32 chain cannot hold."""

from __future__ import annotations

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import launch
from dataflow_rt.backends.cpu.generators.strided import block_space, elementwise_tensors, merged_axes
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.elements import DTYPES, OPERATORS
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site

_BLOCK = 16384
_MOST_COLUMNS = 4096


def accepts(operation: Operation) -> bool:
    dtypes = [operand.type.dtype for operand in (*operation.operands, *operation.outputs)]
    if not all(dtype is not None and dtype in DTYPES for dtype in dtypes):
        return False
    if operation.type == "Div":  # Integers need their divisor checked.
        return np.dtype(dtypes[0]).kind == "f"
    return operation.type not in ("Max", "Min") or len(operation.operands) == 2


def apply(site: Site) -> None:
    operation = site.operation
    spread, y = elementwise_tensors(site)
    condition, a, b = spread if operation.type == "Where" else (spread[0], spread[0], spread[-1])
    sizes, strides = merged_axes(a, b, condition, y)
    space, items = block_space(sizes, _BLOCK, _MOST_COLUMNS)
    variant = OPERATORS.index(operation.type), DTYPES.index(a.dtype), DTYPES.index(y.dtype)
    launch(
        site,
        load_kernel("elements.apply", *variant),
        items,
        y,
        flops=16 * y.size,
        scratch_bytes=3 * 8 * int(space[2]),
        space=space,
        strides=np.array(strides, np.int64),
        a=a,
        b=b,
        condition=condition,
        y=y,
    )


GENERATORS = dict.fromkeys(OPERATORS, (apply, accepts))
