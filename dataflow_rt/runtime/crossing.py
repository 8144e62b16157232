"""Carries a call's inputs and outputs between the caller and a model that uses a device.

Outputs come back on the device if any input was there, and otherwise on the host. A model that uses only
host memory has no crossing, and pays nothing for this.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.runtime.interface import convert_input
from dataflow_rt.scheduler.memory import HOST, DeviceMemory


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
