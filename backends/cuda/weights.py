"""Constants on the GPU: each arrangement is uploaded once, and freed when no binding reads it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary, finalize

import numpy as np

from dataflow_rt.backends.cuda.functions import Launched
from dataflow_rt.backends.cuda.loops import copy_launch
from dataflow_rt.backends.cuda.memory import MEMORY, allocate_unpooled, on_device, transfer
from dataflow_rt.scheduler.tensors import Tensor


class Weights:
    def __init__(self) -> None:
        self._uploaded: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def array(self, value: np.ndarray) -> Any:
        return self._once(value, "", lambda: _upload(value))

    def transposed(self, name: str, value: np.ndarray, order: Sequence[int]) -> Tensor:
        """Contiguous with its axes in `order`. The GPU rearranges it, since the host is far slower."""
        array = self._once(value, tuple(order), lambda: _upload_transposed(value, order))
        return Tensor.contiguous(name, array.dtype, array.shape, array)

    def arranged(
        self, name: str, value: np.ndarray, variant: Hashable, arrange: Callable[[np.ndarray], np.ndarray]
    ) -> Tensor:
        array = self._once(value, variant, lambda: _upload(arrange(value)))
        return Tensor.contiguous(name, array.dtype, array.shape, array)

    @on_device
    def _once(self, value: np.ndarray, variant: Hashable, make: Callable[[], Any]) -> Any:
        key = (value.ctypes.data, value.dtype, value.shape, value.strides, variant)
        if (array := self._uploaded.get(key)) is None:
            self._uploaded[key] = array = make()
            # Keeps the value alive, so that no other can come to have its address.
            finalize(array, id, value)
        return array


def _allocate(dtype: np.dtype, shape: Sequence[int]) -> Any:
    tensor = Tensor.contiguous("", dtype, shape)
    return MEMORY.view(allocate_unpooled(tensor.buffer.nbytes or 0), tensor, 0)


def _upload(value: np.ndarray) -> Any:
    array = _allocate(value.dtype, value.shape)
    transfer(np.ascontiguousarray(value), array.data.ptr, to_device=True)
    return array


def _upload_transposed(value: np.ndarray, order: Sequence[int]) -> Any:
    source = Tensor.contiguous("", value.dtype, value.shape).transposed(order)
    if source.is_contiguous():
        return _upload(value.reshape(source.shape))
    array = _allocate(value.dtype, source.shape)
    launch = copy_launch(source, Tensor.contiguous("", value.dtype, source.shape))
    Launched(launch).run([_upload(value)], [array], [])
    return array
