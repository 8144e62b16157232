"""If, Loop, Scan and SequenceMap.

A body is a closed graph. The values that it captures follow the operator's own inputs, and its own.
Its types are written in the names of its inputs' sizes, so the shape rules only have to substitute.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Sym, differ, dim_max, evaluate, name_of, names_in, unknown
from dataflow_rt.ir.graph import Graph
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.parameters import read_scalar
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import normalize_axis

Body: TypeAlias = Callable[[list[Array]], list[Array]]
Sizes: TypeAlias = Mapping[str, Dim]


@dataclass(frozen=True)
class Signature:
    """A body's types. A loop that never runs has nothing else to shape its empty outputs by."""

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]

    @staticmethod
    def of(body: Graph) -> Signature:
        inputs, outputs = (
            tuple(TensorType(operand.type.dtype, operand.type.known_shape) for operand in operands)
            for operands in (body.inputs, body.outputs)
        )
        return Signature(inputs, outputs)

    def sizes(self, shapes: Sequence[Shape | None]) -> Sizes:
        """What the names in the inputs' shapes stand for."""
        if len(shapes) != len(self.inputs):
            raise ValueError(f"its body takes {len(self.inputs)} inputs, and is given {len(shapes)}")
        sizes: dict[str, Dim] = {}
        for declared, shape in zip(self.inputs, shapes, strict=True):
            if shape is not None and declared.known_shape is not None and declared.rank == len(shape):
                sizes |= {
                    name: size
                    for dim, size in zip(declared.shape, shape, strict=True)
                    if (name := name_of(dim))
                }
        return sizes


