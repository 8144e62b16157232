"""When each buffer is first and last used."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from dataflow_rt.scheduler.function import Step
from dataflow_rt.scheduler.tensors import Buffer


class Lifetime(NamedTuple):
    """`nbytes` are needed from step `first` to step `last`, both included."""

    first: int
    last: int
    nbytes: int


def find_lifetimes(steps: Sequence[Step]) -> dict[Buffer, Lifetime]:
    """A buffer lives while any tensor on it is still to be read or written. Constants are left out."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, step in enumerate(steps):
        for tensor in step.tensors:
            if tensor.buffer.constant is None:
                first.setdefault(tensor.buffer, index)
                last[tensor.buffer] = index
    return {buffer: Lifetime(first[buffer], last[buffer], buffer.nbytes or 0) for buffer in first}


def live_bytes(lifetimes: Iterable[Lifetime]) -> list[int]:
    """The bytes live at each step. No plan can be smaller than the largest.

    >>> live_bytes([Lifetime(0, 1, 10), Lifetime(1, 2, 5)])
    [10, 15, 5]
    """
    lifetimes = list(lifetimes)
    changes = [0] * (max((lifetime.last for lifetime in lifetimes), default=-1) + 2)
    for first, last, nbytes in lifetimes:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return list(accumulate(changes))[:-1]
