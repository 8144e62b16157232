"""What a call will need in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from dataflow_rt.errors import InputError
from dataflow_rt.ir.graph import Graph
from dataflow_rt.lowering.binding import Binding, Signature
from dataflow_rt.runtime.division import Part, runs_alone
from dataflow_rt.runtime.footprint import between_tasks, held_bytes, peak_bytes
from dataflow_rt.runtime.interface import in_model_order


@dataclass(frozen=True)
class MemoryPlan:
    """Activations and scratch, leaving out the model's inputs and outputs and any dynamic tensor."""

    peak_bytes: int
    """What the plan takes, over all tasks that run at once."""
    lower_bound_bytes: int
    """The most bytes live at one step, for the same tasks."""
    unshared_bytes: int
    """What they would take if no tensor's memory were reused."""
    constant_bytes: int
    """The weights that the functions read, as packed."""
    slices: int = 1
    """The parts that the batch is cut into."""
    slices_at_once: int = 1
    dynamic_tensors: int = 0
    """How many tensors of one slice have sizes that only the run will show."""


def planned_signature(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Signature:
    """Inputs of fixed shape may be left out."""
    given = {graph.input_aliases.get(name, name) for name in shapes}
    fixed = {x.name: x.type.shape for x in graph.inputs if x.type.is_static and x.name not in given}
    signature = []
    for operand, shape in zip(graph.inputs, in_model_order(graph, {**fixed, **shapes}), strict=True):
        is_shape = np.ndim(shape) == 1 and all(
            isinstance(size, Integral) and int(size) >= 0 for size in shape
        )
        if operand.type.dtype is None or operand.type.container or not is_shape:
            raise InputError(
                f"input {operand.name!r} ({operand.type}) cannot be planned with shape {shape!r:.80}"
            )
        signature.append((operand.type.dtype, tuple(map(int, shape))))
    return tuple(signature)


def report_memory(parts: Sequence[Part], lanes: int, limit: int | None = None) -> MemoryPlan:
    binding = largest_binding(parts)
    copies = min(lanes, len(parts))
    if limit is not None:
        copies = 1 if runs_alone(binding) else min(copies, limit // max(peak_bytes(binding), 1))
    own_lanes = lanes // copies if limit is None else 1
    own = [max(task.plan.live_bytes(), default=0) for task in binding.tasks]
    bound = max(map(sum, zip(own, held_bytes(binding), strict=True)))
    inside = [task.plan.lifetimes[buffer] for task in binding.tasks for buffer in task.plan.offsets]
    unshared = sum(lifetime.nbytes for lifetime in (*inside, *between_tasks(binding)))
    return MemoryPlan(
        copies * peak_bytes(binding, own_lanes),
        copies * bound,
        copies * unshared,
        _constant_bytes({part.binding for part in parts}),
        len(parts),
        copies,
        sum(not x.type.is_static for operation in binding.graph.operations for x in operation.outputs),
    )


def largest_binding(parts: Sequence[Part]) -> Binding:
    return max(dict.fromkeys(part.binding for part in parts), key=peak_bytes)


def _constant_bytes(bindings: Iterable[Binding]) -> int:
    """Tasks may each describe the same constant, so they are told apart by where they lie."""
    stored: dict[object, int] = {}
    computed = 0
    for binding in bindings:
        steps = (step for task in binding.tasks for step in task.plan.steps)
        blocks = (x.buffer for step in steps for x in step.tensors if x.buffer.constant is not None)
        read = {_address(buffer.constant): buffer.nbytes or 0 for buffer in blocks}
        stored.update((packing.key, packing.nbytes) for packing in binding.packings if packing.key)
        own = sum(packing.nbytes for packing in binding.packings if not packing.key)
        computed = max(computed, own + sum(read.values()))
    return computed + sum(stored.values())


def _address(block: object) -> int:
    interface = getattr(block, "__array_interface__", None) or getattr(
        block, "__cuda_array_interface__", None
    )
    return interface["data"][0] if interface else id(block)
