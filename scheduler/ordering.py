"""Chooses the order of a graph's nodes for the lowest peak of live bytes.

Finding the best order is NP-hard, so two that are good on different graphs compete with the given one:
depth first, which finishes one branch before it starts the next, and greedy, which runs whatever adds
the fewest bytes. The given order wins a tie, since its author had the cache in mind.
"""

from __future__ import annotations

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from dataflow_rt.scheduler.lifetimes import Lifetime, live_bytes

# No order goes under what one node needs by itself. This close to that, searching is not worth its time.
_NEAR_ENOUGH = 1.01


class Node(NamedTuple):
    """`buffers` are those that it reads or writes, each once. One lives from its first node to its last."""

    predecessors: Sequence[int]
    buffers: Sequence[int]


def lowest_peak_order(nodes: Sequence[Node], sizes: Sequence[int]) -> list[int]:
    """The nodes' indices in a new order. They come in one that can run.

    Two branches that each swell and shrink, given breadth first:

    >>> nodes = [Node([], [0]), Node([], [1]), Node([0], [0, 2]), Node([1], [1, 3]), Node([2, 3], [2, 3])]
    >>> lowest_peak_order(nodes, sizes=[100, 100, 1, 1])
    [0, 2, 1, 3, 4]
    """
    best = list(range(len(nodes)))
    lowest = peak_bytes(nodes, sizes, best)
    own = [sum([sizes[buffer] for buffer in node.buffers]) for node in nodes]
    for strategy in _depth_first, _greedy:
        if lowest <= _NEAR_ENOUGH * max(own, default=0):
            break
        order = strategy(nodes, sizes)
        if (peak := peak_bytes(nodes, sizes, order)) < lowest:
            best, lowest = order, peak
    return best


def peak_bytes(nodes: Sequence[Node], sizes: Sequence[int], order: Sequence[int]) -> int:
    uses = [(buffer, step) for step, index in enumerate(order) for buffer in nodes[index].buffers]
    first, last = dict(reversed(uses)), dict(uses)
    return max(live_bytes(Lifetime(first[x], last[x], sizes[x]) for x in first), default=0)


def _depth_first(nodes: Sequence[Node], sizes: Sequence[int]) -> list[int]:
    """Of a node's inputs, first the one that needs the most beyond what it leaves (Sethi and Ullman)."""
    needs: list[int] = []
    visits: list[list[int]] = []
    for node in nodes:
        own = set(node.buffers)
        left = {
            other: sum([sizes[buffer] for buffer in nodes[other].buffers if buffer in own])
            for other in node.predecessors
        }
        visits.append([other for _, other in sorted((left[other] - needs[other], other) for other in left)])
        need, held = sum([sizes[buffer] for buffer in own]), 0
        for other in visits[-1]:
            need = max(need, held + needs[other])
            held += left[other]
        needs.append(need)

    seen = {other for node in nodes for other in node.predecessors}
    stack = [(-1, iter([index for index in range(len(nodes)) if index not in seen]))]
    seen.clear()
    order = []
    while stack:
        if (index := next(stack[-1][1], None)) is None:
            order.append(stack.pop()[0])
        elif index not in seen:
            seen.add(index)
            stack.append((index, iter(visits[index])))
    return order[:-1]


def _greedy(nodes: Sequence[Node], sizes: Sequence[int]) -> list[int]:
    successors: list[list[int]] = [[] for _ in nodes]
    users: list[set[int]] = [set() for _ in sizes]
    for index, node in enumerate(nodes):
        for other in node.predecessors:
            successors[other].append(index)
        for buffer in node.buffers:
            users[buffer].add(index)
    waiting = [len(node.predecessors) for node in nodes]
    # What each node would add to the live bytes: the buffers that it starts, less those that it ends.
    growth = [sum([sizes[x] for x in node.buffers if len(users[x]) > 1]) for node in nodes]
    ready = [(growth[index], index) for index, count in enumerate(waiting) if not count]
    heapify(ready)
    started: set[int] = set()
    order: dict[int, None] = {}

    while ready:
        _, index = heappop(ready)
        if index in order:  # Its growth fell, so it was queued again.
            continue
        order[index] = None
        changed = set(successors[index])
        for other in successors[index]:
            waiting[other] -= 1
        for buffer in nodes[index].buffers:
            users[buffer].remove(index)
            if relief := (buffer not in started) + (len(users[buffer]) == 1):
                started.add(buffer)
                changed |= users[buffer]
                for other in users[buffer]:
                    growth[other] -= relief * sizes[buffer]
        for other in changed:
            if not waiting[other]:
                heappush(ready, (growth[other], other))
    return list(order)
