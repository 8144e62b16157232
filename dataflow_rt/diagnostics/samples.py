"""Inputs for looking at a model: the user's own, or made up from the shapes that it declares."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from dataflow_rt.errors import InputError
from dataflow_rt.ir.dims import Dim, Sym, name_of
from dataflow_rt.ir.graph import Graph, Operand

Shapes = dict[str, tuple[int, ...]]

_IMAGE_SIDE = 224
_CHANNELS = 3
_LENGTH = 128


def choose_shapes(graph: Graph, given: Mapping[str, Sequence[int]], batch: int | None) -> Shapes:
    """`given` has shapes of inputs and, as shapes of one number, named sizes. The rest are guessed."""
    declared = {operand.name: operand.type.known_shape for operand in graph.inputs}
    names = {name for shape in declared.values() for dim in shape or () if (name := name_of(dim))}
    sizes: dict[str | None, int] = {}
    for key, shape in given.items():
        if key in declared:
            sizes.update(zip(map(name_of, declared[key] or ()), shape, strict=False))
        elif key in names and len(shape) == 1:
            sizes[key] = shape[0]
        else:
            known = ", ".join([*declared, *sorted(name for name in names if not name.startswith("?"))])
            raise InputError(f"{key!r} is neither an input nor a single free size; there are {known}")
    if batch is not None and not any(shape and isinstance(shape[0], Sym) for shape in declared.values()):
        raise InputError("the model's batch size is fixed, so it cannot be chosen")

    def size(dims: Sequence[Dim], axis: int) -> int:
        if not isinstance(dim := dims[axis], Sym):
            return dim
        return sizes.setdefault(name_of(dim) or str(dim), _guess(dims, axis) if axis else batch or 1)

    shapes = {}
    for name, dims in declared.items():
        if name in given:
            shapes[name] = tuple(given[name])
        elif dims is None:
            raise InputError(f"input {name!r} declares no shape; give --shape or --inputs")
        else:
            shapes[name] = tuple(size(dims, axis) for axis in range(len(dims)))
    return shapes


def _guess(dims: Sequence[Dim], axis: int) -> int:
    free = sum(isinstance(dim, Sym) for dim in dims[1:])
    if len(dims) != 4 or free < 2:
        return _LENGTH
    return _CHANNELS if free == 3 and axis == 1 else _IMAGE_SIDE


def make_inputs(graph: Graph, shapes: Shapes) -> dict[str, np.ndarray]:
    return {operand.name: _make(operand, shapes[operand.name]) for operand in graph.inputs}


def _make(operand: Operand, shape: tuple[int, ...]) -> np.ndarray:
    dtype = operand.type.dtype
    if dtype is None or dtype.hasobject or operand.type.container:
        raise InputError(
            f"values cannot be made up for input {operand.name!r} ({operand.type}); give --inputs"
        )
    random = np.random.default_rng(0)
    try:
        if "float" in dtype.name:
            return random.random(shape, np.float32).astype(dtype, copy=False)
        if dtype.kind in "iu" and dtype.itemsize == 1:
            return random.integers(0, 128, shape, dtype)
        return np.ones(shape, dtype)  # A valid token, type and index, and a mask that hides nothing.
    except (MemoryError, ValueError) as cause:
        raise InputError(f"input {operand.name!r} is too large with shape {list(shape)}") from cause


def describe_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "no inputs"
