"""Where a model keeps its rows: in which axis of each input and output, and how many fit in a call."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dataflow_rt.batch.groups import Arrays
from dataflow_rt.errors import Error, InputError
from dataflow_rt.ir.dims import Dim, Sym
from dataflow_rt.ir.graph import Operand
from dataflow_rt.runtime.interface import TensorInfo
from dataflow_rt.runtime.model import CompiledModel


@dataclass(frozen=True)
class Slot:
    """An input or an output, as one row sees it."""

    name: str
    operand: Operand
    axis: int | None
    """The axis of the batch, if the tensor has one."""

    @property
    def dtype(self) -> np.dtype | None:
        return self.operand.type.dtype

    @property
    def dims(self) -> tuple[Dim, ...] | None:
        shape = self.operand.type.known_shape
        return shape and tuple(dim for axis, dim in enumerate(shape) if axis != self.axis)

    @property
    def sizes(self) -> tuple[int | None, ...] | None:
        """A row's shape, with None for each size that is free."""
        return None if self.dims is None else tuple(None if isinstance(x, Sym) else x for x in self.dims)

    def fit(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that a row takes here. Axes of size 1 may come and go, and a flat row may fold."""
        sizes = self.sizes
        if sizes is None:
            return shape
        candidates = [shape, (1,) * (len(sizes) - len(shape)) + shape]
        if math.prod(shape[: max(0, len(shape) - len(sizes))]) == 1:
            candidates.append(shape[len(shape) - len(sizes) :])
        fixed = tuple(size for size in sizes if size is not None)
        if len(fixed) == len(sizes) and _without_ones(shape) in (_without_ones(fixed), (math.prod(fixed),)):
            candidates.append(fixed)
        for candidate in candidates:
            pairs = zip(sizes, candidate, strict=False)
            if len(candidate) == len(sizes) and all(size in (None, given) for size, given in pairs):
                return candidate
        wanted = ", ".join("?" if size is None else str(size) for size in sizes)
        raise InputError(f"input {self.name!r} needs rows of shape [{wanted}], and this is {list(shape)}")

    def __str__(self) -> str:
        return f"{self.name!r} ({TensorInfo.of(self.name, self.operand)})"


@dataclass(frozen=True)
class Layout:
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    independent: bool
    """Whether rows may share a call."""
    copies: int
    """The batch size built into a model. A row that runs alone is repeated to fill it."""

    @property
    def mask(self) -> Slot | None:
        """The input that tells a sequence from its padding."""
        masks = [x for x in self.inputs.values() if "mask" in x.name.lower() and len(x.dims or ()) == 1]
        return masks[0] if len(masks) == 1 else None

    def describe_inputs(self) -> str:
        return f"the model takes {', '.join(map(str, self.inputs.values()))}"


def fit_inputs(layout: Layout, arrays: Arrays) -> Arrays:
    """Each input with the shape that its rows must have. A mask that is not given hides nothing."""
    fitted = {
        name: arrays[name].reshape(len(arrays[name]), *slot.fit(arrays[name].shape[1:]))
        for name, slot in layout.inputs.items()
        if name in arrays
    }
    mask = layout.mask
    if mask and mask.name not in fitted and (sequences := [x for x in fitted.values() if x.ndim > 1]):
        fitted[mask.name] = np.ones(sequences[0].shape[:2], mask.dtype)
    if missing := [name for name in layout.inputs if name not in fitted]:
        raise InputError(f"input {missing[0]!r} is missing; {layout.describe_inputs()}")
    return fitted


def layout_of(model: CompiledModel) -> Layout:
    graph, proof = model.engine.graph, model.engine.row_axes
    required = [x for x in graph.inputs if "optional" not in x.type.container]
    if not required or any(x.type.container for x in required):
        raise Error("batch inference needs a model whose inputs are tensors, and at least one")
    outputs = list(zip(graph.output_names, graph.outputs, strict=True))
    if proof is not None and len(required) == len(graph.inputs):
        return Layout(
            {x.name: Slot(x.name, x, axis) for x, axis in zip(required, proof.inputs, strict=True)},
            {name: Slot(name, x, axis) for (name, x), axis in zip(outputs, proof.outputs, strict=True)},
            independent=None not in proof.inputs,
            copies=1,
        )
    batch = _batch_dim(required)
    return Layout(
        {x.name: Slot(x.name, x, _input_axis(x, batch)) for x in required},
        {name: Slot(name, x, _axis_of(x, batch)) for name, x in outputs},
        independent=False,
        copies=batch if isinstance(batch, int) else 1,
    )


def _batch_dim(inputs: list[Operand]) -> Dim | None:
    """The leading size of the first input that has one to spare."""
    shapes = [shape for x in inputs if (shape := x.type.known_shape)]
    return next((s[0] for s in shapes if len(s) > 1 or isinstance(s[0], Sym) or s[0] == 1), None)


def _input_axis(operand: Operand, batch: Dim | None) -> int | None:
    shape = operand.type.known_shape
    # Exporters often give the batch of each input a name of its own, or none.
    if shape is None or (shape and isinstance(shape[0], Sym)):
        return 0
    return _axis_of(operand, batch)


def _axis_of(operand: Operand, batch: Dim | None) -> int | None:
    shape = operand.type.known_shape or ()
    if isinstance(batch, Sym) and batch in shape:
        return shape.index(batch)
    return 0 if shape and shape[0] in (batch, 1) else None


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