def common_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """What is known of a shape that may be either."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(left if left == right else unknown() for left, right in zip(a, b, strict=True))


def _substitute(type_: TensorType, sizes: Sizes) -> Shape | None:
    concrete = {name: size for name, size in sizes.items() if not isinstance(size, Sym)}

    def size_of(dim: Dim) -> Dim:
        if (name := name_of(dim)) and name in sizes:
            return sizes[name]
        # A body that will not run need not make sense for these sizes.
        if names_in([dim]) <= concrete.keys() and (size := evaluate(dim, concrete)) >= 0:
            return size
        return unknown()

    return None if type_.known_shape is None else tuple(map(size_of, type_.shape))


def _either_dtype(a: TensorType, b: TensorType, what: str) -> np.dtype | None:
    if a.dtype is not None and b.dtype is not None and a.dtype != b.dtype:
        raise ValueError(f"{what} must have one type, and has {a.dtype} and {b.dtype}")
    return b.dtype if a.dtype is None else a.dtype


def _is_true(condition: Array | TensorType) -> bool:
    return bool(read_scalar(condition, "the condition"))


def _if_dtypes(*_: TensorType, then_branch: Graph, else_branch: Graph) -> list[np.dtype | None]:
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ValueError("its branches must have the same number of outputs")
    pairs = zip(then_branch.outputs, else_branch.outputs, strict=True)
    return [_either_dtype(a.type, b.type, f"output {index}") for index, (a, b) in enumerate(pairs)]


def _if_shapes(
    condition: TensorType, *captured: TensorType, then_branch: Graph, else_branch: Graph
) -> list[Shape | None]:
    def shapes(branch: Graph) -> list[Shape | None]:
        signature = Signature.of(branch)
        sizes = signature.sizes([x.known_shape for x in captured])
        return [_substitute(output, sizes) for output in signature.outputs]

    if condition.value is not None:
        return shapes(then_branch if _is_true(condition) else else_branch)
    return list(map(common_shape, shapes(then_branch), shapes(else_branch)))


@operator("If", shape=_if_shapes, dtype=_if_dtypes)
def if_(
    xp: Namespace, condition: Array, *captured: Array, then_branch: Body, else_branch: Body
) -> tuple[Array, ...]:
    return tuple((then_branch if _is_true(condition) else else_branch)(list(captured)))


def _iteration_shapes(
    signature: Signature, states: Sequence[Shape | None], others: Sequence[Shape | None]
) -> tuple[list[Shape | None], list[Shape | None]]:
    """The shapes of the final states, and of what each iteration adds to the other outputs.

    The body's inputs and outputs both begin with the states. A size that it hands on unchanged is kept.
    """
    finals: list[Shape | None] = []
    for first, before, after in zip(states, signature.inputs, signature.outputs, strict=False):
        shapes = first, before.known_shape, after.known_shape
        if None in shapes or len({len(shape or ()) for shape in shapes}) > 1:
            finals.append(None)
        else:
            finals.append(tuple(size if a == b else unknown() for size, a, b in zip(*shapes, strict=True)))  # type: ignore[arg-type]
    sizes = signature.sizes([*finals, *others])
    return finals, [_substitute(output, sizes) for output in signature.outputs[len(states) :]]


def _iteration_dtypes(signature: Signature, states: Sequence[TensorType]) -> list[np.dtype | None]:
    if len(signature.outputs) < len(states):
        raise ValueError(f"its body must return its {len(states)} states")
    pairs = zip(states, signature.outputs, strict=False)
    carried = [_either_dtype(first, later, f"state {index}") for index, (first, later) in enumerate(pairs)]
    return carried + [output.dtype for output in signature.outputs[len(states) :]]


def _inserted(shape: Shape | None, axis: int, size: Dim) -> Shape | None:
    if shape is None:
        return None
    axis = normalize_axis(axis, len(shape) + 1)
    return (*shape[:axis], size, *shape[axis:])


def _stack_nothing(
    xp: Namespace,
    signature: Signature,
    states: Sequence[Array],
    others: Sequence[Shape | None],
    axes: Sequence[int],
) -> list[Array]:
    _, shapes = _iteration_shapes(signature, _shapes_of(states), others)
    return [
        xp.empty(
            [0 if isinstance(dim, Sym) else dim for dim in _inserted(shape, axis, 0) or (0,)], output.dtype
        )
        for shape, axis, output in zip(shapes, axes, signature.outputs[len(states) :], strict=True)
    ]


def _shapes_of(values: Sequence[Array]) -> list[Shape | None]:
    return [getattr(value, "shape", None) for value in values]


def _split(values: Sequence[Any], count_at_end: int) -> tuple[list[Any], list[Any]]:
    if not 0 <= count_at_end <= len(values):
        raise ValueError(f"it needs at least {count_at_end} more inputs, and has {len(values)}")
    return list(values[: len(values) - count_at_end]), list(values[len(values) - count_at_end :])


def _without_counters(signature: Signature) -> Signature:
    return Signature(signature.inputs[2:], signature.outputs[1:])


def _loop_dtypes(*inputs: TensorType, signature: Signature, num_captured: int) -> list[np.dtype | None]:
    return _iteration_dtypes(_without_counters(signature), _split(inputs[2:], num_captured)[0])


def _loop_shapes(
    limit: TensorType | None = None,
    condition: TensorType | None = None,
    *values: TensorType,
    signature: Signature,
    num_captured: int,
) -> list[Shape | None]:
    states, captured = _split([x.known_shape for x in values], num_captured)
    finals, steps = _iteration_shapes(_without_counters(signature), states, captured)
    trips: Dim = unknown()
    if condition is None and limit and (limit.value is not None or limit.symbolic is not None):
        trips = dim_max(read_scalar(limit, "the trip count"), 0)
    return finals + [_inserted(step, 0, trips) for step in steps]


@operator("Loop", shape=_loop_shapes, dtype=_loop_dtypes)
def loop(
    xp: Namespace,
    limit: Array = None,
    condition: Array = None,
    *values: Array,
    body: Body,
    signature: Signature,
    num_captured: int = 0,
) -> tuple[Array, ...]:
    """With a trip count and no condition, the body's condition is ignored, as the standard says."""
    states, captured = _split(values, num_captured)
    trips = float("inf") if limit is None else int(read_scalar(limit, "the trip count"))
    obeys_body = condition is not None or limit is None
    running = condition is None or _is_true(condition)
    steps: list[list[Array]] = []
    iteration = 0
    while iteration < trips and (running or not obeys_body):
        again, *results = body([xp.asarray(iteration, np.int64), xp.asarray(running), *states, *captured])
        running, states = _is_true(again), results[: len(states)]
        if len(results) > len(states):
            steps.append(results[len(states) :])
        iteration += 1
    if iteration == 0:
        inner = _without_counters(signature)
        axes = [0] * (len(inner.outputs) - len(states))
        return (*states, *_stack_nothing(xp, inner, states, _shapes_of(captured), axes))
    return (*states, *(xp.stack(column) for column in zip(*steps, strict=True)))


