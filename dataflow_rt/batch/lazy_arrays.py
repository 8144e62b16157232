"""`predict` on Dask arrays, whose first axis is the rows. With no column for errors, they raise."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from dataflow_rt.batch.batching import Batcher
from dataflow_rt.batch.forward import Forward
from dataflow_rt.batch.groups import Arrays, Group
from dataflow_rt.batch.layout import Layout, fit_inputs, layout_of
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.batch.shared import Shared, share
from dataflow_rt.errors import Error, InputError
from dataflow_rt.ir.types import TensorType
from dataflow_rt.lowering.specialize import specialize
from dataflow_rt.runtime.model import CompiledModel


def predict_arrays(model: CompiledModel, data: Any, recipe: Recipe) -> Any:
    if (
        replace(recipe, outputs=(), pool=None, normalize=False, real_values=False, batch_size=None)
        != Recipe()
    ):
        raise Error(
            "arrays take the settings outputs, pool, normalize, real_values and batch_size; "
            "for the others use a dataframe"
        )
    layout = layout_of(model)
    arrays = _aligned(data if isinstance(data, Mapping) else {next(iter(layout.inputs)): data}, layout)
    one_row = {name: np.broadcast_to(np.zeros((), x.dtype), (1, *x.shape[1:])) for name, x in arrays.items()}
    example = _example(model, layout, recipe, fit_inputs(layout, one_row))
    shared = share(_make_batcher, model, recipe)
    indexed: list[Any] = []
    for name, array in arrays.items():
        indexed += [array, ("rows", *(f"{name} {axis}" for axis in range(1, array.ndim)))]
    # Each block of this is the dict of all outputs, so the model runs once however many there are.
    blocks = da.blockwise(
        _run_block, ("rows",), *indexed, concatenate=True, meta=np.empty(0, object), align_arrays=False,
        token="dataflow-rt-predict", shared=shared, names=tuple(arrays), example=example,
    )  # fmt: skip
    outputs = {
        name: blocks.map_blocks(
            operator.getitem,
            name,
            new_axis=list(range(1, row.ndim)),
            chunks=(blocks.chunks[0], *((size,) for size in row.shape[1:])),
            meta=np.empty((0,) * row.ndim, row.dtype),
        )
        for name, row in example.items()
    }
    return outputs if len(outputs) > 1 else next(iter(outputs.values()))


def _aligned(arrays: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """Blocks of whole rows, cut at the same places in each array."""
    first = next(iter(arrays.values()))
    for name, array in arrays.items():
        if name not in layout.inputs:
            raise InputError(f"there is no input {name!r}; {layout.describe_inputs()}")
        if not array.ndim or np.isnan(array.shape[1:]).any():
            raise InputError(f"input {name!r} needs an axis of rows, and known sizes for the others")
        if len(arrays) > 1 and array.shape[0] != first.shape[0]:
            raise InputError(
                f"the arrays need one known number of rows, not {first.shape[0]} and {array.shape[0]}"
            )
    return {
        name: array.rechunk(
            dict.fromkeys(range(1, array.ndim), -1) | ({0: first.chunks[0]} if array is not first else {})
        )
        for name, array in arrays.items()
    }


def _example(model: CompiledModel, layout: Layout, recipe: Recipe, row: Arrays) -> Arrays:
    """The outputs for no rows, from the shapes alone: the model is never run on invented values."""
    graph, types = model.engine.graph, []
    for operand in graph.inputs:
        slot = layout.inputs.get(operand.name)
        if slot is None:
            types.append(operand.type)
            continue
        shape = list(row[slot.name].shape[1:])
        if slot.axis is not None:
            shape.insert(slot.axis, layout.copies)
        types.append(TensorType(slot.dtype or row[slot.name].dtype, tuple(shape)))
    found = dict(zip(graph.output_names, specialize(graph, types).outputs, strict=True))
    forward = Forward(model, recipe)
    results = {}
    for slot in forward.slots:
        type_ = found[slot.name].type
        if (
            type_.dtype is None
            or type_.known_shape is None
            or not all(type(x) is int for x in type_.known_shape)
        ):
            raise Error(
                f"the shape of output {slot} depends on the data, so it makes no array; use a dataframe"
            )
        results[slot.name] = np.zeros(tuple(map(int, type_.known_shape)), type_.dtype)
    return {name: array[:0].copy() for name, array in forward.finish_on_host(results).items()}


def _make_batcher(model: CompiledModel, recipe: Recipe) -> Batcher:
    return Batcher(Forward(model, recipe), recipe.batch_size, fill={})


def _run_block(*blocks: np.ndarray, shared: Shared, names: tuple[str, ...], example: Arrays) -> Arrays:
    count = len(blocks[0])
    outputs = {name: np.empty((count, *row.shape[1:]), row.dtype) for name, row in example.items()}
    batcher: Batcher = shared.get()
    errors: dict[int, str] = {}
    inputs = Group(np.arange(count), fit_inputs(batcher.layout, dict(zip(names, blocks, strict=True))))
    for group in batcher.run([inputs], errors):
        for name, array in group.arrays.items():
            outputs[name][group.rows] = array
    if errors:
        raise InputError(f"row {min(errors)} of a block of {count} failed: {errors[min(errors)]}")
    return outputs
