"""Turns the outputs for a group of rows into columns: as they are, as top classes, or the user's way."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import flat_array, nest, nested_array, string_array
from dataflow_rt.batch.groups import Group, reason
from dataflow_rt.batch.layout import Slot
from dataflow_rt.batch.recipe import Recipe, RowFunction
from dataflow_rt.batch.side_files import read_labels
from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph

DEFAULT_TOP_K = 5
_PROBABILITIES = ("Softmax", "Sigmoid")
# These change a tensor's form, and not what its values mean.
_RECASTS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Transpose", "Permute")

# Some rows of a chunk, and a table with a line for each.
Columns = tuple[np.ndarray, pa.Table]


class Results:
    """One column for each output."""

    def columns(self, outputs: Group, errors: dict[int, str]) -> Columns:
        return outputs.rows, _table({name: nested_array(x) for name, x in outputs.arrays.items()})

    def identity(self) -> dict[str, str]:
        """As for an encoder."""
        return {}


class TopClasses(Results):
    def __init__(self, recipe: Recipe, graph: Graph, slot: Slot) -> None:
        self._slot = slot
        self._count = recipe.top_k or DEFAULT_TOP_K
        self._labels = None if recipe.labels is None else string_array(read_labels(recipe.labels))
        self._scores = recipe.scores or ("raw" if _gives_probabilities(graph, slot) else "softmax")

    def identity(self) -> dict[str, str]:
        if self._labels is None:
            return {}
        return {"labels": hashlib.sha256("\n".join(self._labels.to_pylist()).encode()).hexdigest()}

    def columns(self, outputs: Group, errors: dict[int, str]) -> Columns:
        (values,) = outputs.arrays.values()
        if sum(size > 1 for size in values.shape[1:]) > 1:
            raise Error(
                f"--top-k needs one score for each class, and {self._slot} has more; choose an --output"
            )
        values = values.reshape(len(values), -1).astype(np.float32)
        classes = values.shape[1]
        if self._labels is not None and len(self._labels) != classes and self._has_size(classes):
            raise Error(f"there are {len(self._labels)} labels, and {self._slot} scores {classes} classes")
        best = np.argsort(-values, axis=1, kind="stable")[:, : self._count]
        columns = {"classes": nested_array(best.astype(np.int32))}
        if self._labels is not None:
            columns["labels"] = nest(self._labels.take(flat_array(best)), best.shape)
        columns["scores"] = nested_array(np.take_along_axis(self._as_scores(values), best, axis=1))
        return outputs.rows, _table(columns)

    def _has_size(self, classes: int) -> bool:
        """An example row has a size of 1 wherever the model leaves it open."""
        return classes > 1 or None not in (self._slot.sizes or ())

    def _as_scores(self, values: np.ndarray) -> np.ndarray:
        if self._scores == "raw":
            return values
        with np.errstate(all="ignore"):
            # The softmax of a lone score is always 1, so such a model means the sigmoid.
            if self._scores == "sigmoid" or values.shape[1] == 1:
                return 1 / (1 + np.exp(-values))
            weights = np.exp(values - values.max(axis=1, keepdims=True))
            return weights / weights.sum(axis=1, keepdims=True)


class FunctionResults(Results):
    def __init__(self, function: RowFunction) -> None:
        self._function = function

    def columns(self, outputs: Group, errors: dict[int, str]) -> Columns:
        made: dict[int, Mapping[str, Any]] = {}
        for index, row in enumerate(outputs.rows.tolist()):
            try:
                result = self._function({name: array[index] for name, array in outputs.arrays.items()})
                made[row] = result if isinstance(result, Mapping) else {"result": result}
            except Exception as cause:
                errors[row] = f"postprocess raised {reason(cause)}"
        names = dict.fromkeys(name for result in made.values() for name in result)
        columns = {str(name): _column(name, [result.get(name) for result in made.values()]) for name in names}
        return np.array(list(made), np.intp), _table(columns)


def choose_results(recipe: Recipe, graph: Graph, slots: Sequence[Slot]) -> Results:
    if recipe.postprocess is not None:
        return FunctionResults(recipe.postprocess)
    return TopClasses(recipe, graph, slots[0]) if recipe.classifies else Results()


def _table(columns: Mapping[str, pa.Array]) -> pa.Table:
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _column(name: str, values: list[Any]) -> pa.Array:
    try:
        return pa.array([as_lists(value) for value in values])
    except (pa.ArrowException, OverflowError) as cause:
        raise Error(f"what postprocess returns as {name!r} does not make a column: {cause}") from cause


def as_lists(value: Any) -> Any:
    """Arrow takes arrays of one axis only."""
    if not isinstance(value, np.ndarray) or value.ndim == 1:
        return value
    return value[()] if value.ndim == 0 else [as_lists(part) for part in value]


def _gives_probabilities(graph: Graph, slot: Slot) -> bool:
    if "probabilit" in slot.name.lower():  # As exporters call a forest's votes, which end in no softmax.
        return True
    quantization = slot.operand.quantization
    if quantization is not None and slot.dtype is not None and slot.dtype.kind in "iu":
        limits = np.iinfo(slot.dtype)
        if (quantization.zero_point == limits.min).all() and quantization.scale.max() * (
            limits.max - limits.min
        ) < 1.001:
            return True
    makers = {operand: operation for operation in graph.operations for operand in operation.outputs}
    operation = makers.get(slot.operand)
    while operation and (operation.type in _RECASTS or "quantize" in operation.type.lower()):
        operation = makers.get(operation.operands[0])
    if operation is None:
        return False
    # What the model ends in may have been fused into the operation before it.
    last = operation.attributes.get("activation") or (operation.attributes.get("steps") or [None])[-1]
    return getattr(last, "operator", operation.type) in _PROBABILITIES
