"""Carries a call's inputs and outputs between the caller and a model that uses a device.

Outputs come back on the device if any input was there, and otherwise on the host. A model that uses only
host memory has no crossing, and pays nothing for this.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.lowering.reference import copy_value
from dataflow_rt.runtime.interface import convert_input
from dataflow_rt.scheduler.memory import HOST, DeviceMemory

Execute = Callable[[list[Array]], dict[str, Array]]

# From this size, uploading a submitted input is quicker than copying it on the host.
_LEAST_UPLOADED_BYTES = 4 << 20


@dataclass(frozen=True)
class Crossing:
    """A device's tasks adopt host values themselves. `read_on_host` lists what the other tasks read."""

    device: DeviceMemory
    read_on_host: tuple[int, ...]

    def convert_input(self, operand: Operand, value: Any) -> Array:
        array = None if operand.type.container else self.device.claim(value)
        if array is None:
            return convert_input(operand, value)
        if operand.type.dtype is None or array.dtype == operand.type.dtype:
            return array
        # The host has the rules on which conversions keep a value's meaning.
        return self.device.adopt(convert_input(operand, self.device.access(array)))

    def is_on_device(self, values: Sequence[Array]) -> bool:
        return any(map(self.device.holds, values))

    def arrive(self, values: Sequence[Array]) -> list[Array]:
        values = list(values)
        for index in self.read_on_host:
            values[index] = self.device.access(values[index])
        return values

    def run(self, run: Callable[[Sequence[Array]], list[Array]], values: Sequence[Array]) -> list[Array]:
        results = run(self.arrive(values) if self.read_on_host else values)
        return list(map(self.device.adopt if self.is_on_device(values) else self.device.access, results))

    def call_on_copy(self, execute: Execute, values: list[Array]) -> tuple[Any, ...]:
        """A function and its arguments, for another thread to run on a copy of the values."""
        if self.is_on_device(values):
            copies = copy_value(values)
            return self.device.in_order(execute), copies
        is_plain = not self.read_on_host and all(isinstance(value, np.ndarray) for value in values)
        if is_plain and sum(value.nbytes for value in values) >= _LEAST_UPLOADED_BYTES:
            return self.device.apart, self._to_host, execute, self.device.adopt(values)
        return execute, copy_value(values)

    def _to_host(self, execute: Execute, values: list[Array]) -> dict[str, Array]:
        return {name: self.device.access(value) for name, value in execute(values).items()}


def find_crossing(graph: Graph, backends: Mapping[str, Backend]) -> Crossing | None:
    devices = {name: backend.memory for name, backend in backends.items() if backend.memory is not HOST}
    if not devices:
        return None
    if len(set(devices.values())) > 1:
        raise Error(f"a model can use one device beside the host, and has {', '.join(devices)}")
    read = {
        x for operation in graph.operations if operation.backend not in devices for x in operation.operands
    }
    device: Any = next(iter(devices.values()))
    return Crossing(device, tuple(index for index, operand in enumerate(graph.inputs) if operand in read))
