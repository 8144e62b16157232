"""What a source provides, and what a reader of one file does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dataflow_rt.batch.header import Header
from dataflow_rt.batch.recipe import Reading

# A column that a reader may add: why a row could not be read, or null.
FAULT = "\0fault"
BATCH_BYTES = 4 << 20


class Source(ABC):
    header: Header
    rows: int
    digest: str
    """Changes when the files do."""
    folder: str
    """What paths in its cells are relative to."""
    image_column: str | None = None

    @abstractmethod
    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        """These columns, under these names, from a row to the end."""

    def check_columns(self, columns: Sequence[str]) -> None:
        for name in columns:
            self.header.find(name)


@dataclass(frozen=True)
class File:
    system: Any
    path: str
    reading: Reading

    def open(self, mode: str = "rb", **options: Any) -> Any:
        return self.system.open(self.path, mode, **options)


class Reader(ABC):
    """One file of a table. It holds nothing open between calls, since a source may have thousands."""

    faults: tuple[type[Exception], ...] = ()
    """What its library raises for a file that is damaged or of another kind."""
    advice = ""
    """For when a column is missing."""

    def __init__(self, file: File) -> None:
        self.file = file

    @abstractmethod
    def inspect(self) -> tuple[Sequence[str], int]:
        """The names of the columns, and the number of rows."""

    @abstractmethod
    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        """At least these columns, from a row to the end."""

    def explain(self, cause: Exception) -> str:
        return str(cause)


def skipping(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if rows < len(batch):
            yield batch.slice(rows)
        rows = max(0, rows - len(batch))
