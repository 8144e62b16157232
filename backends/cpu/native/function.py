"""Launches of kernels as `IFunction`, and the merging of consecutive ones into one native call."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any, NamedTuple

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


class Place(NamedTuple):
    """Where a tensor starts: bytes past one of the call's arrays (from 1), or an address (base 0)."""

    base: int
    offset: int


class NativeFunction:
    """Launches that run in one call. `places` locates their tensors among the arrays that `run` gets."""

    def __init__(
        self, team: Team, cores: int, launches: Sequence[Launch], places: Mapping[Tensor, Place]
    ) -> None:
        self.team = team
        self.cores = cores
        self.launches = launches
        self._places = places
        shared_seconds = sum(launch.seconds for launch in launches if launch.items > 1)
        self._lanes = min(cores, 1 + int(shared_seconds / _LEAST_SHARED_SECONDS))

    def prepare(self) -> None:
        script_routine("run")
        fields = list(chain.from_iterable(map(self._record, self.launches)))
        self._script = (ctypes.c_int64 * len(fields)).from_buffer(np.array(fields, np.int64).data)

    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        bases = [address_of(array) for array in (*inputs, *outputs, *scratch)]
        self.team.run(self._script, len(self.launches), bases, self._lanes)

    def _record(self, launch: Launch) -> list[int]:
        parameters = launch.kernel.parameters
        assert parameters.keys() == launch.arguments.keys() and len(parameters) < MOST_ARGUMENTS
        scratch_stride = launch.scratch.strides[0] * launch.scratch.dtype.itemsize if launch.scratch else 0
        record = [launch.kernel.address, launch.items, scratch_stride, 1 + len(parameters)]
        record += self._pointer(launch.scratch)
        for name, kind in parameters.items():
            value = launch.arguments[name]
            if kind == "pointer":
                record += self._pointer(value)
            else:
                record += 0, float_bits(value) if kind == "float" else value
        return record

    def _pointer(self, value: Tensor | Packing | np.ndarray | None) -> tuple[int, int]:
        if isinstance(value, Tensor):
            return self._places[value]
        return 0, 0 if value is None else address_of(value.get() if isinstance(value, Packing) else value)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def float_bits(value: float) -> int:
    return int.from_bytes(ctypes.c_float(value), "little")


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
    places = {}
    for tensor in (tensor for step in steps for tensor in step.tensors):
        buffer, start = tensor.buffer, tensor.offset * tensor.dtype.itemsize
        if buffer.constant is not None:
            places[tensor] = Place(0, address_of(buffer.constant) + start)
            continue
        if buffer in plan.offsets:
            buffer, start = arena.buffer, start + plan.offsets[buffer]
        places[tensor] = Place(bases.setdefault(buffer, len(bases) + 1), start)
    functions = [step.function for step in steps if isinstance(step.function, NativeFunction)]
    launches = [launch for function in functions for launch in function.launches]
    function = NativeFunction(functions[0].team, functions[0].cores, launches, places)
    blocks = tuple(Tensor(buffer, shape=(buffer.nbytes or 0,), strides=(1,)) for buffer in bases)
    return Step(function, (), (), blocks, steps[0].node, "Native")
