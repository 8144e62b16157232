"""Where a backend's tensors live, and how the host reaches them."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from dataflow_rt.scheduler import recycling
from dataflow_rt.scheduler.errors import Error
from dataflow_rt.scheduler.tensors import Tensor


class Memory(Protocol):
    """One address space. A block is a flat array of bytes in it."""

    def allocate(self, nbytes: int) -> Any:
        """A block for a tensor that leaves its task."""

    def allocate_arena(self, nbytes: int) -> Any:
        """A block that is kept between calls."""

    def view(self, block: Any, tensor: Tensor, start: int) -> Any:
        """The tensor as an array, its buffer being at byte `start` of the block."""

    def block_of(self, array: Any, tensor: Tensor) -> Any:
        """A block that holds the array laid out as the tensor. It copies only if it must."""

    def access(self, array: Any) -> Any:
        """The value for the host to read. Only this and `adopt` synchronise, or copy between devices."""

    def adopt(self, array: Any) -> Any:
        """A host value, in this memory."""


class DeviceMemory(Memory, Protocol):
    """Memory that is not the host's. `access` and `adopt` pass through what is already where it should be."""

    def holds(self, value: Any) -> bool:
        """Whether a value is an array of this memory."""

    def claim(self, value: Any) -> Any:
        """A caller's object as an array of this memory with no copy, or None if it lies elsewhere."""

    def in_order(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function for any thread to run, after the device work that this thread has queued."""

    def apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function whose arguments are complete, so that its work can overlap with other threads'."""


class HostMemory:
    def allocate(self, nbytes: int) -> np.ndarray:
        return recycling.allocate(nbytes) if nbytes in recycling.SIZES else np.empty(nbytes, np.uint8)

    def allocate_arena(self, nbytes: int) -> np.ndarray:
        # Mapped, so that it is aligned and goes back to the system; private, so that a fork gets its own.
        try:
            pages = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as cause:
            raise Error(f"cannot allocate {nbytes:,} bytes for activations: use smaller inputs") from cause
        if hasattr(mmap, "MADV_HUGEPAGE"):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(pages, np.uint8)

    def view(self, block: np.ndarray, tensor: Tensor, start: int) -> np.ndarray:
        if 0 in tensor.shape:
            return np.empty(tensor.shape, tensor.dtype)
        itemsize = tensor.dtype.itemsize
        strides = [stride * itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, tensor.dtype, block, start + tensor.offset * itemsize, strides)

    def block_of(self, array: np.ndarray, tensor: Tensor) -> np.ndarray:
        # Kernels trust these, so they are checked at the last gate, whoever built the task graph.
        if array.shape != tensor.shape or array.dtype != tensor.dtype:
            raise Error(
                f"{tensor.buffer.name!r} should be {tensor.dtype}{list(tensor.shape)}, "
                f"and is {array.dtype}{list(array.shape)}"
            )
        flat = array.transpose(tensor.order).ravel()
        return (flat if flat.flags.aligned else flat.copy()).view(np.uint8)

    def access(self, array: Any) -> Any:
        return array

    def adopt(self, array: Any) -> Any:
        return array


HOST = HostMemory()
