"""Launches of kernels as `IFunction`, and the merging of consecutive ones into one native call."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataflow_rt.backends.cpu.native.helpers import script_routine
from dataflow_rt.backends.cpu.native.layout import MOST_ARGUMENTS
from dataflow_rt.backends.cpu.native.team import Team
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.native.loader import Kernel
from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.lifetimes import find_lifetimes
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.tensors import Buffer, Tensor

# Waking a helper takes about this long, so a shorter script runs on the calling thread alone.
_LEAST_SHARED_SECONDS = 60e-6


class Launch(NamedTuple):
    """A pointer argument is a tensor, a packing, a table that the launch keeps alive, or None."""

    kernel: Kernel
    items: int
    seconds: float
    scratch: Tensor | None
    arguments: Mapping[str, Any]


# Where a tensor starts: bytes past one of the call's arrays (from 1), or an address (base 0).
Place: TypeAlias = tuple[int, int]


class NativeFunction:
    """Launches that run in one call. `locate` finds their tensors among the arrays that `run` gets."""

    def __init__(
        self, team: Team, cores: int, launches: Sequence[Launch], locate: Callable[[Tensor], Place]
    ) -> None:
        self.team = team
        self.cores = cores
        self.launches = launches
        self._locate = locate

    def prepare(self) -> None:
        script_routine("run")
        shared_seconds = sum([launch.seconds for launch in self.launches if launch.items > 1])
        self._lanes = min(self.cores, 1 + int(shared_seconds / _LEAST_SHARED_SECONDS))
        fields = array("q", [*chain.from_iterable(map(self._record, self.launches))])
        self._script = (ctypes.c_char * (8 * len(fields))).from_buffer(fields)

    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        bases = [*map(address_of, (*inputs, *outputs, *scratch))]
        self.team.run(self._script, len(self.launches), bases, self._lanes)

    def _record(self, launch: Launch) -> list[int]:
        kernel, items, _, scratch, arguments = launch
        assert len(kernel.parameters) == len(arguments) < MOST_ARGUMENTS
        scratch_stride = scratch.strides[0] * scratch.dtype.itemsize if scratch else 0
        record = [kernel.address, items, scratch_stride, 1 + len(arguments)]
        record += self._locate(scratch) if scratch else (0, 0)
        for name, kind in kernel.parameters.items():
            value = arguments[name]
            if kind != "pointer":
                record += 0, float_bits(value) if kind == "float" else value
            elif isinstance(value, Tensor):
                record += self._locate(value)
            elif value is None:
                record += 0, 0
            else:
                record += 0, address_of(value.get() if isinstance(value, Packing) else value)
        return record


def address_of(values: np.ndarray) -> int:
    """What NumPy's own PyArray_DATA reads. `ctypes.data` takes several times as long."""
    assert isinstance(values, np.ndarray)
    return ctypes.c_ssize_t.from_address(id(values) + object.__basicsize__).value


def float_bits(value: float) -> int:
    return int.from_bytes(ctypes.c_float(value), "little")


def in_arrays(tensors: Sequence[Tensor], tensor: Tensor) -> Place:
    """For a function that is not merged, and so gets an array for each of its tensors."""
    return 1 + tensors.index(tensor), 0


def merge_native_steps(plan: TaskPlan) -> TaskPlan:
    """The same plan, with each run of native functions as one step on the whole arena."""
    arena = Tensor.contiguous("arena", np.uint8, [plan.arena_bytes])
    steps: list[Step] = []
    for is_native, group in groupby(plan.steps, lambda step: isinstance(step.function, NativeFunction)):
        run = list(group)
        steps += [_merged(run, plan, arena)] if is_native else run
    offsets = {**plan.offsets, arena.buffer: 0}
    return replace(plan, steps=tuple(steps), lifetimes=find_lifetimes(steps), offsets=offsets)


def _merged(steps: Sequence[Step], plan: TaskPlan, arena: Tensor) -> Step:
    bases: dict[Buffer, int] = {}
    starts: dict[Buffer, Place] = {}
    for buffer in {tensor.buffer: None for step in steps for tensor in step.tensors}:
        if buffer.constant is not None:
            starts[buffer] = 0, address_of(buffer.constant)
        else:
            block = arena.buffer if buffer in plan.offsets else buffer
            starts[buffer] = bases.setdefault(block, len(bases) + 1), plan.offsets.get(buffer, 0)

    def locate(tensor: Tensor) -> Place:
        base, start = starts[tensor.buffer]
        return base, start + tensor.offset * tensor.dtype.itemsize

    functions = [step.function for step in steps if isinstance(step.function, NativeFunction)]
    launches = [launch for function in functions for launch in function.launches]
    function = NativeFunction(functions[0].team, functions[0].cores, launches, locate)
    blocks = tuple(Tensor(buffer, shape=(buffer.nbytes or 0,), strides=(1,)) for buffer in bases)
    return Step(function, (), (), blocks, steps[0].node, "Native")
