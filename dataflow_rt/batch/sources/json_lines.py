"""JSON Lines. A line that is damaged is a bad row and no more."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat
from typing import Any

import pyarrow as pa
import pyarrow.json

from dataflow_rt.batch.arrow import numpy_values, sparse_strings
from dataflow_rt.batch.schemas import as_json_text
from dataflow_rt.batch.sources.base import BATCH_BYTES, FAULT, Reader

_LINES_FOR_NAMES = 10_000
_LINES_FOR_TYPES = 16
# Parsing takes longer than a small model does, so one thread would keep the lanes waiting.
_PARSERS = 4


class JsonLinesReader(Reader):
    faults = (UnicodeError,)
    advice = f" in its first {_LINES_FOR_NAMES:,} lines, each of which should be one JSON object"

    def inspect(self) -> tuple[Sequence[str], int]:
        names: dict[str, None] = {}
        rows = 0
        for rows, (number, line) in enumerate(self._lines(), 1):
            if rows <= _LINES_FOR_NAMES:
                names.update(dict.fromkeys(_parse(number, line)[0]))
        if rows and not names:
            fault = _parse(*next(self._lines()))[1] or "its objects are empty"
            raise OSError(f"{fault}; JSON Lines has one whole object on each line, and no array around them")
        return list(names), rows

    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        lines = islice(self._lines(), start, None)
        batch = None
        with ThreadPoolExecutor(_PARSERS, "dataflow-rt-parse") as pool:
            while blocks := [block for _ in range(_PARSERS) if (block := list(_some(lines)))]:
                sample = batch or _line_by_line(blocks[0][:_LINES_FOR_TYPES], columns)
                texts = ([line for _, line in block] for block in blocks)
                parsed = pool.map(_all_at_once, texts, repeat(sample.schema.remove(len(columns))))
                for block, whole in zip(blocks, parsed, strict=True):
                    batch = whole or _line_by_line(block, columns)
                    yield batch

    def _lines(self) -> Iterator[tuple[int, str]]:
        encoding = self.file.reading.encoding or "utf-8-sig"
        with self.file.open("rt", compression="infer", encoding=encoding, errors="surrogateescape") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())


def _some(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """As Python objects, lines take several times their length."""
    room = BATCH_BYTES // 4
    while room > 0 and (line := next(lines, None)):
        room -= len(line[1])
        yield line


def _line_by_line(block: list[tuple[int, str]], columns: Sequence[str]) -> pa.RecordBatch:
    parsed = [_parse(*line) for line in block]
    arrays = [_column([record.get(name) for record, _ in parsed]) for name in columns]
    faults = {row: fault for row, (_, fault) in enumerate(parsed) if fault}
    return pa.RecordBatch.from_arrays([*arrays, sparse_strings(faults, len(parsed))], [*columns, FAULT])


def _all_at_once(lines: list[str], schema: pa.Schema) -> pa.RecordBatch | None:
    """The same, several times sooner. None unless each line is one sound object with these types."""
    if not all(line.startswith("{") and line.endswith(("}", "}\n")) for line in lines):
        return None
    try:
        data = "".join(lines).encode()
        table = pa.json.read_json(
            pa.BufferReader(data),
            pa.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            # Left to infer types, Arrow would turn texts that look like dates into timestamps.
            pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    if len(table) != len(lines) or any(map(_may_be_rounded, table.columns)):
        return None
    return table.append_column(FAULT, pa.nulls(len(table), pa.string())).combine_chunks().to_batches()[0]


def _may_be_rounded(column: pa.ChunkedArray) -> bool:
    """Whether a long integer, such as an id, may have been read into a column of floats."""
    return pa.types.is_floating(column.type) and any(
        (abs(numpy_values(chunk)) >= 2**53).any() for chunk in column.chunks
    )


def _parse(number: int, line: str) -> tuple[dict[str, Any], str | None]:
    """A line's object, or an empty one and the reason."""
    try:
        record = json.loads(line)
        if "\\ud" in line or "\\uD" in line or not line.isascii():
            json.dumps(record, ensure_ascii=False).encode()
    except UnicodeError:
        return {}, f"line {number} is not valid UTF-8; if the file has another encoding, give --encoding"
    except (ValueError, RecursionError) as cause:
        return {}, f"line {number} is not JSON: {getattr(cause, 'msg', cause)}"
    return (record, None) if isinstance(record, dict) else ({}, f"line {number} is not a JSON object")


def _column(values: list[Any]) -> pa.Array:
    """Values of several kinds are kept as text, and so are objects, whose keys Arrow would fill in."""
    try:
        array = pa.array(values)
    except (pa.ArrowException, OverflowError):
        return as_json_text(values)
    return as_json_text(values) if "struct" in str(array.type) else array
