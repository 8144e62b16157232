"""The output folder: Parquet parts named by their first row, and a record of the job that writes them.

A part appears whole or not at all, so the parts alone say which rows are done. Until all are, the folder
holds a marker that is named like a part and is not one. Every Parquet reader fails on it, with its name.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dataflow_rt.batch.arrow import numpy_values
from dataflow_rt.batch.identity import Identity, differences
from dataflow_rt.batch.locations import is_local, resolve
from dataflow_rt.batch.ownership import LOCK, owning
from dataflow_rt.batch.schemas import ERROR, TRUNCATED, conform, widen
from dataflow_rt.errors import Error

FORMAT = 1
JOB = "_job.json"
UNFINISHED = "0-UNFINISHED-run-the-job-again-to-resume.parquet"
RESUMABLE = "What was committed is kept, and the same command resumes"
_DRAFT = ".draft"
_PART = re.compile(r"part-(\d{12})\.parquet")
_MARKER_TEXT = b"The job that writes this folder has not finished. Run the same command again to resume it.\n"
_PARTS_READ_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class Part:
    rows: range
    bad: int
    truncated: int
    schema: pa.Schema

    @staticmethod
    def of(start: int, table: pa.Table, schema: pa.Schema) -> Part:
        flags = table[TRUNCATED].chunks if table.schema.get_field_index(TRUNCATED) >= 0 else []
        truncated = sum(int(numpy_values(x).sum()) for x in flags if pa.types.is_boolean(x.type))
        return Part(range(start, start + len(table)), len(table) - table[ERROR].null_count, truncated, schema)


def as_parquet(start: int, table: pa.Table) -> tuple[Part, pa.Buffer]:
    sink = pa.BufferOutputStream()
    # Floats have neither repeats nor useful bounds, and looking for them is most of the time to write.
    flat = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    codecs = dict.fromkeys(flat, "snappy")
    pq.write_table(table, sink, use_dictionary=flat, write_statistics=flat, compression=codecs)
    return Part.of(start, table, table.schema), sink.getvalue()


class Output:
    def __init__(self, system: Any, folder: str, check_ownership: Callable[[], None]) -> None:
        self._system = system
        self._folder = folder
        self._check_ownership = check_ownership
        self.parts: dict[int, Part] = {}
        self.schema = pa.schema([])

    def begin(self, identity: Identity, overwrite: bool) -> list[range]:
        """The rows that are still to do."""
        names = _list(self._system, self._folder)
        starts = sorted(int(match[1]) for name in names if (match := _PART.fullmatch(name)))
        if starts and not overwrite:
            self._check_same_job(identity)
            with ThreadPoolExecutor(_PARTS_READ_AT_ONCE) as pool:
                for part in pool.map(self._read_part, starts):
                    self._note(part)
        gaps = self._gaps(identity["rows"])
        if gaps or not self.parts:
            self._write(UNFINISHED, _MARKER_TEXT)
        if not self.parts:
            for start in starts:
                self._system.rm_file(self._path(_part_name(start)))
            self._write(JOB, json.dumps({"format": FORMAT, **identity}, indent=2).encode())
        return gaps

    def conformed(self, table: pa.Table) -> pa.Table:
        """With the columns of all parts so far, which its own have joined."""
        self.schema = widen(self.schema, table.schema)
        return conform(table, self.schema)

    def commit(self, part: Part, contents: pa.Buffer) -> None:
        self._write(_part_name(part.rows.start), memoryview(contents))
        self._note(part)

    def finish(self, rows: int, expected: pa.Schema) -> None:
        """Give all parts the same columns, with those `expected` among them even if no row was good."""
        assert not self._gaps(rows), "a job finishes only when every row is committed"
        self.schema = widen(self.schema, pa.schema([x for x in expected if x.name not in self.schema.names]))
        if not self.parts:  # Readers need a part to learn the columns from.
            self.commit(*as_parquet(0, pa.Table.from_batches([], self.schema)))
        for start in [start for start, part in self.parts.items() if part.schema != self.schema]:
            with self._system.open(self._path(_part_name(start))) as stream:
                table = pq.ParquetFile(stream).read()
            self.commit(*as_parquet(start, self.conformed(table)))
        self._check_ownership()
        with suppress(FileNotFoundError):
            self._system.rm_file(self._path(UNFINISHED))

    def _note(self, part: Part) -> None:
        self.schema = widen(self.schema, part.schema)
        self.parts[part.rows.start] = part

    def _gaps(self, rows: int) -> list[range]:
        gaps, position = [], 0
        for done in [*(self.parts[start].rows for start in sorted(self.parts)), range(rows, rows)]:
            if done.start < position:
                raise Error(
                    f"the parts in {self._folder} overlap at row {done.start}; start again with --overwrite"
                )
            gaps.append(range(position, done.start))
            position = done.stop
        return [gap for gap in gaps if gap]

    def _check_same_job(self, identity: Identity) -> None:
        try:
            stored = json.loads(self._system.cat_file(self._path(JOB)))
            if stored["format"] > FORMAT:
                raise Error(
                    f"{self._folder} was written by a later release of dataflow-rt; upgrade to resume it"
                )
            changes = differences(stored, identity)
        except (ValueError, KeyError, TypeError) as cause:
            raise Error(f"{self._path(JOB)} is damaged; start again with --overwrite") from cause
        if changes:
            raise Error(
                f"{self._folder} holds the results of another job: {'; '.join(changes)}. "
                "Choose another folder, or replace those results with --overwrite"
            )

    def _read_part(self, start: int) -> Part:
        path = self._path(_part_name(start))
        try:
            with self._system.open(path) as stream:
                file = pq.ParquetFile(stream)
                return Part.of(start, file.read([TRUNCATED, ERROR], use_threads=False), file.schema_arrow)
        except (pa.ArrowException, KeyError) as cause:
            raise Error(f"{path} is damaged ({cause}); delete it, and its rows are done again") from cause

    def _write(self, name: str, data: bytes | memoryview) -> None:
        self._check_ownership()
        draft = self._path(_DRAFT)
        try:
            with self._system.open(draft, "wb") as file:
                file.write(data)
                if is_local(self._system):
                    file.flush()
                    os.fsync(file.fileno())
            self._system.mv(draft, self._path(name))
        except OSError as cause:
            with suppress(OSError):
                self._system.rm_file(draft)
            raise Error(f"cannot write to {self._folder}: {cause}. {RESUMABLE}") from cause

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"


@contextmanager
def open_output(url: str) -> Iterator[Output]:
    system, folder = resolve(url)
    if system.isfile(folder):
        raise Error(f"{url} is a file, and the output is a folder; choose another name")
    names = _list(system, folder)
    ours = {JOB, LOCK, UNFINISHED, *(filter(_PART.fullmatch, names) if JOB in names else ())}
    # Readers skip hidden files, so those do no harm in a folder that is ours.
    hidden = (".", "_") if JOB in names else (".",)
    if foreign := [name for name in names if name not in ours and not name.startswith(hidden)]:
        raise Error(f"{url} holds {foreign[0]}, which no batch job wrote; choose a new or an empty folder")
    try:
        system.makedirs(folder, exist_ok=True)
    except OSError as cause:
        raise Error(f"cannot make the folder {url}: {cause}") from cause
    with owning(system, folder) as check:
        yield Output(system, folder, check)


def _list(system: Any, folder: str) -> list[str]:
    system.invalidate_cache(folder)
    try:
        paths = [path.rstrip("/") for path in system.ls(folder, detail=False)]
    except FileNotFoundError:
        return []
    return sorted(path.rpartition("/")[2] for path in paths if path != folder)


def _part_name(start: int) -> str:
    return f"part-{start:012}.parquet"
