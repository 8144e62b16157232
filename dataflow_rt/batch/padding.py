"""Pads sequences to one length, and finds out whether a model's results survive that.

A mask is not enough: wav2vec2 takes one, and still normalises over the padding. So a few real rows run
both alone and padded, and rows of different lengths share a call only if the two agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dataflow_rt.batch.groups import Arrays, Group


@dataclass(frozen=True)
class Padding:
    mask: str
    fill: Mapping[str, int]
    """The value that pads each input that runs along the sequence."""

    def length(self, group: Group) -> int:
        return group.arrays[self.mask].shape[1]

    def kind(self, group: Group) -> tuple[object, ...] | None:
        """What groups must share to be padded together. None where a row's sequences differ in length."""
        if any(group.arrays[name].shape[1] != self.length(group) for name in self.fill):
            return None
        return tuple((x.dtype, x.shape[1 + (name in self.fill) :]) for name, x in group.arrays.items())

    def join(self, groups: Sequence[Group], length: int) -> Group:
        arrays = {}
        for name, first in groups[0].arrays.items():
            pieces = [group.arrays[name] for group in groups]
            if name not in self.fill:
                arrays[name] = np.concatenate(pieces)
                continue
            shape = (sum(map(len, pieces)), length, *first.shape[2:])
            arrays[name], start = np.full(shape, self.fill[name], first.dtype), 0
            for piece in pieces:
                arrays[name][start : start + len(piece), : piece.shape[1]] = piece
                start += len(piece)
        return Group(np.concatenate([group.rows for group in groups]), arrays)


# For each output, the axes that run along the sequence.
SequenceAxes = Mapping[str, tuple[int, ...]]


def trim(
    outputs: Group, axes: SequenceAxes, counts: Sequence[int], lengths: Sequence[int]
) -> Iterator[Group]:
    """Undo `join` on its outputs, given the number of rows and the length of each group that went in."""
    if not any(axes.values()):
        yield outputs
        return
    start = 0
    for count, length in zip(counts, lengths, strict=True):
        group = outputs[start : start + count]
        yield Group(group.rows, {name: _cut(x, axes[name], length) for name, x in group.arrays.items()})
        start += count


def check_padding(
    padding: Padding, rows: Sequence[Group], length: int, run: Callable[[Arrays], Arrays], tolerance: float
) -> SequenceAxes | None:
    """Run single rows alone, and together at a greater length. None if any result differs."""
    together = run(padding.join(rows, length).arrays)
    axes: dict[str, tuple[int, ...]] = {}
    for index, row in enumerate(rows):
        for name, alone in run(row.arrays).items():
            padded = together[name][index : index + 1]
            sizes = enumerate(zip(alone.shape, padded.shape, strict=False))
            found = tuple(axis for axis, pair in sizes if axis and pair == (padding.length(row), length))
            if axes.setdefault(name, found) != found:
                return None
            if not _agree(_cut(padded, found, padding.length(row)), alone, tolerance):
                return None
    return axes


def _cut(array: np.ndarray, axes: tuple[int, ...], length: int) -> np.ndarray:
    return array[tuple(slice(length if axis in axes else None) for axis in range(array.ndim))]


def _agree(padded: np.ndarray, alone: np.ndarray, tolerance: float) -> bool:
    if padded.shape != alone.shape or "float" not in alone.dtype.name:
        return np.array_equal(padded, alone)
    padded, alone = padded.astype(np.float64), alone.astype(np.float64)
    return bool(np.abs(padded - alone).sum() <= tolerance * np.abs(alone).sum())
