"""Gives each operand of one task a tensor, as kernel generators ask for them.

This is where memory is saved before any planning: a view or one part of a Concat becomes a sub-tensor,
and an output takes the place of an input that is read for the last time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.lowering.packings import Packing, PackingStore
from dataflow_rt.lowering.reference import CopyFunction
from dataflow_rt.lowering.site import Fits, Site
from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.memory import HOST
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.tensors import Buffer, Tensor

if TYPE_CHECKING:
    from dataflow_rt.lowering.backend import Backend

# A view's shape, strides and offset.
Window = tuple[tuple[int, ...], tuple[int, ...], int]


def describe(operand: Operand, order: Sequence[int] | None = None) -> Tensor:
    """A tensor on a buffer of its own, with its axes in memory in `order`."""
    if not operand.type.is_static:
        return Tensor.dynamic(operand.name)
    shape: Any = operand.type.shape
    if order is None:
        return Tensor.contiguous(operand.name, operand.type.dtype, shape)
    stored = Tensor.contiguous(operand.name, operand.type.dtype, [shape[axis] for axis in order])
    return stored.transposed(_inverse(tuple(order)))


class TensorBuilder:
    def __init__(
        self,
        backend: Backend,
        store: PackingStore,
        operations: Sequence[Operation],
        inputs: Mapping[Operand, Tensor],
        outputs: Sequence[Operand],
        cores: int,
    ) -> None:
        self.cores = cores
        self.backend = backend
        self.steps: list[Step] = []
        self.packings: list[Packing] = []
        self.kept_for_backward: dict[Operand, Tensor] = {}
        self.readers = {(operation.type, x) for operation in operations for x in operation.inputs}
        self._store = store
        self._inputs = tuple(inputs.values())
        self._outputs: list[Tensor] = []
        self._tensors = dict(inputs)
        self._permuted: dict[tuple[Operand, tuple[int, ...]], Tensor] = {}
        self._reads = Counter([*outputs, *(x for operation in operations for x in operation.operands)])
        self._reads_left: dict[Buffer, int] = defaultdict(int)
        self._not_ours = {tensor.buffer for tensor in self._inputs}
        self.views: dict[Hashable, list[Window] | None] = {}
        self._parts: dict[Operation, list[Tensor]] = {}
        self._concat_of = {
            operand: (operation, position)
            for operation in reversed(operations)
            if operation.type == "Concat" and operation.is_static
            for counts in [Counter(operation.operands)]
            for position, operand in enumerate(operation.operands)
            if counts[operand] == 1
        }

    def tensor(self, operand: Operand) -> Tensor:
        """The operand as it lies. A constant is pinned when it is first asked for."""
        if (tensor := self._tensors.get(operand)) is None:
            pinned = self.backend.pinned_tensors
            if (tensor := pinned.get(operand)) is None:
                tensor = self._pin(operand)
                if self.backend.memory is HOST:  # A device's constants go when their last binding does.
                    pinned[operand] = tensor
            self._tensors[operand] = tensor
            self._not_ours.add(tensor.buffer)
        return tensor

    def read(self, site: Site, operand: Operand, order: Sequence[int] | None, fits: Fits) -> Tensor:
        tensor = self.tensor(operand)
        if tensor.is_dynamic:
            return tensor
        if fits(arranged := tensor if order is None else tensor.transposed(order)):
            return arranged
        order = tuple(range(len(tensor.shape)) if order is None else order)
        if (operand, order) not in self._permuted:
            self._permuted[operand, order] = describe(operand, order)
            site.permute(tensor, self._permuted[operand, order])
        return self._permuted[operand, order].transposed(order)

    def write(
        self, operand: Operand, order: Sequence[int] | None, fits: Fits, overwrite: Sequence[Tensor | None]
    ) -> Tensor:
        own = describe(operand, order)
        if own.is_dynamic:
            self.register(operand, own)
            return own
        wanted = own if order is None else own.transposed(order)
        tensor = (
            self._place_in_concat(operand, order, fits)
            or next((x for x in overwrite if x and self._can_overwrite(x, wanted)), None)
            or wanted
        )
        if tensor is not wanted and self._permuted:  # Later readers of an overwritten copy need a new one.
            self._permuted = {key: x for key, x in self._permuted.items() if x.buffer is not tensor.buffer}
        self.register(operand, tensor if order is None else tensor.transposed(_inverse(tuple(order))))
        return tensor

    def register(self, operand: Operand, tensor: Tensor) -> None:
        """Give an operand its tensor, which may be a sub-tensor of another's."""
        self._tensors[operand] = tensor
        self._reads_left[tensor.buffer] += self._reads[operand]

    def notify_done(self, operation: Operation) -> None:
        for operand in operation.inputs:
            if operand in self._tensors:
                self._reads_left[self._tensors[operand].buffer] -= 1

    def concat_parts(self, concat: Operation, order: Sequence[int]) -> list[Tensor]:
        """The sub-tensors of a Concat's output. The first to ask chooses its layout."""
        if concat in self._parts:
            return self._parts[concat]
        (output,) = concat.outputs
        if output not in self._tensors:
            self.register(output, describe(output, order))
        whole = self._tensors[output]
        axis = concat.attributes["axis"] % len(whole.shape)
        parts, start = [], 0
        for operand in concat.operands:
            parts.append(whole.narrowed(axis, start, int(operand.type.shape[axis])))
            start += parts[-1].shape[axis]
        self._parts[concat] = parts
        return parts

    def request_packing(
        self, source: np.ndarray, variant: str, nbytes: int, pack: Callable[[np.ndarray], np.ndarray]
    ) -> Packing:
        self.packings.append(self._store.request(source, variant, nbytes, pack))
        return self.packings[-1]

    def export(self, site: Site, operand: Operand, for_caller: bool) -> Tensor:
        """Make an operand an output of the task: on a buffer of its own, and plain if the caller gets it."""
        tensor = self.tensor(operand)
        if tensor.is_dynamic:
            if for_caller or tensor.buffer in self._not_ours:
                source, tensor = tensor, describe(operand)
                site.emit(CopyFunction(), [source], [tensor], operator="Permute")
        elif (
            tensor.buffer in self._not_ours
            or not tensor.fills_buffer()
            or not tensor.size
            or (for_caller and not tensor.is_contiguous())
        ):
            source, tensor = tensor, describe(operand, None if for_caller else tensor.order)
            site.permute(source, tensor)
        self._not_ours.add(tensor.buffer)
        self._outputs.append(tensor)
        return tensor

    def plan(self) -> TaskPlan:
        """Called after the last kernel is generated, so that extra tensors are planned with the rest."""
        return self.backend.plan(self.steps, self._inputs, self._outputs)

    def _pin(self, constant: Operand) -> Tensor:
        tensor, value = describe(constant), self.backend.pin(constant.type.value)
        block = value if tensor.is_dynamic else self.backend.memory.block_of(value, tensor)
        return replace(tensor, buffer=Buffer(constant.name, tensor.buffer.nbytes, block))

    def _place_in_concat(self, operand: Operand, order: Sequence[int] | None, fits: Fits) -> Tensor | None:
        if operand not in self._concat_of:
            return None
        concat, position = self._concat_of[operand]
        order = tuple(range(operand.type.rank) if order is None else order)
        part = self.concat_parts(concat, order)[position].transposed(order)
        return part if fits(part) else None

    def _can_overwrite(self, tensor: Tensor, wanted: Tensor) -> bool:
        return (
            self._reads_left[tensor.buffer] == 1
            and tensor.buffer not in self._not_ours
            and (tensor.dtype, tensor.shape) == (wanted.dtype, wanted.shape)
            and tensor.buffer.nbytes == wanted.buffer.nbytes
            and tensor.is_contiguous()
        )


@lru_cache(maxsize=256)
def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
