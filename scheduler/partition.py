"""Cuts a graph of functions into tasks.

A Dask task costs more than most functions do, so a task is as long as it can be without giving up
anything: a whole branch, or the whole graph where branches would not pay. Tasks never span devices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

# What one more task costs on Dask's threaded scheduler, hand-over between threads included.
TASK_SECONDS = 100e-6


@dataclass(frozen=True)
class Node:
    """A function's estimated time on one core. `splits` says that it can use idle cores by itself."""

    predecessors: frozenset[int]
    device: str
    seconds: float
    splits: bool


def partition(nodes: Sequence[Node], threads: int) -> list[list[int]]:
    """Groups of node indices, each group and the list of them in an order that can run."""
    whole = [list(range(len(nodes)))]
    if len({node.device for node in nodes}) > 1:
        return _branches(nodes)
    in_one_task = sum(node.seconds / (threads if node.splits else 1) for node in nodes)
    perfectly_shared = sum(node.seconds for node in nodes) / threads
    if perfectly_shared + 3 * TASK_SECONDS > 0.85 * in_one_task:
        return whole
    groups = _branches(nodes)
    in_branches = max(perfectly_shared, _longest_path(nodes, groups)) + len(groups) * TASK_SECONDS
    return groups if in_branches < 0.85 * in_one_task else whole


def _branches(nodes: Sequence[Node]) -> list[list[int]]:
    """Join neighbours that could not overlap anyway, and cheap ones, wherever that makes no cycle."""
    members = {index: [index] for index in range(len(nodes))}
    seconds = {index: node.seconds for index, node in enumerate(nodes)}
    before = {index: set(node.predecessors) for index, node in enumerate(nodes)}
    after: dict[int, set[int]] = defaultdict(set)
    for index, node in enumerate(nodes):
        for predecessor in node.predecessors:
            after[predecessor].add(index)

    def should_join(early: int, late: int) -> bool:
        if nodes[early].device != nodes[late].device:
            return False
        if len(after[early]) == 1 and (
            seconds[early] < TASK_SECONDS or before[late] - {early} <= before[early]
        ):
            return True
        # Only a group that is complete may be absorbed as cheap: the head of a long branch is cheap too.
        complete = not any(len(before[successor]) == 1 for successor in after[late])
        return len(before[late]) == 1 and seconds[late] < TASK_SECONDS and complete

    def join(early: int, late: int) -> None:
        members[early] += members.pop(late)
        seconds[early] += seconds.pop(late)
        for forward, backward in (after, before), (before, after):
            for neighbour in forward.pop(late, set()):
                backward[neighbour].discard(late)
                if neighbour != early:
                    backward[neighbour].add(early)
                    forward[early].add(neighbour)

    def join_all(chains_only: bool) -> bool:
        joined = False
        for late in list(members):
            for early in sorted(before.get(late, ())):
                is_link = len(before[late]) == 1 == len(after[early])
                if (is_link or not chains_only) and should_join(early, late):
                    join(early, late)
                    joined = True
                    break
        return joined

    join_all(chains_only=True)
    while join_all(chains_only=False):
        pass
    return [sorted(members[group]) for group in TopologicalSorter(before).static_order()]


def _longest_path(nodes: Sequence[Node], groups: Sequence[Sequence[int]]) -> float:
    finish: dict[int, float] = {}
    for group in groups:
        start = max(
            (finish.get(other, 0) for index in group for other in nodes[index].predecessors), default=0
        )
        finish.update(dict.fromkeys(group, start + sum(nodes[index].seconds for index in group)))
    return max(finish.values(), default=0)
