"""`predict` on Dask dataframes, through the pipeline that `run_batch` uses."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.extensions import make_array_nonempty

from dataflow_rt.batch.header import Header
from dataflow_rt.batch.pipeline import Pipeline, check_distinct, make_plan
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.batch.results import as_lists
from dataflow_rt.batch.schemas import TRUNCATED, as_json_text, concatenate
from dataflow_rt.batch.shared import Shared, share
from dataflow_rt.errors import Error
from dataflow_rt.runtime.model import CompiledModel

_ROWS_AT_A_TIME = 1 << 16


class _Lists(pd.ArrowDtype):
    """Arrow's lists, under a name that pandas can read back from the notes it leaves in a Parquet file.

    With its own name for them it cannot, and a column of objects is one that Dask cannot write.
    """

    def __str__(self) -> str:
        return "object"

    @classmethod
    def construct_array_type(cls) -> type:
        return _ListsArray


class _ListsArray(pd.arrays.ArrowExtensionArray):
    @property
    def dtype(self) -> Any:
        plain = super().dtype
        return _Lists(plain.pyarrow_dtype) if pa.types.is_list(plain.pyarrow_dtype) else plain


@make_array_nonempty.register(_Lists)
def _two_lists(dtype: _Lists) -> _ListsArray:
    return _ListsArray(pa.array([[], None], dtype.pyarrow_dtype))


def predict_frame(model: CompiledModel, frame: Any, recipe: Recipe, meta: Mapping[str, Any] | None) -> Any:
    if (recipe.postprocess is None) != (meta is None):
        raise Error("postprocess and meta go together: meta gives the dtype of each column that it returns")
    frame = frame.to_frame() if frame.ndim == 1 else frame
    header = Header(tuple(map(str, frame.columns)), "the dataframe")
    labels = dict(zip(header.names, frame.columns, strict=True))
    plan = make_plan(model, recipe, header, os.getcwd())
    kept = {name: labels[header.find(name)] for name in recipe.keep}
    read = {name: labels[name] for name in plan.encoder.columns}
    dtypes = {**(meta or {}), **{field.name: _pandas_dtype(field) for field in plan.empty.schema}}
    check_distinct([*kept, *(meta or ()), *plan.empty.column_names])
    frame = frame[list(dict.fromkeys([*kept.values(), *read.values()]))]
    empty = _to_frame(plan.empty, frame._meta, kept, dtypes)
    # Positional, since Dask looks into keywords for columns and into dicts for collections.
    arguments = (
        share(Pipeline, model, plan),
        tuple(read.items()),
        tuple(kept.items()),
        tuple(dtypes.items()),
    )
    return frame.map_partitions(_run_partition, *arguments, meta=empty, enforce_metadata=False)


def _run_partition(
    partition: pd.DataFrame, shared: Shared, read: Any, kept: Any, dtypes: Any
) -> pd.DataFrame:
    pipeline: Pipeline = shared.get()
    tables = []
    for start in range(0, max(1, len(partition)), _ROWS_AT_A_TIME):
        rows = partition.iloc[start : start + _ROWS_AT_A_TIME]
        tables.append(pipeline.process(_to_batch(rows, dict(read))).table)
    return _to_frame(concatenate(tables), partition, dict(kept), dict(dtypes))


def _to_batch(rows: pd.DataFrame, read: dict[str, Any]) -> pa.RecordBatch:
    arrays: dict[Any, pa.Array] = {}
    labels, dtypes = rows.columns.tolist(), rows.dtypes.tolist()
    # Numbers leave pandas a block at a time, since a Series for each column costs more than a small model.
    for dtype in {dtype for dtype in dtypes if isinstance(dtype, np.dtype) and dtype.kind in "biuf"}:
        places = [place for place, own in enumerate(dtypes) if own == dtype]
        for place, values in zip(places, rows.iloc[:, places].to_numpy().T, strict=True):
            arrays[labels[place]] = pa.array(values, from_pandas=True)
    return pa.RecordBatch.from_pydict(
        {name: arrays[label] if label in arrays else _to_arrow(rows[label]) for name, label in read.items()}
    )


def _to_arrow(series: pd.Series) -> pa.Array:
    try:
        array = pa.array(series.map(as_lists) if series.dtype == object else series, from_pandas=True)
    except pa.ArrowException:  # Cells of several kinds, which the encoders judge one by one.
        return as_json_text(
            [x.tolist() if hasattr(x, "tolist") else x for x in series.where(series.notna(), None)]
        )
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _to_frame(table: pa.Table, source: pd.DataFrame, kept: dict[str, Any], dtypes: dict[str, Any]) -> Any:
    if unnamed := [name for name in table.column_names if name not in dtypes]:
        raise Error(
            f"the type of column {unnamed[0]!r} was not known ahead; name it in meta, with postprocess"
        )
    columns = {name: source[label].array for name, label in kept.items()}
    for name, dtype in dtypes.items():
        if name in table.column_names:
            nullable = {table[name].type: dtype} if hasattr(dtype, "__from_arrow__") else {}
            values = table[name].to_pandas(types_mapper=nullable.get)
        else:
            values = pd.Series([None] * len(table), dtype=object)
        columns[name] = values.astype(dtype)
    results = pd.DataFrame(columns, index=pd.RangeIndex(len(source)))
    return results.set_axis(source.index)


def _pandas_dtype(field: pa.Field) -> Any:
    """One that a bad row's null does not change."""
    if pa.types.is_list(field.type):
        return _Lists(field.type)
    if pa.types.is_string(field.type):
        return pd.StringDtype("pyarrow")
    if pa.types.is_integer(field.type):
        return pd.api.types.pandas_dtype(str(field.type).capitalize().replace("Ui", "UI"))
    if pa.types.is_boolean(field.type) and field.name != TRUNCATED:
        return pd.BooleanDtype()
    return field.type.to_pandas_dtype()
