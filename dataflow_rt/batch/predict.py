"""`predict`: a model over a Dask array or dataframe, lazily."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dataflow_rt.batch.job import split_settings
from dataflow_rt.errors import Error
from dataflow_rt.extras import require
from dataflow_rt.runtime.compiler import compile
from dataflow_rt.runtime.model import CompiledModel


def predict(model: Any, data: Any, *, meta: Mapping[str, Any] | None = None, **settings: Any) -> Any:
    """A lazy collection with a row of results for each row of `data`.

    An array, or a dict of them by input, gives an array, or a dict of them where there are several outputs.
    A dataframe gives one with the same index and the columns that `run_batch` would write. The settings are
    those of `run_batch`. `meta` gives the dtype of each column that `postprocess` returns.
    """
    recipe, options = split_settings(model, settings)
    is_frame = hasattr(data, "map_partitions")
    arrays = list(data.values()) if isinstance(data, Mapping) else [data]
    if not is_frame and not (arrays and all(hasattr(array, "map_blocks") for array in arrays)):
        raise Error(
            "predict takes a Dask dataframe, a Dask array or a dict of Dask arrays, "
            f"not {type(data).__name__}; for arrays in memory use model.run"
        )
    if not isinstance(model, CompiledModel):
        model = compile(model, **options)
    if is_frame:
        require("predict on a dataframe", "pandas", "pyarrow")
        from dataflow_rt.batch.lazy_frames import predict_frame

        return predict_frame(model, data, recipe, meta)
    from dataflow_rt.batch.lazy_arrays import predict_arrays

    return predict_arrays(model, data, recipe)
