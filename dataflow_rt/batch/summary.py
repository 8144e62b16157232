"""What a job says of itself: a progress bar while it runs, and a summary at its end."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dataflow_rt.batch.arrow import numpy_values
from dataflow_rt.progress import LOGGER

_ERRORS_SHOWN = 3
# Without a terminal the bar goes to a log, which should not fill up with it.
_LOG_SECONDS = 30.0


@dataclass(frozen=True)
class Summary:
    """The counts cover the whole output, earlier runs included."""

    out: str
    rows: int
    bad_rows: int
    truncated_rows: int
    resumed_rows: int
    """Those that an earlier run had committed."""
    seconds: float
    first_errors: tuple[tuple[int, str], ...]
    """A few of this run's bad rows, counted from 0, with their reasons."""

    def __str__(self) -> str:
        counts = [f"{self.rows - self.bad_rows:,} good", f"{self.bad_rows:,} bad"]
        if self.truncated_rows:
            counts.append(f"{self.truncated_rows:,} truncated")
        new = self.rows - self.resumed_rows
        work = f"{new:,} in {self.seconds:.1f} s, {new / self.seconds:,.1f} a second"
        if self.resumed_rows:
            work = f"{self.resumed_rows:,} were done before" + (f", and {work}" if new else "")
        lines = [f"{self.rows:,} rows in {self.out}: {', '.join(counts)} ({work})"]
        lines += [f"  row {row:,}: {error}" for row, error in self.first_errors]
        if self.bad_rows > len(self.first_errors):
            lines.append("  The column `error` has the reason for every bad row.")
        return "\n".join(lines)


class Progress:
    def __init__(self, bad: int, bar: Any) -> None:
        self.first_errors: list[tuple[int, str]] = []
        self._bad = bad
        self._waiting = False
        self._bar = bar

    def add(self, start: int, errors: pa.ChunkedArray) -> None:
        if errors.null_count < len(errors):
            self._bad += len(errors) - errors.null_count
            rows = numpy_values(errors.combine_chunks().is_valid()).nonzero()[0][:_ERRORS_SHOWN].tolist()
            found = [(start + row, errors[row].as_py()) for row in rows]
            self.first_errors = sorted(self.first_errors + found)[:_ERRORS_SHOWN]
        if self._bar is not None:
            self._annotate(refresh=False)
            self._bar.update(len(errors))

    def show_lanes(self, count: int) -> None:
        if self._bar is not None and self._waiting != (count == 0):
            self._waiting = count == 0
            self._annotate(refresh=True)

    def _annotate(self, refresh: bool) -> None:
        notes = [f"{self._bad:,} bad"] * bool(self._bad) + ["waiting for a worker"] * self._waiting
        self._bar.set_postfix_str(", ".join(notes), refresh)


@contextmanager
def showing_progress(total: int, done: int, bad: int, shown: bool) -> Iterator[Progress]:
    if not shown:
        yield Progress(bad, None)
        return
    from tqdm import tqdm

    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.1 if watched else _LOG_SECONDS
    # Chunks arrive in bursts, so the rate is the mean of the whole run.
    with tqdm(total=total, initial=done, unit=" rows", smoothing=0, miniters=1, mininterval=interval) as bar:
        notices = _AboveTheBar()
        if not LOGGER.hasHandlers():  # Or else the program has a place of its own for them.
            LOGGER.addHandler(notices)
        try:
            yield Progress(bad, bar)
        finally:
            LOGGER.removeHandler(notices)


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)
