"""Cutting into tasks, on graphs drawn by hand. Each node lists those that it reads."""

import random

import pytest

from dataflow_rt.scheduler.partition import TASK_SECONDS, Node, partition

LONG, BRIEF = 1000 * TASK_SECONDS, TASK_SECONDS / 100


def cut(reads, seconds=LONG, threads=2, splits=False, devices=None):
    seconds = seconds if isinstance(seconds, list) else [seconds] * len(reads)
    columns = zip(reads, devices or "a" * len(reads), seconds, strict=True)
    return partition([Node(frozenset(read), device, time, splits) for read, device, time in columns], threads)


#     1 - 2
#    /     \
#   0       5
#    \     /
#     3 - 4
DIAMOND = [[], [0], [1], [0], [3], [2, 4]]


def test_a_chain_is_one_task():
    assert cut([[], [0], [1], [2]]) == [[0, 1, 2, 3]]


def test_each_long_branch_is_a_task():
    assert sorted(cut(DIAMOND)) == [[0], [1, 2], [3, 4], [5]]


@pytest.mark.parametrize("reason", [{"threads": 1}, {"seconds": BRIEF}, {"splits": True}], ids=str)
def test_branches_that_would_not_pay_stay_together(reason):
    assert cut(DIAMOND, **reason) == [[0, 1, 2, 3, 4, 5]]


def test_a_branch_beside_a_far_longer_one_is_not_worth_a_task():
    assert len(cut(DIAMOND, [LONG, 50 * LONG, LONG, LONG, LONG, LONG])) == 1


def test_a_cheap_root_joins_its_reader():
    #   0   2
    #   |   |
    #   1   3
    #    \ /
    #     5 - 4
    groups = cut([[], [0], [], [2], [], [1, 3, 4]], [BRIEF, LONG, BRIEF, LONG, BRIEF, LONG / 10])
    assert sorted(groups) == [[0, 1], [2, 3], [4, 5]]


def test_a_detour_to_another_device_is_not_joined_into_a_cycle():
    #   0 ----- 2
    #    \     /
    #      (1)
    assert cut([[], [0], [0, 1]], BRIEF, devices="aba") == [[0], [1], [2]]


def test_any_partition_can_run_and_keeps_devices_apart():
    rng = random.Random(0)
    for _ in range(500):
        count = rng.randint(1, 25)
        reads = [rng.sample(range(index), min(index, rng.randint(0, 3))) for index in range(count)]
        devices = rng.choices(rng.choice(["a", "ab"]), k=count)
        groups = cut(reads, rng.choices([LONG, BRIEF], k=count), rng.randint(1, 5), devices=devices)
        order = [index for group in groups for index in group]
        assert sorted(order) == list(range(count))
        assert all(order.index(read) < order.index(index) for index in order for read in reads[index])
        assert all(len({devices[index] for index in group}) == 1 for group in groups)
