"""Inputs straight from columns, or from the user's own function."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataflow_rt.batch.arrow import is_list, is_text, nested_array, numpy_values, plain
from dataflow_rt.batch.encoders.base import Encoder
from dataflow_rt.batch.groups import Arrays, Encoded, Group, reason
from dataflow_rt.batch.header import Header
from dataflow_rt.batch.layout import Layout, Slot, fit_inputs
from dataflow_rt.batch.recipe import Recipe, RowFunction
from dataflow_rt.errors import Error, InputError

_FUNCTION_WINDOW = 128


class ColumnEncoder(Encoder):
    def __init__(self, recipe: Recipe, layout: Layout, header: Header) -> None:
        self._layout = layout
        self._decimal_comma = recipe.decimal_comma
        self._sources = _map_columns(recipe.inputs, layout, header)
        self.columns = tuple(dict.fromkeys(name for names in self._sources.values() for name in names))

    def encode(self, rows: pa.RecordBatch) -> Encoded:
        try:
            columns = {name: self._columns(rows, name) for name in self._sources}
        except pa.ArrowInvalid:  # Text that holds lists, or something that is no number.
            return _encode_by_row(rows, self._parse_row, self._layout, self.columns)
        encoded = Encoded()
        cells = {
            name: [_Cells(array, column, encoded) for column, array in parts]
            for name, parts in columns.items()
        }
        good = np.delete(np.arange(len(rows)), list(encoded.errors))
        shapes = np.hstack([x.shapes for parts in cells.values() for x in parts])
        for members in _alike(good, shapes[good]):
            taken = {name: [x.take(members) for x in parts] for name, parts in cells.items()}
            arrays = {name: _side_by_side(parts, len(members)) for name, parts in taken.items()}
            try:
                encoded.groups.append(Group(members, fit_inputs(self._layout, arrays)))
            except InputError as cause:
                encoded.errors.update(dict.fromkeys(members.tolist(), str(cause)))
        return encoded

    def _columns(self, rows: pa.RecordBatch, name: str) -> list[tuple[str, pa.Array]]:
        """An input's columns, by name. Plain features become one column of lists, which is far less work."""
        names, slot = self._sources[name], self._layout.inputs[name]
        arrays = [rows[column] for column in names]
        type_ = arrays[0].type
        is_plain = is_text(type_) or pa.types.is_floating(type_) or pa.types.is_integer(type_)
        is_uniform = all(x.type == type_ and not x.null_count for x in arrays)
        if names[1:] and is_plain and is_uniform and not _takes_text(slot):
            values = numpy_values(self._numbers(pa.concat_arrays(arrays), slot))
            return [(names[0], nested_array(values.reshape(len(names), len(rows)).T))]
        return [(column, self._numbers(plain(x), slot)) for column, x in zip(names, arrays, strict=True)]

    def _parse_row(self, row: dict[str, Any]) -> Arrays:
        arrays = {}
        for name, columns in self._sources.items():
            parts = [
                self._parse_cell(row[column], column, self._layout.inputs[name])[None] for column in columns
            ]
            arrays[name] = _side_by_side(parts, 1)[0, ...]
        return arrays

    def _numbers(self, array: pa.Array, slot: Slot) -> pa.Array:
        if not is_text(array.type) or _takes_text(slot):
            return array
        array = pc.ascii_trim_whitespace(array.cast(pa.large_string()))
        if self._decimal_comma:  # A point then separates thousands, and must not pass for a decimal one.
            array = pc.replace_substring(pc.replace_substring(array, ".", "?"), ",", ".")
        # Through a float, a long integer would lose its last digits.
        exact = slot.dtype is not None and slot.dtype.kind in "iu" and not slot.operand.quantization
        return array.cast(pa.int64() if exact else pa.float64())

    def _parse_cell(self, value: Any, column: str, slot: Slot) -> np.ndarray:
        if _takes_text(slot):
            return np.array(value, object)
        try:
            array = np.array(_parse_text(value, self._decimal_comma) if isinstance(value, str) else value)
        except (ValueError, RecursionError):
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            number = "1234,5" if self._decimal_comma else "1234.5 (or 1234,5 with --decimal-comma)"
            raise InputError(
                f"column {column!r} holds {str(value)[:60]!r}, which is neither a number such as {number} "
                "nor a list such as [1, 2]"
            )
        return array


