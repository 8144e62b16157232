"""Tensors as descriptions: they get memory later, from a plan.

A tensor is a strided window on a buffer. So a layout is a choice of strides, and a sub-tensor (a
reshaped, transposed or sliced operand, or one part of a Concat) is another window on the same buffer.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Buffer:
    """A run of bytes. One of unknown size is dynamic: it holds whatever its function puts there."""

    name: str
    nbytes: int | None
    constant: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Tensor:
    """Strides and offset count elements."""

    buffer: Buffer
    dtype: np.dtype = field(default=np.dtype(np.uint8))
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    offset: int = 0

    @staticmethod
    def contiguous(name: str, dtype: Any, shape: Sequence[int], constant: Any = None) -> Tensor:
        """A tensor that fills a new buffer, with its last axis innermost."""
        dtype, shape = np.dtype(dtype), tuple(shape)
        buffer = Buffer(name, math.prod(shape) * dtype.itemsize, constant)
        return Tensor(buffer, dtype, shape, contiguous_strides(shape))

    @staticmethod
    def dynamic(name: str, constant: Any = None) -> Tensor:
        return Tensor(Buffer(name, None, constant))

    @property
    def is_dynamic(self) -> bool:
        return self.buffer.nbytes is None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost in memory to innermost."""
        return axis_order(self.shape, self.strides)

    def is_contiguous(self) -> bool:
        if self.strides == (plain_strides := contiguous_strides(self.shape)):
            return True
        pairs = zip(self.shape, self.strides, plain_strides, strict=True)
        return self.size == 0 or all(size == 1 or stride == plain for size, stride, plain in pairs)

    def fills_buffer(self) -> bool:
        """Whether it covers each byte once, in any order of axes."""
        whole = self.size * self.dtype.itemsize == self.buffer.nbytes
        return whole and self.transposed(self.order).is_contiguous()

    def transposed(self, order: Sequence[int]) -> Tensor:
        if order == tuple(range(len(self.shape))):
            return self
        shape, strides = (
            tuple(map(self.shape.__getitem__, order)),
            tuple(map(self.strides.__getitem__, order)),
        )
        return Tensor(self.buffer, self.dtype, shape, strides, self.offset)

    def narrowed(self, axis: int, start: int, length: int) -> Tensor:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return Tensor(self.buffer, self.dtype, shape, self.strides, self.offset + start * self.strides[axis])

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return Tensor(
            self.buffer, self.dtype, tuple(shape), (*[0] * (len(shape) - len(own)), *own), self.offset
        )


# A network's layers repeat their shapes, so binding asks these the same again and again.
@lru_cache(maxsize=256)
def axis_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))


@lru_cache(maxsize=256)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that walk several tensors of one shape in the same order, and each one's strides."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(new[-1] == old[axis] * size for new, old in zip(merged, strides, strict=True)):
            size *= sizes.pop()
            for new in merged:
                new.pop()
        sizes.append(size)
        for new, old in zip(merged, strides, strict=True):
            new.append(old[axis])
    return sizes, merged
