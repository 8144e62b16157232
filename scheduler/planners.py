"""Memory planners: each gives every lifetime an offset in one arena."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from dataflow_rt.scheduler.lifetimes import Lifetime

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def largest_first(lifetimes: Sequence[Lifetime]) -> list[int]:
    """Place the largest first, each at the lowest offset free of those that it interferes with."""
    offsets = [0] * len(lifetimes)
    neighbours = _interference(lifetimes)
    placed = [False] * len(lifetimes)
    for index in sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].nbytes):
        taken = ((offsets[other], lifetimes[other].nbytes) for other in neighbours[index] if placed[other])
        offsets[index] = _lowest_gap(taken, lifetimes[index].nbytes)
        placed[index] = True
    return offsets


def _interference(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    neighbours: list[list[int]] = [[] for _ in lifetimes]
    live: list[int] = []
    for index in sorted(range(len(lifetimes)), key=lambda index: lifetimes[index].first):
        live = [other for other in live if lifetimes[other].last >= lifetimes[index].first]
        for other in live:
            neighbours[other].append(index)
        neighbours[index] += live
        live.append(index)
    return neighbours


def _lowest_gap(taken: Iterable[tuple[int, int]], nbytes: int) -> int:
    offset = 0
    for start, length in sorted(taken):
        if offset + nbytes <= start:
            break
        offset = max(offset, aligned(start + length))
    return offset