class FunctionEncoder(Encoder):
    def __init__(self, function: RowFunction, layout: Layout, columns: tuple[str, ...]) -> None:
        self._function = function
        self._layout = layout
        self.columns = columns

    def window(self) -> int:
        return _FUNCTION_WINDOW

    def encode(self, rows: pa.RecordBatch) -> Encoded:
        encoded = _encode_by_row(rows, self._call, self._layout, required=())
        # Whether a null is a fault is the function's to say, but such a row tells nothing about the job.
        has_null = np.any([numpy_values(column.is_null()) for column in rows.columns], axis=0)
        encoded.nulls = [row for row in encoded.errors if has_null[row]]
        return encoded

    def _call(self, row: dict[str, Any]) -> Arrays:
        try:
            made = self._function(row)
            if not isinstance(made, Mapping):
                made = {next(iter(self._layout.inputs)): made}
            # A copy, since the function may fill the same buffer for each row.
            return {name: np.array(value) for name, value in made.items()}
        except Exception as cause:
            raise InputError(f"preprocess raised {reason(cause)}") from cause


def _encode_by_row(
    rows: pa.RecordBatch, make: Callable[[dict[str, Any]], Arrays], layout: Layout, required: Sequence[str]
) -> Encoded:
    encoded, made = Encoded(), {}
    for index, row in enumerate(rows.to_pylist()):
        if nulls := [column for column in required if row[column] is None]:
            encoded.add_null(index, nulls[0])
            continue
        try:
            fitted = fit_inputs(layout, {name: array[None] for name, array in make(row).items()})
            made[index] = {name: array[0, ...] for name, array in fitted.items()}
        except InputError as cause:
            encoded.errors[index] = str(cause)
    encoded.add_rows(made)
    return encoded


def _map_columns(given: Mapping[str, Sequence[str]], layout: Layout, header: Header) -> dict[str, list[str]]:
    if unknown := [name for name in given if name not in layout.inputs]:
        raise Error(f"there is no input {unknown[0]!r}; {layout.describe_inputs()}")
    sources = {}
    for name, slot in layout.inputs.items():
        if name in given:
            sources[name] = [header.find(column) for column in given[name]]
        elif (column := header.match(name)) is not None:
            sources[name] = [column]
        elif slot is layout.mask and len(layout.inputs) > 1:
            continue
        elif len(header.names) == 1 and len(layout.inputs) - (layout.mask is not None) == 1:
            sources[name] = list(header.names)
        else:
            raise InputError(
                f"no column matches input {slot}: name one with --input {name}=COLUMN, or use --text or "
                f"--image; {header}"
            )
    return sources


def _takes_text(slot: Slot) -> bool:
    return slot.dtype is not None and slot.dtype.hasobject


def _parse_text(text: str, decimal_comma: bool) -> Any:
    if decimal_comma and "[" not in text:
        text = text.replace(".", "?").replace(",", ".")
    try:
        return json.loads(text.strip().replace("True", "true").replace("False", "false"))
    except ValueError:
        return float(text)


def _side_by_side(parts: list[np.ndarray], count: int) -> np.ndarray:
    """Several columns make one vector of features."""
    return parts[0] if len(parts) == 1 else np.hstack([part.reshape(count, -1) for part in parts])


def _alike(rows: np.ndarray, shapes: np.ndarray) -> list[np.ndarray]:
    """The rows, split by their shapes."""
    if (shapes == shapes[:1]).all():
        return [rows] if len(rows) else []
    order = np.lexsort(shapes.T)
    return np.split(rows[order], np.flatnonzero(np.diff(shapes[order], axis=0).any(axis=1)) + 1)


class _Cells:
    """A column of numbers or nested lists, as flat values with a shape for each row."""

    def __init__(self, array: pa.Array, column: str, encoded: Encoded) -> None:
        everyone = np.arange(len(array))
        counts, sizes = np.ones(len(array), np.int64), []
        if array.null_count:
            for row in everyone[numpy_values(array.is_null())].tolist():
                encoded.add_null(row, column)

        def refuse(rows: np.ndarray, fault: str) -> None:
            for row in np.unique(rows).tolist():
                encoded.errors.setdefault(row, f"column {column!r} {fault}")

        while is_list(array.type):
            owners = np.repeat(everyone, counts)
            lengths = numpy_values(pc.list_value_length(array)) * numpy_values(array.is_valid())
            sizes.append(np.zeros_like(counts))
            sizes[-1][owners] = lengths
            refuse(owners[lengths != sizes[-1][owners]], "holds lists of unequal lengths")
            counts = np.bincount(owners, lengths, len(everyone)).astype(np.int64)
            array = array.flatten()
            if array.null_count:
                refuse(np.repeat(everyone, counts)[numpy_values(array.is_null())], "holds a null in a list")
        self.shapes = np.array(sizes, np.int64).reshape(len(sizes), len(everyone)).T
        self._starts = np.cumsum(counts) - counts
        self._values = numpy_values(array)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Rows of one shape, as one array."""
        shape = self.shapes[rows[0]]
        size = int(shape.prod())
        if len(rows) * size == len(self._values):
            return self._values.reshape(len(rows), *shape)
        windows = np.lib.stride_tricks.sliding_window_view(self._values, size)
        return windows[self._starts[rows]].reshape(len(rows), *shape)
