"""Runs a script of launches without the interpreter lock, on one thread or on several.

Each thread has a lane: its share of every launch's items. A thread that finishes its own takes from the
others. Threads wait for items to be finished, never for each other, so one that starts late, leaves
early or never comes delays nothing.
"""

from __future__ import annotations

from dataflow_rt.backends.cpu.native.layout import (
    ARGUMENT_COUNT,
    HEADER,
    ITEMS,
    KERNEL,
    LINE,
    MAIL,
    MOST_ARGUMENTS,
    SCRATCH_STRIDE,
    Helper,
)
from dataflow_rt.native.compiler import Ints, inline, routine
from dataflow_rt.native.pointers import (
    as_bytes,
    as_ints,
    atomic_add,
    atomic_load,
    call_kernel,
    compare_and_swap,
    is_given,
    pause,
    stack_ints,
    yield_core,
)

_SPINS_BEFORE_YIELDING = 2000
# About a quarter of a millisecond, which spans the Python between two scripts.
_LINGERING_YIELDS = 500
# Each claim is a share of what is left in the lane, so that claims are few and the last ones small.
_CLAIM_DIVISOR = 3


@inline
def _claim(counter: Ints, launch: int, count: int) -> tuple[int, int]:
    """The next range of a lane's `count` items. A counter holds the launch above the items claimed in it."""
    while True:
        seen = atomic_load(counter)
        start = max(seen - (launch << 32), 0)
        if start >= count:
            return 0, 0
        stop = start + max((count - start) // _CLAIM_DIVISOR, 1)
        if compare_and_swap(counter, seen, (launch << 32) + stop):
            return start, stop


@routine
def run(record: Ints, launches: int, state: Ints, busy: Ints, cores: int, lanes: int, lane: int) -> None:
    """Lane 0 is the caller's. `busy` counts the model's working threads; past `cores`, helpers leave."""
    bases = state + LINE * (lanes + 1)
    arguments = stack_ints(MOST_ARGUMENTS)
    finished = 0
    atomic_add(busy, 1)
    for launch in range(launches):
        if lane and atomic_load(busy) > cores:
            break
        kernel, items, count = record[KERNEL], record[ITEMS], record[ARGUMENT_COUNT]
        for index in range(count):
            arguments[index] = bases[record[HEADER + 2 * index]] + record[HEADER + 2 * index + 1]
        scratch = as_bytes(arguments[0] + lane * record[SCRATCH_STRIDE])
        record += HEADER + 2 * count
        if lanes == 1:
            call_kernel(kernel, 0, items, scratch, arguments + 1)
            continue
        finished += items
        if atomic_load(state) >= finished:
            continue
        done = 0
        for turn in range(lanes):
            owner = (lane + turn) % lanes
            first, last = (items * owner + lanes - 1) // lanes, (items * (owner + 1) + lanes - 1) // lanes
            while True:
                start, stop = _claim(state + LINE * (owner + 1), launch, last - first)
                if start == stop:
                    break
                call_kernel(kernel, first + start, first + stop, scratch, arguments + 1)
                done += stop - start
        if done:
            atomic_add(state, done)
        spins = 0
        while atomic_load(state) < finished:
            spins += 1
            pause()
            if spins > _SPINS_BEFORE_YIELDING:
                yield_core()
    atomic_add(busy, -1)


@inline
def _linger(mailbox: Ints) -> None:
    """Run each script that comes to a helper's mailbox soon after the last, which saves waking it."""
    mail = mailbox + MAIL
    while True:
        atomic_add(mailbox, Helper.LINGERING.value - atomic_load(mailbox))
        for _ in range(_LINGERING_YIELDS):
            if atomic_load(mailbox) == Helper.CALLED.value:
                break
            yield_core()
        if compare_and_swap(mailbox, Helper.LINGERING.value, Helper.AWAY.value):
            return
        run(as_ints(mail[0]), mail[1], as_ints(mail[2]), as_ints(mail[3]), mail[4], mail[5], mail[6])


@routine
def run_and_linger(
    record: Ints, launches: int, state: Ints, busy: Ints, cores: int, lanes: int, lane: int, mailbox: Ints
) -> None:
    run(record, launches, state, busy, cores, lanes, lane)
    if is_given(mailbox):
        _linger(mailbox)


@routine
def call_helper(mailbox: Ints) -> None:
    """If the helper has just gone away, it stays so."""
    compare_and_swap(mailbox, Helper.LINGERING.value, Helper.CALLED.value)
