"""A model's inputs and outputs as callers see them, and the checks on what callers pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow_rt.errors import InputError
from dataflow_rt.ir.dims import Dim, Sym, name_of
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ir.types import Array, Container, Quantization


@dataclass(frozen=True)
class TensorInfo:
    """A size is a number, a name or an expression of names, or None where it is free or depends on data."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str | None, ...] | None
    quantization: Quantization | None = None
    container: Container = ""

    @staticmethod
    def of(name: str, operand: Operand) -> TensorInfo:
        type_ = operand.type
        shape = None if type_.known_shape is None else tuple(map(_shown, type_.known_shape))
        return TensorInfo(name, type_.dtype, shape, operand.quantization, type_.container)

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join("?" if s is None else str(s) for s in self.shape)
        return f"{self.container} {'?' if self.dtype is None else self.dtype}[{sizes}]".lstrip()


def _shown(dim: Dim) -> int | str | None:
    return dim if not isinstance(dim, Sym) else None if "?" in str(dim) else str(dim)


def in_model_order(graph: Graph, given: Mapping[str, Any]) -> list[Any]:
    """One value for each input, by its name or an alias."""
    if not isinstance(given, Mapping):
        raise InputError(f"inputs must be a dict by name, not {type(given).__name__}; {_describe(graph)}")
    if len(given) == len(graph.inputs):
        try:
            return [given[operand.name] for operand in graph.inputs]
        except KeyError:
            pass
    names = {**graph.input_aliases, **{operand.name: operand.name for operand in graph.inputs}}
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"there is no input {unknown[0]!r}; {_describe(graph)}")
    values = {names[name]: value for name, value in given.items()}
    if len(values) < len(given):
        raise InputError(f"an input is given twice, under two of its names: {', '.join(given)}")
    if missing := [
        x.name for x in graph.inputs if x.name not in values and "optional" not in x.type.container
    ]:
        raise InputError(f"input {missing[0]!r} is missing; {_describe(graph)}")
    return [values.get(operand.name) for operand in graph.inputs]


def _describe(graph: Graph) -> str:
    inputs = ", ".join(f"{x.name!r}: {TensorInfo.of(x.name, x)}" for x in graph.inputs)
    return f"the model takes {inputs or 'no inputs'}"


def convert_input(operand: Operand, value: Any) -> Array:
    """The value with the input's dtype. Only conversions that keep its meaning are made."""
    container = operand.type.container
    if value is None and "optional" in container:
        return None
    if "sequence" not in container:
        return _convert_tensor(operand, value)
    if not isinstance(value, list | tuple):
        raise _refusal(operand, f"{type(value).__name__}, not a list")
    return [_convert_tensor(operand, element) for element in value]


def _convert_tensor(operand: Operand, value: Any) -> np.ndarray:
    dtype = operand.type.dtype
    if type(value) is np.ndarray and value.dtype == dtype and not value.dtype.hasobject:
        return value
    try:
        # NumPy's own strings would take numbers for text, and drop trailing NULs.
        array = np.asarray(value, object if dtype == np.object_ and isinstance(value, list | tuple) else None)
    except (ValueError, TypeError, RuntimeError) as cause:
        raise _refusal(operand, f"a {type(value).__name__} that is not an array ({cause})") from cause
    if np.ma.is_masked(value):
        raise _refusal(operand, "an array with masked elements")
    row = (operand.type.known_shape or ())[1:]
    if array.shape == (0,) and not any(isinstance(dim, Sym) for dim in row):  # As [] is, for any empty batch.
        array = array.reshape(0, *row)
    if dtype is None:
        return array
    if dtype.hasobject:
        strings = array.astype(object)
        if not all(isinstance(element, str) for element in strings.flat):
            raise _refusal(operand, f"{array.dtype} values that are not all str")
        return strings
    if array.dtype == dtype:
        return array
    if (
        array.dtype.kind in "OSUTMm"
        or array.dtype.name.startswith(("void", "record"))
        or (array.dtype.kind == "c" and dtype.kind != "c")
    ):
        raise _refusal(operand, f"{array.dtype} values")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if "float" in dtype.name or dtype.kind == "c":
            lost = np.isfinite(array) & ~np.isfinite(converted)
        else:
            lost = converted != array
            if array.dtype.kind == "f" and dtype.kind in "iu":  # Arm saturates, and 2**63 - 1 == 2.0**63.
                lost |= array >= float(np.iinfo(dtype).max + 1)
    if lost.any():
        raise _refusal(operand, f"the {array.dtype} value {array[lost].flat[0]}")
    return converted


def check_shapes(graph: Graph, shapes: list[tuple[int, ...] | None]) -> None:
    """Fixed sizes must match, and sizes that share a name must be equal."""
    sizes: dict[str, tuple[int, str]] = {}
    for operand, shape in zip(graph.inputs, shapes, strict=True):
        declared = operand.type.known_shape
        if declared is None or shape is None:
            continue
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(
            not isinstance(dim, Sym) and dim != size for dim, size in pairs
        ):
            raise _refusal(operand, f"shape {list(shape)}")
        for dim, size in pairs:
            if name := name_of(dim):
                agreed, source = sizes.setdefault(name, (size, operand.name))
                if size != agreed:
                    raise _refusal(operand, f"shape {list(shape)}, while {name} is {agreed} in {source!r}")


def _refusal(operand: Operand, came: str) -> InputError:
    return InputError(f"input {operand.name!r} needs {TensorInfo.of(operand.name, operand)}, and got {came}")
