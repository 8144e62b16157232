"""CSV and TSV, through DuckDB, which finds the separator and skips a bare title line.

Every cell is read as text, so that an id such as 007 stays as it is.
"""

from __future__ import annotations

import csv
import glob
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from types import MappingProxyType
from typing import Any

import duckdb
import pyarrow as pa

from dataflow_rt.batch.locations import is_local
from dataflow_rt.batch.sources.base import Reader, skipping

_BATCH_ROWS = 2048
_SNIFFED_ROWS = 20_480
_UNDETECTED = "Error when sniffing"
_LONGEST_LINE_BYTES = 8 << 20
_SETTINGS: dict[str, Any] = {
    "threads": 1,
    "memory_limit": "512MB",
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "enable_external_file_cache": False,
}
_OPTIONS: dict[str, Any] = {
    "header": True,
    "all_varchar": True,
    "comment": "",
    "allow_quoted_nulls": False,
    "hive_partitioning": False,
    "max_line_size": _LONGEST_LINE_BYTES,
    "buffer_size": _LONGEST_LINE_BYTES,
}


class CsvReader(Reader):
    faults = (duckdb.Error, UnicodeError, pa.ArrowException)
    advice = (
        ". If that is not its header, give the number of lines above the header with --skip-rows N, "
        "and the separator with --separator"
    )
    # Fixed, since the first quoted cell may come after the sample that DuckDB looks at.
    _dialect = MappingProxyType({"quote": '"', "escape": '"'})
    _is_copied = False
    _names: Sequence[str] = ()

    def inspect(self) -> tuple[Sequence[str], int]:
        with self.file.open() as stream:
            if not stream.read(1):  # As Spark writes for a partition with no rows.
                return [], 0
        try:
            rows = self._count()
        except duckdb.InvalidInputException as cause:
            if _UNDETECTED not in str(cause):
                raise
            self._is_copied = True  # That evens out line ends, which DuckDB needs to be of one kind.
            rows = self._count()
        if len(self._names) == 1 and (uneven := self._uneven_line()):
            self.advice = f". {uneven}{self.advice}"
        return self._names, rows

    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        # By position, so that no name is ever part of a query.
        places = ", ".join(f"#{self._names.index(name) + 1}" for name in columns)
        with self._table() as (connection, table, parameters):
            selected = connection.sql(f"select {places} from {table}", params=parameters)
            batches = selected.to_arrow_reader(_BATCH_ROWS)
            yield from skipping((batch.rename_columns(list(columns)) for batch in batches), start)

    def explain(self, cause: Exception) -> str:
        if isinstance(cause, UnicodeError) or "unicode" in str(cause).lower():
            return (
                f"it is not in {self.file.reading.encoding or 'UTF-8'}; name its encoding with --encoding "
                "(Excel saves cp1252, or utf-16 for Unicode text)"
            )
        said = str(cause).removeprefix("Invalid Input Error: ").split("\nPossible")[0].split("\nLINE 1:")[0]
        if _UNDETECTED in said:
            said = self._uneven_line() or "Its separator and quoting could not be detected"
        return (
            f"{' '.join(said.split())[:400]}. Every row must have the header's number of cells, and quotes "
            "must be closed. --separator, --skip-rows and --encoding set what cannot be detected"
        )

    def _count(self) -> int:
        with self._table() as (connection, table, parameters):
            # Counting a column's cells, unlike counting rows, checks that they are well encoded.
            result = connection.execute(f"select count(columns(*)), count(*) from {table}", parameters)
            self._names = [name for name, *_ in result.description[:-1]]
            return result.fetchall()[0][-1]

    def _uneven_line(self) -> str | None:
        """For a message. One such line makes DuckDB give up on the separator, and it does not say which."""
        reading = self.file.reading
        with suppress(csv.Error, UnicodeError, StopIteration, TypeError), self._text() as text:
            lines = islice(text, reading.skip_rows, None)
            first = next(lines)
            separator = reading.separator or self._dialect.get("sep") or max(",;\t|", key=first.count)
            rows = csv.reader(chain([first], lines), delimiter=separator)
            width = len(next(rows))
            for row in islice(rows, _SNIFFED_ROWS if width > 1 else 0):
                if row and len(row) != width:
                    line = rows.line_num + (reading.skip_rows or 0)
                    found = f"has {len(row)} cells" if row[1:] else f"is just {row[0][:40]!r}"
                    return f"Line {line} {found}, and the first has {width} cells"
        return None

    def _text(self) -> Any:
        return self.file.open("rt", compression="infer", encoding=self.file.reading.encoding or "utf-8")

    @contextmanager
    def _table(self) -> Iterator[tuple[Any, str, list[Any]]]:
        """A connection, and the file in SQL, with its parameters. DuckDB's `read_csv` method is slower."""
        reading = self.file.reading
        given = {"sep": reading.separator, "skip": reading.skip_rows}
        options = (
            _OPTIONS | self._dialect | {name: value for name, value in given.items() if value is not None}
        )
        with ExitStack() as stack:
            connection: Any = stack.enter_context(duckdb.connect(config=_SETTINGS))
            connection.execute("set enable_progress_bar = false")
            path = glob.escape(stack.enter_context(self._readable(connection)))
            slots = ", ".join(f"{name} = ?" for name in options)
            yield connection, f"read_csv(?, {slots})", [path, *options.values()]

    @contextmanager
    def _readable(self, connection: Any) -> Iterator[str]:
        """A name under which DuckDB reads the file as UTF-8."""
        file = self.file
        if self._is_copied or file.reading.encoding or file.path.lower().endswith((".bz2", ".xz")):
            with (
                self._text() as text,
                tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".csv") as copy,
            ):
                shutil.copyfileobj(text, copy)
                copy.flush()
                yield copy.name
        elif is_local(file.system):
            yield file.path
        else:
            connection.register_filesystem(file.system)
            yield file.system.unstrip_protocol(file.path)


class TsvReader(CsvReader):
    """Spreadsheets quote as in CSV. Many programs quote nothing, and then a quote is part of the text."""

    _dialect = MappingProxyType({**CsvReader._dialect, "sep": "\t"})

    def inspect(self) -> tuple[Sequence[str], int]:
        try:
            return super().inspect()
        except duckdb.InvalidInputException:
            self._is_copied = False
            self._dialect = MappingProxyType({"sep": "\t", "quote": "", "escape": ""})
            return super().inspect()
