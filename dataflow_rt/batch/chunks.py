"""Cuts the rows that are still to do into chunks of a few seconds' work.

A longer chunk has closer neighbours in length to pad together, and costs the scheduler less. A shorter one
loses less to a crash. The first are small, and each size follows from the rate measured so far.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from dataflow_rt.batch.batching import power_of_two_below
from dataflow_rt.batch.sources.base import Source

CHUNK_SECONDS = 4.0
CHUNK_BYTES = 8 << 20
FIRST_ROWS = 16
_MOST_ROWS = 1 << 16
_MOST_GROWTH = 16
# A chunk this short is not worth dividing among lanes.
_LEAST_SECONDS = 0.5


@dataclass(frozen=True)
class Chunk:
    start: int
    rows: pa.RecordBatch

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, count: int) -> list[Chunk]:
        step = -(-len(self) // count)
        return [Chunk(self.start + at, self.rows.slice(at, step)) for at in range(0, len(self), step)]


class Chunker:
    def __init__(
        self, source: Source, columns: Sequence[str], gaps: Sequence[range], first_rows: int, most_bytes: int
    ) -> None:
        self.remaining = sum(map(len, gaps))
        self._pieces = _within(source, columns, gaps)
        self._ahead: Chunk | None = None
        self._rows, self._most_bytes = first_rows, most_bytes
        self._least_rows = FIRST_ROWS
        self._measured = [0.0, 0.0, 0.0]

    def take(self, lanes: int) -> Chunk | None:
        """Towards the end chunks shrink, so that the lanes finish together."""
        share = max(self._least_rows, self.remaining // (lanes + 1)) if lanes > 1 else self.remaining
        wanted, room = min(self._rows, _round(share)), self._most_bytes
        taken: list[Chunk] = []
        while wanted and room > 0 and (piece := self._ahead or next(self._pieces, None)):
            self._ahead = piece
            if taken and not _continues(taken[-1], piece):
                break
            count = min(wanted, len(piece), max(1, room * len(piece) // max(1, piece.rows.nbytes)))
            taken.append(Chunk(piece.start, piece.rows.slice(0, count)))
            self._ahead = Chunk(piece.start + count, piece.rows.slice(count)) if count < len(piece) else None
            wanted, room = wanted - count, room - taken[-1].rows.nbytes if self._ahead is None else 0
        if not taken:
            return None
        self.remaining -= sum(map(len, taken))
        return Chunk(taken[0].start, pa.concat_batches([piece.rows for piece in taken]))

    def record(self, rows: int, seconds: float, nbytes: int) -> None:
        """What some rows took, and how much they moved. Each chunk halves the weight of those before it."""
        news = (rows, seconds, nbytes)
        self._measured = [old / 2 + new for old, new in zip(self._measured, news, strict=True)]
        all_rows, all_seconds, all_bytes = self._measured
        if all_rows:
            rate = all_rows / max(all_seconds, 1e-6)
            by_bytes = self._most_bytes * all_rows / max(all_bytes, 1)
            self._rows = _round(min(rate * CHUNK_SECONDS, by_bytes, _MOST_GROWTH * all_rows, _MOST_ROWS))
            self._least_rows = max(1, int(rate * _LEAST_SECONDS))


def _round(rows: float) -> int:
    """Down to 4, 5, 6 or 7 times a power of two, so that few shapes are left over after whole calls."""
    step = power_of_two_below(rows / 4)
    return max(1, int(rows) // step * step)


def _continues(before: Chunk, after: Chunk) -> bool:
    return before.start + len(before) == after.start and before.rows.schema == after.rows.schema


def _within(source: Source, columns: Sequence[str], gaps: Sequence[range]) -> Iterator[Chunk]:
    if not gaps:
        return
    position, index = gaps[0].start, 0
    for batch in source.batches(columns, position):
        end = position + len(batch)
        while index < len(gaps) and gaps[index].start < end:
            start, stop = max(position, gaps[index].start), min(end, gaps[index].stop)
            if start < stop:
                yield Chunk(start, batch.slice(start - position, stop - start))
            if gaps[index].stop > end:
                break
            index += 1
        if index == len(gaps) and end < source.rows:
            return
        position = end
