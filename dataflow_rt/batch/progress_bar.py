"""What a job shows while it runs, and the first errors, which it keeps for the summary."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from dataflow_rt.batch.arrow import numpy_values
from dataflow_rt.progress import LOGGER

_ERRORS_SHOWN = 3
# Without a terminal the bar goes to a log, which should not fill up with it.
_LOG_SECONDS = 30.0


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
