"""Reconciles tables whose columns differ: a chunk of bad rows has no outputs, and JSON has no fixed types."""

from __future__ import annotations

import json
from collections.abc import Sequence

import pyarrow as pa

from dataflow_rt.batch.arrow import is_text

TRUNCATED, ERROR = "truncated", "error"


def widen(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    """Columns that hold the values of both. Where no other type does, that is text."""
    if first == second:
        return first
    types = dict(zip(first.names, first.types, strict=True))
    for name, type_ in zip(second.names, second.types, strict=True):
        try:
            pair = [pa.schema([(name, x)]) for x in (types.get(name, type_), type_)]
            types[name] = pa.unify_schemas(pair, promote_options="permissive").types[0]
        except pa.ArrowException:
            types[name] = pa.string()
    return pa.schema(sorted(types.items(), key=lambda item: (item[0] == ERROR, item[0] == TRUNCATED)))


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    columns = [
        _cast(table[name], type_) if name in table.column_names else pa.nulls(len(table), type_)
        for name, type_ in zip(schema.names, schema.types, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def concatenate(tables: Sequence[pa.Table], schema: pa.Schema | None = None) -> pa.Table:
    schema = tables[0].schema if schema is None else schema
    for table in tables:
        schema = widen(schema, table.schema)
    return pa.concat_tables([conform(table, schema) for table in tables])


def as_json_text(values: Sequence[object]) -> pa.Array:
    return pa.array(
        [x if x is None or isinstance(x, str) else json.dumps(x, default=str) for x in values], pa.string()
    )


def _cast(column: pa.ChunkedArray, type_: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if is_text(type_) and pa.types.is_nested(column.type):
        return as_json_text(column.to_pylist()).cast(type_)
    return column.cast(type_)
