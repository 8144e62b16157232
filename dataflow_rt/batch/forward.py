"""One call of the model, from arrays with a row in each entry of their first axis to arrays of that kind.

Scaling pixels and pooling are written against an array namespace. So on a GPU they happen there, and only
bytes go up and embeddings come down.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from dataflow_rt.batch.groups import Arrays
from dataflow_rt.batch.layout import Layout, Slot, layout_of
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.errors import Error
from dataflow_rt.ir.types import Array
from dataflow_rt.runtime.interface import convert_input
from dataflow_rt.runtime.model import CompiledModel
from dataflow_rt.scheduler.memory import HOST, Memory

EMBEDDING = "embedding"
# Under this name a mask may come with the inputs of a model that takes none, for pooling.
SPARE_MASK = ""
# How far two sound ways to compute a result may differ, relative to its size.
_ROUNDING = {"float32": 1e-4, "tf32": 3e-3, "float16": 1e-2, "bfloat16": 5e-2}

# Turns an encoder's array into the model's input, given the namespace where it lives.
Finisher = Callable[[Any, Array], Array]


class Forward:
    def __init__(self, model: CompiledModel, recipe: Recipe, finish: Finisher | None = None) -> None:
        self._model = model
        self.layout = layout = layout_of(model)
        self._recipe = recipe
        self._finish = finish
        self._stopped = False
        self.slots = _chosen_outputs(layout, recipe)
        has_halves = any("float16" in str(x.type.dtype) for x in model.engine.graph.constants())
        self.rounding = max(_ROUNDING[model.options.precision], _ROUNDING["float16"] * has_halves)
        backends = list(model.engine.program.backends.values())
        self.on_device = model.engine.crossing is not None
        has_strings = any(x.dtype == np.dtype(object) for x in (*layout.inputs.values(), *self.slots))
        stays = len(model.options.backends) == 1 and not has_strings
        self._xp: Any = backends[0].xp if stays else np
        self._memory: Memory = backends[0].memory if stays else HOST

    def __call__(self, arrays: Arrays) -> Arrays:
        if self._stopped:
            raise CancelledError
        count = len(next(iter(arrays.values())))
        mask = arrays.get(self.layout.mask.name if self.layout.mask else SPARE_MASK)
        inputs = {x.name: self._input(x, arrays[x.name]) for x in self.layout.inputs.values()}
        results = self._model.run(inputs)
        outputs = {slot.name: self._by_row(self._xp, slot, results[slot.name], count) for slot in self.slots}
        outputs = self._reduce(self._xp, outputs, mask)
        return self._normalized({name: self._memory.access(array) for name, array in outputs.items()})

    def stop(self) -> None:
        """Calls that have not begun raise from now on."""
        self._stopped = True

    def finish_on_host(self, results: Arrays) -> Arrays:
        """What a call on one row gives, if the model's outputs are these."""
        outputs = {x.name: self._by_row(np, x, results[x.name], 1) for x in self.slots}
        return self._normalized(self._reduce(np, outputs, None))

    def example(self) -> Arrays:
        """A row with the outputs' types and ranks, as far as the model declares them."""
        known = [slot for slot in self.slots if slot.dtype is not None and slot.sizes is not None]
        outputs = {
            x.name: np.full(
                [1, *(size or 1 for size in x.sizes or ())], "" if x.dtype == object else 0, x.dtype
            )
            for x in known
        }
        return self._reduce(np, outputs, None) if outputs else {}

    def _input(self, slot: Slot, array: Array) -> Array:
        if self._finish is not None:
            array = self._finish(self._xp, self._memory.adopt(array))
        else:
            if self._recipe.real_values and slot.operand.quantization:
                array = quantize(np, slot, array)
            array = self._memory.adopt(convert_input(slot.operand, array))
        if slot.axis is None:
            return array.reshape(array.shape[1:])
        if self.layout.copies > 1:
            array = self._xp.repeat(array, self.layout.copies, axis=0)
        return self._xp.moveaxis(array, 0, slot.axis) if slot.axis else array

    def _by_row(self, xp: Any, slot: Slot, array: Array, count: int) -> Array:
        if not hasattr(array, "shape"):
            raise Error(f"output {slot.name!r} is not a tensor; choose the outputs to write with --output")
        if slot.axis is None:
            return array[None]
        if slot.axis:
            array = xp.moveaxis(array, slot.axis, 0)
        if self.layout.copies > 1:
            return array[:1]
        # A reshape may have folded another axis into the batch.
        return array if len(array) == count else array.reshape(count, len(array) // count, *array.shape[1:])

    def _reduce(self, xp: Any, outputs: Arrays, mask: np.ndarray | None) -> Arrays:
        recipe = self._recipe
        if recipe.real_values or recipe.pool or recipe.normalize or recipe.classifies:
            outputs = {x.name: _real(xp, x, outputs[x.name]) for x in self.slots if x.name in outputs}
        if recipe.pool:
            outputs = {EMBEDDING: _pool(xp, recipe.pool, self.slots[0], outputs[self.slots[0].name], mask)}
        return outputs

    def _normalized(self, outputs: Arrays) -> Arrays:
        if not self._recipe.normalize:
            return outputs
        return {name: _unit_length(x) if x.dtype.kind == "f" else x for name, x in outputs.items()}


def quantize(xp: Any, slot: Slot, real: Array) -> Array:
    assert slot.dtype is not None
    scale, zero_point = _scale_and_zero_point(xp, slot, real.ndim)
    limits = np.iinfo(slot.dtype)
    stored = xp.clip(xp.rint(real / scale) + zero_point, limits.min, limits.max)
    # A NaN has no stored value, and is left for the check on inputs to refuse.
    return stored if xp.isnan(stored).any() else stored.astype(slot.dtype)


def _real(xp: Any, slot: Slot, stored: Array) -> Array:
    if slot.operand.quantization is None or stored.dtype.kind not in "iu":
        return stored.astype(np.float32) if "float16" in stored.dtype.name else stored
    scale, zero_point = _scale_and_zero_point(xp, slot, stored.ndim)
    return (stored.astype(np.float32) - zero_point) * scale


def _scale_and_zero_point(xp: Any, slot: Slot, rank: int) -> Sequence[Array]:
    quantization = slot.operand.quantization
    assert quantization is not None
    shape = [1] * rank
    if quantization.axis is not None:
        shape[quantization.axis + (slot.axis is None)] = -1
    return [xp.asarray(x, np.float32).reshape(shape) for x in (quantization.scale, quantization.zero_point)]


def _pool(xp: Any, kind: str, slot: Slot, tokens: Array, mask: np.ndarray | None) -> Array:
    if tokens.ndim != 3:
        raise Error(
            f"--pool needs an output with a vector for each token, and {slot} is not one; "
            "choose another with --output, or leave --pool out"
        )
    if kind == "cls":
        return xp.ascontiguousarray(tokens[:, 0])
    if mask is None or mask.shape != tokens.shape[:2]:
        return tokens.mean(axis=1)
    weights = (mask[:, None] != 0).astype(np.result_type(tokens.dtype, np.float32))
    weights /= np.maximum(weights.sum(axis=2, keepdims=True), 1)
    return (xp.asarray(weights) @ tokens)[:, 0]


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    if vectors.ndim < 2:
        return vectors
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True)), 1e-12)


def _chosen_outputs(layout: Layout, recipe: Recipe) -> list[Slot]:
    for name in recipe.outputs:
        if name not in layout.outputs:
            raise Error(
                f"there is no output {name!r}; the model has {', '.join(map(str, layout.outputs.values()))}"
            )
    slots = [layout.outputs[name] for name in dict.fromkeys(recipe.outputs or layout.outputs)]
    if not (recipe.pool or recipe.classifies):
        return slots
    if len(recipe.outputs) > 1:
        raise Error("--pool, --top-k and --labels apply to one output; give --output once")
    wanted_rank = 2 if recipe.pool else 1
    return [next((slot for slot in slots if len(slot.sizes or ()) == wanted_rank), slots[0])]
