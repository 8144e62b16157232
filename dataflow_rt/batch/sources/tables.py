"""Files of rows, one after another, as one table."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from urllib.parse import unquote

import pyarrow as pa

from dataflow_rt.batch.arrow import string_array
from dataflow_rt.batch.header import Header
from dataflow_rt.batch.locations import is_local
from dataflow_rt.batch.recipe import Reading
from dataflow_rt.batch.sources.base import FAULT, File, Reader, Source
from dataflow_rt.batch.sources.listing import Entry, Listing
from dataflow_rt.errors import InputError
from dataflow_rt.extras import require

_READERS = {
    "parquet": "parquet.ParquetReader",
    "csv": "delimited.CsvReader",
    "tsv": "delimited.TsvReader",
    "jsonl": "json_lines.JsonLinesReader",
    "npy": "arrays.NpyReader",
    "npz": "arrays.NpzReader",
}
# Up to this size a source is known by its content, so that it may be copied or written again.
_MOST_HASHED_BYTES = 256 << 20
_REMOTE_REQUESTS = 16


@dataclass(frozen=True)
class _Member:
    entry: Entry
    reader: Reader
    header: Header
    rows: int
    partition: dict[str, str]
    """The columns that its folders' names give, as in year=2024."""


class Tables(Source):
    def __init__(self, listing: Listing, reading: Reading) -> None:
        self._listing = listing
        if listing.format in ("csv", "tsv"):
            require("reading CSV", "duckdb")
        module, name = _READERS[listing.format].split(".")
        kind = getattr(import_module(f"{__package__}.{module}"), name)
        entries = list(listing)
        readers = [kind(File(listing.system, listing.path(entry), reading)) for entry in entries]
        with ThreadPoolExecutor(1 if is_local(listing.system) else _REMOTE_REQUESTS) as pool:
            self._members = list(pool.map(_inspect, entries, readers))
        self.header = next((x.header for x in self._members if x.rows), self._members[0].header)
        self.rows = sum(member.rows for member in self._members)
        self.folder = listing.folder
        self.digest = self._digest()

    def check_columns(self, columns: Sequence[str]) -> None:
        super().check_columns(columns)
        for member in self._members:
            for name in columns if member.rows else ():
                member.header.find(name)

    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        for member in self._members:
            if start < member.rows:
                yield from self._read(member, columns, start)
            start = max(0, start - member.rows)

    def _read(self, member: _Member, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        found = [member.header.find(name) for name in columns]
        stored = [name for name in dict.fromkeys(found) if name not in member.partition]
        self._check_unchanged(member)
        with _explained(member.reader):
            for batch in member.reader.batches(stored, start):
                arrays = [
                    batch[name] if name in stored else string_array([member.partition[name]] * len(batch))
                    for name in found
                ]
                extra = [FAULT] if FAULT in batch.schema.names else []
                yield pa.RecordBatch.from_arrays([*arrays, *map(batch.column, extra)], [*columns, *extra])
                start += len(batch)
        self._check_unchanged(member, start == member.rows)

    def _check_unchanged(self, member: _Member, as_counted: bool = True) -> None:
        if not (as_counted and self._listing.is_unchanged(member.entry)):
            raise InputError(
                f"{member.reader.file.path} changed while the job ran; start again with --overwrite"
            )

    def _digest(self) -> str:
        digest = hashlib.sha256()
        by_content = 0 < sum(member.entry.size for member in self._members) <= _MOST_HASHED_BYTES
        for member in self._members:
            name, size, stamp = member.entry
            if by_content and (is_local(self._listing.system) or not stamp):
                with member.reader.file.open() as file:
                    stamp = hashlib.file_digest(file, "sha256").hexdigest()
            digest.update(ascii((name if self._members[1:] else "", size, stamp)).encode())
        return digest.hexdigest()


def _inspect(entry: Entry, reader: Reader) -> _Member:
    with _explained(reader):
        names, rows = reader.inspect()
    pairs = [folder.split("=", 1) for folder in entry.name.split("/")[:-1] if "=" in folder]
    partition = {name: unquote(value) for name, value in pairs if name not in names}
    return _Member(entry, reader, Header((*names, *partition), entry.name, reader.advice), rows, partition)


@contextmanager
def _explained(reader: Reader) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = (OSError, EOFError, *reader.faults)
    try:
        yield
    except faults as cause:
        raise InputError(f"cannot read {reader.file.path}: {reader.explain(cause)}") from cause
