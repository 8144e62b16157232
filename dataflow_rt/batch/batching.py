"""Decides which rows share a call, and finds the row at fault when a call fails.

Rows share a call only where the compiler has proved them independent. A call is filled up to a budget of
tokens or bytes. Each new shape has to be bound, so lengths and row counts come from short ladders.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

import numpy as np

from dataflow_rt.batch.forward import Forward
from dataflow_rt.batch.groups import Group
from dataflow_rt.batch.layout import Layout
from dataflow_rt.batch.padding import Padding, SequenceAxes, check_padding, trim
from dataflow_rt.errors import Error, ExecutionError, InputError

# What one row can cause. Anything else, such as a full cache, stops the job.
ROW_FAULTS = (InputError, ExecutionError, MemoryError)


@dataclass(frozen=True)
class Budget:
    tokens: int
    nbytes: int
    rows: int
    lengths_per_octave: int
    shortest: int

    def rung(self, length: int) -> int:
        """The length to pad to.

        >>> [DEVICE.rung(length) for length in (3, 17, 33, 64, 65, 200)]
        [16, 32, 48, 64, 96, 256]
        """
        step = max(self.shortest, power_of_two_below(length - 1) // self.lengths_per_octave)
        return -(-length // step) * step


CPU = Budget(tokens=256, nbytes=4 << 20, rows=8192, lengths_per_octave=8, shortest=2)
DEVICE = Budget(tokens=32768, nbytes=16 << 20, rows=65536, lengths_per_octave=2, shortest=16)


def power_of_two_below(number: float) -> int:
    """The largest that is at most the number, and at least 1."""
    return 1 << max(0, int(number).bit_length() - 1)


class Batcher:
    """Owns the verdict on padding, which is reached once in each process."""

    def __init__(self, forward: Forward, rows_per_call: int | None, fill: Mapping[str, int]) -> None:
        self.layout = forward.layout
        self._run = forward
        self._budget = DEVICE if forward.on_device else CPU
        self._most_rows = rows_per_call if self.layout.independent else 1
        self._padding = _possible_padding(self.layout, fill) if self._most_rows != 1 else None
        self._axes: SequenceAxes | None = None
        self._checking = Lock()
        self._longest_run = 0
        self._good_row: Group | None = None

    def rows_per_call(self, row_bytes: int, tokens: int = 0) -> int:
        rows = power_of_two_below(min(self._budget.rows, self._budget.nbytes / max(1, row_bytes)))
        return self._most_rows or (max(1, min(rows, self._budget.tokens // tokens)) if tokens else rows)

    def run(self, groups: Sequence[Group], errors: dict[int, str]) -> Iterator[Group]:
        """The outputs, in any order. A row that fails gets an entry in `errors` instead."""
        kinds = defaultdict(list)
        padding = self._padding
        for group in groups:
            kinds[padding and padding.kind(group)].append(group)
        for kind, alike in kinds.items():
            if padding and kind is not None and self._may_pad(padding, alike):
                yield from self._run_padded(padding, alike, errors)
                continue
            for group in alike:
                step = self._rows_per_call(group, _tokens(group, self.layout))
                for start in range(0, len(group), step):
                    yield from self._run_or_halve(group[start : start + step], step, errors)

    def _rows_per_call(self, group: Group, tokens: int) -> int:
        return self.rows_per_call(sum(array[:1].nbytes for array in group.arrays.values()), tokens)

    def _call(self, batch: Group, usual_rows: int, fill: bool) -> Group:
        """`fill` repeats a row up to the usual count, where spare rows cost less than a new shape."""
        count, arrays = len(batch), batch.arrays
        if fill and count < usual_rows:
            # An eighth of a large call is one more shape, and saves most of the waste.
            filled = usual_rows // 8 if max(count, 8) <= usual_rows // 8 else usual_rows
            arrays = batch[np.minimum(np.arange(filled), count - 1)].arrays
        outputs = Group(batch.rows, {name: array[:count] for name, array in self._run(arrays).items()})
        self._good_row = self._good_row or batch[np.arange(1)]
        return outputs

    def _check_health(self) -> None:
        """A device that has failed makes every row fail, and none of them should be recorded as bad."""
        try:
            if self._good_row:
                self._run(self._good_row.arrays)
        except ROW_FAULTS as cause:
            raise Error(f"the model now fails on a row that it has run before: {cause}") from cause

    def _run_or_halve(self, batch: Group, usual_rows: int, errors: dict[int, str]) -> Iterator[Group]:
        try:
            outputs = self._call(batch, usual_rows, fill=self._run.on_device)
        except ROW_FAULTS as cause:
            if len(batch) == 1:
                self._check_health()
                errors[int(batch.rows[0])] = str(cause) or type(cause).__name__
                return
        else:
            yield outputs
            return
        half = power_of_two_below(len(batch) - 1)
        yield from self._run_or_halve(batch[:half], half, errors)
        yield from self._run_or_halve(batch[half:], half, errors)

    def _run_padded(self, padding: Padding, groups: list[Group], errors: dict[int, str]) -> Iterator[Group]:
        assert self._axes is not None
        waiting = deque(sorted(groups, key=padding.length, reverse=True))
        while waiting:
            needed = padding.length(waiting[0])
            # Never beyond a length that has run, since the model's positions may end there.
            length = min(self._budget.rung(needed), max(needed, self._longest_run))
            rows = self._rows_per_call(waiting[0], length)
            taken = _take(waiting, rows)
            try:
                outputs = self._call(padding.join(taken, length), rows, fill=True)
            except ROW_FAULTS:
                for group in taken:
                    yield from self._run_or_halve(group, 1, errors)
            else:
                self._longest_run = max(self._longest_run, length)
                yield from trim(outputs, self._axes, list(map(len, taken)), list(map(padding.length, taken)))

    def _may_pad(self, padding: Padding, groups: list[Group]) -> bool:
        with self._checking:
            if self._axes is None and self._padding is not None:
                self._check(padding, sorted(groups, key=padding.length))
            return self._axes is not None

    def _check(self, padding: Padding, groups: list[Group]) -> None:
        """Leaves the question open where these rows cannot settle it."""
        longest = padding.length(groups[-1])
        # A constant row, such as silence, may be all that padding leaves alone.
        telling = [
            group[:1]
            for group in groups
            if padding.length(group) < longest and any(_varies(group.arrays[x][0]) for x in padding.fill)
        ]
        if len(telling) < 2:
            return
        rows = [telling[0], telling[max(1, len(telling) // 4)]]
        length = min(longest, 2 * padding.length(rows[-1]) + 8)
        try:
            self._axes = check_padding(padding, rows, length, self._run, self._run.rounding)
        except ROW_FAULTS:
            return
        if self._axes is None:
            self._padding = None


def _possible_padding(layout: Layout, fill: Mapping[str, int]) -> Padding | None:
    mask = layout.mask
    if mask is None or mask.sizes != (None,):
        return None
    along = [slot.name for slot in layout.inputs.values() if slot.sizes and slot.sizes[0] is None]
    return Padding(mask.name, {name: fill.get(name, 0) for name in along})


def _tokens(group: Group, layout: Layout) -> int:
    """The length of a row that is a sequence of integers of any length, or else 0."""
    arrays = [group.arrays[slot.name] for slot in layout.inputs.values() if slot.sizes == (None,)]
    return max((array.shape[1] for array in arrays if array.dtype.kind in "iu"), default=0)


def _varies(row: np.ndarray) -> bool:
    return bool((row != row[:1]).any())


def _take(waiting: deque[Group], count: int) -> list[Group]:
    taken = []
    while waiting and count:
        group = waiting.popleft()
        if len(group) > count:
            waiting.appendleft(group[count:])
            group = group[:count]
        taken.append(group)
        count -= len(group)
    return taken
