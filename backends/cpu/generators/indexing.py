"""Operators that read by index. A kernel cannot raise, so it reports faults to a function that follows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import FLOAT32, launch
from dataflow_rt.backends.cpu.generators.strided import COPIED_ITEMSIZES
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.errors import ExecutionError
from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.reference import Unprepared
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.attention import heads_shape
from dataflow_rt.ops.parameters import with_size
from dataflow_rt.ops.registry import run_operation
from dataflow_rt.scheduler.tensors import Tensor

_RUN_BYTES = 16384


@dataclass(frozen=True)
class _RaiseOnFault(Unprepared):
    """Leaves the wording of the error to the shared implementation, which checks before it reads."""

    operation: Operation

    def run(self, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]) -> None:
        faults, indices = inputs
        if np.count_nonzero(faults):
            others = [x.type for x in self.operation.operands[:-1]]
            stand_ins = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in others]  # type: ignore[arg-type]
            run_operation(self.operation, np, [*stand_ins, indices], {})
            raise ExecutionError(f"{self.operation}: its indices were changed while it ran")


def _check(site: Site, faults: Tensor, indices: Tensor) -> None:
    site.emit(_RaiseOnFault(site.operation), [faults, indices], [], operator="CheckIndices")


def _is_index(operand: Operand) -> bool:
    return operand.type.dtype in (np.int32, np.int64)


def is_plain_gather(operation: Operation) -> bool:
    x, indices = operation.operands
    if np.dtype(x.type.dtype).itemsize not in COPIED_ITEMSIZES or not _is_index(indices):
        return False
    axis = operation.attributes["axis"]
    return operation.type == "Gather" or with_size(x.type.shape, axis) == with_size(indices.type.shape, axis)


def gather(site: Site) -> None:
    by_element, known = site.operation.type == "GatherElements", site.operand(1).type.value
    axis = site.attributes["axis"] % site.operand(0).type.rank
    is_checked = known is not None and not by_element  # By the shape rule.
    if is_checked and (view := _as_view(site.input(0, fits=any_strides), axis, np.asarray(known))):
        return site.output_is(view)
    x, indices, y = site.input(0), site.input(1), site.output()
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    count = y.size // (outer * inner)
    run = max(1, _RUN_BYTES // (inner * x.dtype.itemsize))
    faults = site.extra([outer * math.ceil(count / run)], np.uint8)
    launch(
        site,
        load_kernel("indexing.gather", x.dtype.itemsize, indices.dtype.itemsize),
        faults.size,
        (y, faults),
        flops=64 * (y.size if by_element else y.size // inner),
        x=x.narrowed(axis, 0, min(count, x.shape[axis])),  # As much as is read, for the estimate of time.
        size=x.shape[axis],
        inner=inner,
        indices=indices,
        count=count,
        run=run,
        by_element=int(by_element),
        faults=faults,
        y=y,
    )
    if not is_checked:
        _check(site, faults, indices)


def _as_view(x: Tensor, axis: int, indices: np.ndarray) -> Tensor | None:
    """Consecutive indices are a window on x."""
    flat = indices.ravel().astype(np.int64) % x.shape[axis]
    if (np.diff(flat) != 1).any():
        return None
    strides = [math.prod(indices.shape[at + 1 :]) * x.strides[axis] for at in range(indices.ndim)]
    return replace(
        x.narrowed(axis, int(flat[0]), 1),
        shape=(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        strides=(*x.strides[:axis], *strides, *x.strides[axis + 1 :]),
    )


def is_plain_rotation(operation: Operation) -> bool:
    return operation.operands[0].type.dtype == FLOAT32 and all(map(_is_index, operation.operands[3:]))


def rotary_embedding(site: Site) -> None:
    x, cos, sin = (site.input(index) for index in range(3))
    positions, y = site.input(3) if site.has_input(3) else None, site.output()
    batch, heads, length, size = heads_shape("", site.operand(0).type, site.attributes["num_heads"])
    half, faults = cos.shape[-1], site.extra([batch * length], np.uint8)
    rows = positions or Tensor.contiguous("rows", np.uint8, cos.shape[:2])
    batch_step, token_step = rows.broadcast_to((batch, length)).strides
    variant = int(bool(site.attributes["interleaved"])), positions.dtype.itemsize if positions else 8
    launch(
        site,
        load_kernel("indexing.rotate", *variant),
        faults.size,
        (y, faults),
        x=x,
        length=length,
        heads=heads,
        size=size,
        head_stride=length * size if len(x.shape) == 4 else size,
        token_stride=size if len(x.shape) == 4 else heads * size,
        cos=cos,
        sin=sin,
        table_rows=cos.size // half,
        half=half,
        positions=positions,
        batch_step=batch_step,
        token_step=token_step,
        faults=faults,
        y=y,
    )
    if positions:
        _check(site, faults, positions)


GENERATORS = {
    "Gather": (gather, is_plain_gather),
    "GatherElements": (gather, is_plain_gather),
    "RotaryEmbedding": (rotary_embedding, is_plain_rotation),
}
