"""Places the nodes of a graph on devices, each where it would finish earliest.

This is HEFT (Topcuoglu, Hariri and Wu): nodes are taken in order of the longest path still ahead of
them. Being greedy, it can lose to one device alone, so those placements are weighed too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeAlias

# The seconds to move some bytes from one device to another.
Transfer: TypeAlias = Callable[[str, str, int], float]


@dataclass(frozen=True)
class Job:
    """`seconds` lists the devices that may run it, and `reads` the bytes that it takes from earlier jobs."""

    seconds: Mapping[str, float]
    reads: Mapping[int, int]


class Schedule(NamedTuple):
    seconds: float
    devices: tuple[str, ...]


def place_jobs(jobs: Sequence[Job], transfer: Transfer, overlap: bool = True) -> Schedule:
    """The quickest schedule found. Without `overlap`, only one device works at a time.

    >>> branches = [Job({"gpu": 2, "cpu": 3}, {}), Job({"gpu": 2, "cpu": 3}, {})]
    >>> place_jobs([*branches, Job({"gpu": 1}, {0: 8, 1: 8})], lambda *_: 0.5)
    Schedule(seconds=4.5, devices=('gpu', 'cpu', 'gpu'))
    """
    devices = list(dict.fromkeys(device for job in jobs for device in job.seconds))
    order = _by_path_ahead(jobs)
    schedules = [_schedule(jobs, order, transfer, overlap, only) for only in (*devices, None)]
    return min(schedules, key=lambda schedule: schedule.seconds)


def _by_path_ahead(jobs: Sequence[Job]) -> list[int]:
    ahead = [0.0] * len(jobs)
    for index in reversed(range(len(jobs))):
        ahead[index] += fmean(jobs[index].seconds.values())
        for earlier in jobs[index].reads:
            ahead[earlier] = max(ahead[earlier], ahead[index])
    # The sort is stable, so a job that costs nothing still comes before its readers.
    return sorted(range(len(jobs)), key=lambda index: -ahead[index])


def _schedule(
    jobs: Sequence[Job], order: Sequence[int], transfer: Transfer, overlap: bool, only: str | None
) -> Schedule:
    """Each job goes to the device `only` if it may, and otherwise where it finishes first."""
    placed, finish = [""] * len(jobs), [0.0] * len(jobs)
    free_at: dict[str, float] = defaultdict(float)

    def finish_on(job: Job, device: str) -> float:
        arrivals = [
            finish[earlier] + (transfer(placed[earlier], device, nbytes) if placed[earlier] != device else 0)
            for earlier, nbytes in job.reads.items()
        ]
        return max([free_at[device if overlap else ""], *arrivals]) + job.seconds[device]

    for index in order:
        job = jobs[index]
        choices = {device: finish_on(job, device) for device in job.seconds}
        placed[index] = only if only and only in choices else min(choices, key=choices.__getitem__)
        finish[index] = free_at[placed[index] if overlap else ""] = choices[placed[index]]
    return Schedule(max(finish, default=0.0), tuple(placed))
