"""The two kinds of function on the GPU: launches, and operators' shared implementations on CuPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cupy

from dataflow_rt.backends.cuda.launching import Launch
from dataflow_rt.backends.cuda.memory import own_lease
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.reference import ReferenceFunction, Unprepared


@dataclass(frozen=True)
class Launched(Unprepared):
    """The launch takes the addresses of the inputs, outputs and scratch, in that order."""

    launch: Launch

    def run(self, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]) -> None:
        """Alone, and to its end. A sequence calls `launch` itself."""
        lease, stream = own_lease(), cupy.cuda.get_current_stream()
        self.launch([array.data.ptr for array in (*inputs, *outputs, *scratch)], lease.lane(stream))
        lease.finish(stream)


@dataclass(frozen=True)
class WithHostParameters(Unprepared):
    """Constant axes and sizes are read from the host, since reading them back would stall the stream."""

    function: ReferenceFunction
    parameters: Mapping[int, Array]

    def run(self, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]) -> None:
        self.function.run([self.parameters.get(at, x) for at, x in enumerate(inputs)], outputs, scratch)
