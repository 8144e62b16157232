"""Launches: work that is queued on a stream from raw addresses, allocates nothing, and so can be captured."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import cupy
from cuda.bindings import driver

from dataflow_rt.backends.cuda.compiling import start_compiling
from dataflow_rt.errors import ExecutionError


class Lane(NamedTuple):
    """A stream's handle, and the address at which kernels report bad data."""

    stream: int
    fault: int


Launch: TypeAlias = Callable[[Sequence[int], Lane], None]


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    most_shared_bytes: int


@cache
def card() -> Card:
    device = cupy.cuda.Device(0)
    attributes = device.attributes
    return Card(
        int(device.compute_capability),
        attributes["MultiProcessorCount"],
        attributes["MaxSharedMemoryPerBlockOptin"] - 2048,  # Less what kernels declare for themselves.
    )


def checked(status: Any, result: Any = None) -> Any:
    if status:
        raise ExecutionError(f"the CUDA driver reports {status.name}")
    return result


class Kernel:
    """The function `run` of a source, which starts compiling now and is waited for at its first launch.

    It takes one structure of 64-bit words: any tensor maps, addresses, the fault's address, and numbers.
    """

    def __init__(
        self,
        source: str,
        grid: tuple[int, int],
        block: tuple[int, int],
        numbers: Sequence[int],
        shared_bytes: int = 0,
    ) -> None:
        """The blocks along the grid's second axis make a cluster."""
        self._source, self._grid, self._block, self._shared_bytes = source, grid, block, shared_bytes
        # The driver reads the structure with its padding.
        self._numbers = array("q", [*numbers, *[0] * 8])
        self._last: tuple[int, Any] = (-1, None)
        start_compiling(source, _architecture())

    def __call__(self, addresses: Sequence[int], lane: Lane) -> None:
        stream, configuration = self._last
        if stream != lane.stream:
            configuration = self._configure(lane.stream)
            self._last = (lane.stream, configuration)
        # The first word is the list of parameters, and points at the rest.
        words = array("q", [0, *addresses, lane.fault]) + self._numbers
        start = words.buffer_info()[0]
        words[0] = start + 8
        checked(*driver.cuLaunchKernelEx(configuration, self._function, start, 0))

    @cached_property
    def _function(self) -> Any:
        return _load(self._source, self._shared_bytes > 0)

    def _configure(self, stream: int) -> Any:
        kinds, attributes = driver.CUlaunchAttributeID, []
        if card().capability >= 90:  # See wait_for_inputs in the prelude.
            attributes.append(early := driver.CUlaunchAttribute())
            early.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        if self._grid[1] > 1:
            attributes.append(cluster := driver.CUlaunchAttribute())
            cluster.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            sizes = cluster.value.clusterDim
            sizes.x, sizes.y, sizes.z = 1, self._grid[1], 1
        result = driver.CUlaunchConfig()
        result.gridDimX, result.gridDimY, result.gridDimZ = *self._grid, 1
        result.blockDimX, result.blockDimY, result.blockDimZ = *self._block, 1
        result.sharedMemBytes, result.hStream = self._shared_bytes, driver.CUstream(stream)
        result.attrs, result.numAttrs = attributes, len(attributes)
        return result


def _architecture() -> str:
    return "sm_90a" if card().capability == 90 else f"sm_{card().capability}"


@cache
def _load(source: str, has_shared_memory: bool) -> Any:
    module = checked(*driver.cuModuleLoadData(start_compiling(source, _architecture()).result()))
    function = checked(*driver.cuModuleGetFunction(module, b"run"))
    if has_shared_memory:
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(*driver.cuFuncSetAttribute(function, limit, card().most_shared_bytes))
    return function


def in_turn(*launches: Launch) -> Launch:
    def launch(addresses: Sequence[int], lane: Lane) -> None:
        for each in launches:
            each(addresses, lane)

    return launch


def picking(inner: Launch, positions: Sequence[int]) -> Launch:
    """A launch that takes some of the addresses."""
    return lambda addresses, lane: inner([addresses[position] for position in positions], lane)


def capture(stream: Any, queue: Callable[[], None]) -> Any:
    """The CUDA graph of what `queue` launches on the stream."""
    stream.begin_capture()
    try:
        queue()
    finally:
        graph = stream.end_capture()
    return graph


def float_word(value: float) -> int:
    return int(struct.unpack("<I", struct.pack("<f", value))[0])


def blocks_for(count: int, each: int) -> int:
    return -(-count // each)


def index_type(count: int) -> str:
    """Division is several times quicker in 32 bits."""
    return "unsigned" if count < 1 << 31 else "unsigned long long"


def pack_size(count: int, itemsize: int) -> int:
    """The most elements in 16 bytes, and at most 8, that divide a count."""
    return next(size for size in (8, 4, 2, 1) if count % size == 0 and size * itemsize <= 16)