def _each(name: str, values: Sequence[int] | None, count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise ValueError(f"{name} must have {count} entries, and has {len(values)}")
    return values or [0] * count


def scanned_shapes(
    shapes: Sequence[Shape | None], scan_input_axes: Sequence[int] | None
) -> tuple[Dim, list[Shape | None]]:
    """The number of steps, and the shape of each input's slices."""
    if not shapes:
        raise ValueError("it needs an input to scan")
    lengths: list[Dim] = []
    slices: list[Shape | None] = []
    for shape, axis in zip(shapes, _each("scan_input_axes", scan_input_axes, len(shapes)), strict=True):
        if shape is not None:
            axis = normalize_axis(axis, len(shape))
            lengths.append(shape[axis])
        slices.append(None if shape is None else shape[:axis] + shape[axis + 1 :])
    if any(differ(length, lengths[0]) for length in lengths):
        raise ValueError(f"the scanned inputs must have one length, and have {lengths}")
    return lengths[0] if lengths else unknown(), slices


def _scan_dtypes(
    *inputs: TensorType, signature: Signature, num_scan_inputs: int, num_captured: int
) -> list[np.dtype | None]:
    return _iteration_dtypes(signature, _split(inputs, num_scan_inputs + num_captured)[0])


def _scan_shapes(
    *inputs: TensorType,
    signature: Signature,
    num_scan_inputs: int,
    num_captured: int,
    scan_input_axes: Sequence[int] | None,
    scan_output_axes: Sequence[int] | None,
) -> list[Shape | None]:
    own, captured = _split([x.known_shape for x in inputs], num_captured)
    states, scanned = _split(own, num_scan_inputs)
    length, slices = scanned_shapes(scanned, scan_input_axes)
    finals, steps = _iteration_shapes(signature, states, slices + captured)
    axes = _each("scan_output_axes", scan_output_axes, len(steps))
    return finals + [_inserted(step, axis, length) for step, axis in zip(steps, axes, strict=True)]


@operator("Scan", shape=_scan_shapes, dtype=_scan_dtypes)
def scan(
    xp: Namespace,
    *inputs: Array,
    body: Body,
    signature: Signature,
    num_scan_inputs: int,
    num_captured: int = 0,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> tuple[Array, ...]:
    own, captured = _split(inputs, num_captured)
    states, scanned = _split(own, num_scan_inputs)
    length, slices = scanned_shapes(_shapes_of(scanned), scan_input_axes)
    output_count = len(signature.outputs) - len(states)
    output_axes = _each("scan_output_axes", scan_output_axes, output_count)
    if length == 0:
        return (*states, *_stack_nothing(xp, signature, states, slices + _shapes_of(captured), output_axes))
    input_axes = _each("scan_input_axes", scan_input_axes, len(scanned))
    backwards = _each("scan_input_directions", scan_input_directions, len(scanned))
    scanned = [
        xp.moveaxis(x, axis, 0)[:: -1 if back else 1]
        for x, axis, back in zip(scanned, input_axes, backwards, strict=True)
    ]
    steps = []
    for step in range(int(length)):
        results = body([*states, *(x[step, ...] for x in scanned), *captured])
        steps.append(results[len(states) :])
        states = results[: len(states)]
    backwards = _each("scan_output_directions", scan_output_directions, output_count)
    columns = zip(zip(*steps, strict=True), output_axes, backwards, strict=True)
    return (*states, *(xp.stack(column[:: -1 if back else 1], axis) for column, axis, back in columns))


def _mapped_dtypes(*_: TensorType, body: Graph) -> list[np.dtype | None]:
    return [output.type.dtype for output in body.outputs]


@operator("SequenceMap", dtype=_mapped_dtypes)
def sequence_map(
    xp: Namespace, sequence: list[Array], *others: Array, body: Body, num_captured: int = 0, output_count: int
) -> tuple[list[Array], ...]:
    """The last `num_captured` inputs reach the body whole, even if they are sequences."""
    own, captured = _split([sequence, *others], num_captured)
    if any(isinstance(x, list) and len(x) != len(sequence) for x in own):
        raise ValueError("its sequences must have one length")
    steps = [
        body([x[index] if isinstance(x, list) else x for x in own] + captured)
        for index in range(len(sequence))
    ]
    return tuple([step[index] for step in steps] for index in range(output_count))
