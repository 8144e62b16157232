"""The GPU's memory, and copies to and from it through pinned staging.

Every task and every copy has finished when it returns. So a value is complete whichever thread or stream
reads it next, and its memory can go back to CuPy's pool as soon as it is dropped.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary, finalize

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from dataflow_rt.backends.cuda.launching import Lane
from dataflow_rt.errors import Error, ExecutionError, InputError
from dataflow_rt.options import usable_cores
from dataflow_rt.scheduler.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels count on this much from the start of any buffer.
LEAST_ALIGNMENT = 16
# One core copies several times more slowly than the bus, so a large array goes in chunks, on several.
# More of them, or smaller chunks, lose more to the interpreter lock than they gain.
_CHUNK_BYTES = 2 << 20
_MOST_COPIERS = 4
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13
_OUT_OF_MEMORY = 2


def is_dense(tensor: Tensor) -> bool:
    """Contiguous, and aligned for the widest loads."""
    return tensor.is_contiguous() and not tensor.offset * tensor.dtype.itemsize % LEAST_ALIGNMENT


def on_device(function: Function) -> Function:
    """Runs it with our card current on this thread, and says what to do when memory runs out."""

    @wraps(function)
    def run(*arguments: Any) -> Any:
        previous = runtime.getDevice()
        runtime.setDevice(0)
        try:
            return function(*arguments)
        except (cupy.cuda.memory.OutOfMemoryError, runtime.CUDARuntimeError) as cause:
            if getattr(cause, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                raise ExecutionError(f"the GPU failed: {cause}") from cause
            free, total = runtime.memGetInfo()
            raise Error(
                f"the GPU has no memory left ({cause}; {free:,} of {total:,} bytes are free): use smaller "
                "inputs, a memory_limit or precision='float16', or close other models"
            ) from cause
        finally:
            if previous:
                runtime.setDevice(previous)

    return cast(Function, run)


def allocate_unpooled(nbytes: int) -> Any:
    """Bytes that go back to the driver when they are dropped."""
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.Memory(max(nbytes, 1)), 0)
    return cupy.ndarray((nbytes,), np.uint8, pointer)


class Lease:
    """What one task at a time runs on: a stream, an arena, and the graphs captured on them.

    It is the block that `allocate_arena` gives, and `data` is where the arena starts.
    """

    # CuPy's pool keeps freed blocks for each stream, so streams are used again and never destroyed.
    _idle_streams: list[Any] = []  # noqa: RUF012

    def __init__(self, nbytes: int) -> None:
        self.data = allocate_unpooled(nbytes).data
        self.graphs: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()
        try:
            self.stream = self._idle_streams.pop()
        except IndexError:
            self.stream = cupy.cuda.Stream(non_blocking=True)
        finalize(self, self._idle_streams.append, self.stream)
        # Pinned, so that a kernel can write it and the host can read it with no copy.
        self._fault = cupyx.zeros_pinned(2, np.int64)
        self._fault_address = self._fault.ctypes.data
        self._nbytes = nbytes

    def __len__(self) -> int:
        return self._nbytes

    def lane(self, stream: Any) -> Lane:
        return Lane(stream.ptr, self._fault_address)

    def finish(self, stream: Any) -> None:
        """Wait for the stream, and raise what its kernels reported."""
        stream.synchronize()
        if self._fault[0]:
            culprit, value = self._fault.tolist()
            self._fault[:] = 0
            raise ExecutionError(_FAULTS[culprit - 1].replace("\0", str(value), 1))


_FAULTS: list[str] = []
_FAULTS_LOCK = threading.Lock()


@cache
def fault_number(message: str) -> int:
    """What a kernel reports to raise this message, with the bad value in place of its first NUL."""
    with _FAULTS_LOCK:
        _FAULTS.append(message)
        return len(_FAULTS)


class _PerThread(threading.local):
    lease: Lease | None = None
    staging: Any = None


_THREAD = _PerThread()


def own_lease() -> Lease:
    """This thread's lease with no arena, for work outside any task."""
    if _THREAD.lease is None:
        _THREAD.lease = Lease(0)
    return _THREAD.lease


def transfer(host: np.ndarray, address: int, to_device: bool) -> None:
    """Copy between a contiguous host array and device memory, after what the current stream holds."""
    flat = host.reshape(-1).view(np.uint8)
    stream = cupy.cuda.get_current_stream()
    if flat.size <= _CHUNK_BYTES:
        return _copy_chunk(flat, address, to_device, stream)
    stream.synchronize()

    @on_device
    def copy(start: int) -> None:
        _copy_chunk(flat[start : start + _CHUNK_BYTES], address + start, to_device, own_lease().stream)

    for _ in _copiers().map(copy, range(0, flat.size, _CHUNK_BYTES)):
        pass


@cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), _MOST_COPIERS), "dataflow-rt-copy")


def _copy_chunk(chunk: np.ndarray, address: int, to_device: bool, stream: Any) -> None:
    if not chunk.size:
        return
    if _THREAD.staging is None:
        pinned = cupyx.empty_pinned(_CHUNK_BYTES, np.uint8)
        _THREAD.staging = (pinned, pinned.ctypes.data)
    pinned, staging = _THREAD.staging
    if to_device:
        pinned[: chunk.size] = chunk
        runtime.memcpyAsync(address, staging, chunk.size, runtime.memcpyHostToDevice, stream.ptr)
        stream.synchronize()
    else:
        runtime.memcpyAsync(staging, address, chunk.size, runtime.memcpyDeviceToHost, stream.ptr)
        stream.synchronize()
        chunk[:] = pinned[: chunk.size]


@dataclass(frozen=True)
class CudaMemory:
    """The first visible card's. A block is any array that starts where its buffer does."""

    def allocate(self, nbytes: int) -> Any:
        return cupy.ndarray((nbytes,), np.uint8)

    @on_device
    def allocate_arena(self, nbytes: int) -> Lease:
        return Lease(nbytes)

    def view(self, block: Any, tensor: Tensor, start: int) -> Any:
        if 0 in tensor.shape:
            return cupy.ndarray(tensor.shape, tensor.dtype)
        itemsize = tensor.dtype.itemsize
        strides = tuple(stride * itemsize for stride in tensor.strides)
        return cupy.ndarray(
            tensor.shape, tensor.dtype, block.data + (start + tensor.offset * itemsize), strides
        )

    def block_of(self, array: Any, tensor: Tensor) -> Any:
        if array.shape != tensor.shape or array.dtype != tensor.dtype:
            raise Error(
                f"{tensor.buffer.name!r} should be {tensor.dtype}{list(tensor.shape)}, "
                f"and is {array.dtype}{list(array.shape)}"
            )
        array = array.transpose(tensor.order)
        return array if array.flags.c_contiguous and not array.data.ptr % LEAST_ALIGNMENT else array.copy()

    def holds(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray)

    def claim(self, value: Any) -> Any:
        if not isinstance(value, cupy.ndarray):
            if type(value) is np.ndarray or not hasattr(value, "__dlpack_device__"):
                return None
            if value.__dlpack_device__()[0] not in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
                return None
            try:  # The producer orders its work before the current stream's.
                value = cupy.from_dlpack(value)
            except (BufferError, RuntimeError, TypeError) as cause:
                raise InputError(
                    f"an input of type {type(value).__name__} cannot be read: {cause}"
                ) from cause
        if value.data.device_id > 0:
            raise InputError(
                f"an input is on GPU {value.data.device_id}, and models run on GPU 0; "
                "choose the card with CUDA_VISIBLE_DEVICES"
            )
        return value

    def access(self, array: Any) -> Any:
        if isinstance(array, list):
            return list(map(self.access, array))
        return _download(array) if isinstance(array, cupy.ndarray) else array

    def adopt(self, array: Any) -> Any:
        if isinstance(array, np.ndarray | np.generic) and not array.dtype.hasobject:
            return _upload(array)
        return list(map(self.adopt, array)) if isinstance(array, list) else array

    def in_order(self, function: Callable[..., Any]) -> Callable[..., Any]:
        stream = cupy.cuda.get_current_stream()
        if stream.ptr == runtime.streamPerThread:  # On another thread, that handle names another stream.
            stream.synchronize()
            stream = cupy.cuda.Stream.null
        return _OnStream(function, stream)

    @on_device
    def apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with own_lease().stream:
            return function(*arguments)


@on_device
def _upload(array: Any) -> Any:
    result = cupy.ndarray(array.shape, array.dtype)
    transfer(np.ascontiguousarray(array), result.data.ptr, to_device=True)
    return result


@on_device
def _download(array: Any) -> np.ndarray:
    result = np.empty(array.shape, array.dtype)
    source = array if array.flags.c_contiguous else array.copy()
    transfer(result, source.data.ptr, to_device=False)
    return result


@dataclass(frozen=True)
class _OnStream:
    function: Callable[..., Any]
    stream: Any

    @on_device
    def __call__(self, *arguments: Sequence[Any]) -> Any:
        with self.stream:
            result = self.function(*arguments)
        self.stream.synchronize()
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return MEMORY.in_order, (self.function,)


MEMORY = CudaMemory()
