"""Memory planners: each gives every lifetime an offset in one arena.

They are interchangeable, and none is trusted: `verifier` checks whatever they return. By default the
smallest plan wins, and the search ends as soon as one meets the lower bound.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from typing import NamedTuple, TypeAlias

from dataflow_rt.scheduler.lifetimes import Lifetime, live_bytes

ALIGNMENT = 64

Planner: TypeAlias = Callable[[Sequence[Lifetime]], list[int]]

# Largest-first visits each pair of buffers that are live together. Past this many for each buffer it is
# left out of the contest, so that planning time stays linear.
_MOST_NEIGHBOURS = 100
_MOST_ATTEMPTS = 16


class Placement(NamedTuple):
    planner: str
    offsets: list[int]
    nbytes: int


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def place(lifetimes: Sequence[Lifetime], planner: str = "auto") -> Placement:
    """The named planner's placement, or the smallest of all.

    >>> chain = [Lifetime(0, 1, 64), Lifetime(1, 2, 64), Lifetime(2, 3, 128)]
    >>> place(chain, "bump").nbytes, place(chain, "first-fit").nbytes, place(chain)
    (256, 256, Placement(planner='largest-first', offsets=[0, 128, 0], nbytes=192))
    """
    lifetimes = [Lifetime(first, last, aligned(nbytes)) for first, last, nbytes in lifetimes]
    bound = max(live_bytes(lifetimes), default=0)
    placements = []
    for name in PLANNERS if planner == "auto" else [planner]:
        if planner == "auto" and name == "largest-first" and _is_crowded(lifetimes):
            continue
        offsets = PLANNERS[name](lifetimes)
        placements.append(Placement(name, offsets, _end(lifetimes, offsets)))
        if placements[-1].nbytes <= bound:
            break
    return min(placements, key=lambda placement: placement.nbytes)


def bump(lifetimes: Sequence[Lifetime]) -> list[int]:
    """One after another, reusing nothing."""
    offsets, end = [], 0
    for lifetime in lifetimes:
        offsets.append(end)
        end += lifetime.nbytes
    return offsets


def first_fit(lifetimes: Sequence[Lifetime]) -> list[int]:
    """In order of first use, each in the lowest gap that holds it, as an allocator would."""
    offsets = [0] * len(lifetimes)
    gaps = [(0, sum(lifetime.nbytes for lifetime in lifetimes))]
    live: list[tuple[int, int, int]] = []
    for index in _by_first_use(lifetimes):
        first, last, nbytes = lifetimes[index]
        while live and live[0][0] < first:
            _add_gap(gaps, *heappop(live)[1:])
        if nbytes:
            at = next(at for at, (start, end) in enumerate(gaps) if end - start >= nbytes)
            start, end = gaps[at]
            gaps[at : at + 1] = [(start + nbytes, end)] if start + nbytes < end else []
            offsets[index] = start
            heappush(live, (last, start, start + nbytes))
    return offsets


def largest_first(lifetimes: Sequence[Lifetime]) -> list[int]:
    """The largest first, each at the lowest offset free of those that it interferes with (onert's WIC).

    Large buffers that leave gaps can push a smaller one past the lower bound. That one then goes first,
    and all are placed again.
    """
    neighbours = _interference(lifetimes)
    bound = max(live_bytes(lifetimes), default=0)
    order = sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].nbytes)
    attempts: list[list[int]] = []
    while len(attempts) < _MOST_ATTEMPTS:
        attempts.append(offsets := _place_in_order(lifetimes, neighbours, order))
        over = [index for index in order if offsets[index] + lifetimes[index].nbytes > bound]
        if not over:
            break
        order = list(dict.fromkeys(over + order))
    return min(attempts, key=lambda offsets: _end(lifetimes, offsets))


# In the order that they are tried, the quickest first.
PLANNERS: dict[str, Planner] = {"bump": bump, "first-fit": first_fit, "largest-first": largest_first}


def _end(lifetimes: Sequence[Lifetime], offsets: Sequence[int]) -> int:
    return max((offset + x.nbytes for offset, x in zip(offsets, lifetimes, strict=True)), default=0)


def _by_first_use(lifetimes: Sequence[Lifetime]) -> list[int]:
    return sorted(range(len(lifetimes)), key=lambda index: lifetimes[index].first)


def _add_gap(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    at = bisect_left(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))


def _is_crowded(lifetimes: Sequence[Lifetime]) -> bool:
    counts = live_bytes(Lifetime(first, last, 1) for first, last, _ in lifetimes)
    return sum(counts[lifetime.first] for lifetime in lifetimes) > _MOST_NEIGHBOURS * len(lifetimes)


def _interference(lifetimes: Sequence[Lifetime]) -> list[list[int]]:
    neighbours: list[list[int]] = [[] for _ in lifetimes]
    live: list[int] = []
    for index in _by_first_use(lifetimes):
        live = [other for other in live if lifetimes[other].last >= lifetimes[index].first]
        for other in live:
            neighbours[other].append(index)
        neighbours[index] += live
        live.append(index)
    return neighbours


def _place_in_order(
    lifetimes: Sequence[Lifetime], neighbours: Sequence[Sequence[int]], order: Sequence[int]
) -> list[int]:
    spans = [(0, 0)] * len(lifetimes)
    for index in order:
        offset, nbytes = 0, lifetimes[index].nbytes
        for start, end in sorted([spans[other] for other in neighbours[index]]):
            if offset + nbytes <= start:
                break
            if end > offset:
                offset = end
        spans[index] = (offset, offset + nbytes)
    return [start for start, _ in spans]
