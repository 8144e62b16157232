"""Cuts a graph into stages, so that a new shape binds only those that it changes.

A decoder's cache grows at every step, but no layer with weights sees its length. Such a size is called
light. Stages alternate between the operations that depend on a light size and those that do not, and
stages that do the same thing, as the attention of each layer does, are one and the same.

The symbolic shapes only guide the cut. Each stage is still checked against the shapes that it gets.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dataflow_rt.ir.dims import Dim, name_of, names_in
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.lowering.likeness import graph_likeness
from dataflow_rt.ops.registry import find_operator

# A smaller constant is part of a formula, as the frequencies of a rotation are.
_LEAST_WEIGHTS = 1024
# With fewer, the light sizes do not run through the layers, and branches may be worth more than stages.
_LEAST_STAGES = 5
_ROUNDING = 32


@dataclass(frozen=True, eq=False)
class Stage:
    """`sizes` are the names that its Dimensions read, and `results` its outputs that go to the caller."""

    graph: Graph
    sizes: tuple[str, ...]
    results: tuple[int, ...]
    is_interpreted: bool
    """It only makes masks and positions, which takes less time than binding it would."""


class StageUse(NamedTuple):
    """A stage with the operands of the whole graph that enter it, leave it, and are not needed after it."""

    stage: Stage
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    spent: tuple[Operand, ...]


class Stages(NamedTuple):
    light_sizes: frozenset[str]
    uses: tuple[StageUse, ...]

    def rounded(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """With each light size a little less, so that one estimate serves for many steps."""
        return {
            name: size - size % _ROUNDING if name in self.light_sizes else size
            for name, size in sizes.items()
        }


def cut_into_stages(graph: Graph) -> Stages | None:
    """None where that would save nothing, or where not all shapes follow from those of the inputs."""
    named = {name for x in graph.inputs for dim in x.type.known_shape or () if (name := name_of(dim))}
    if not named or not _has_known_shapes(graph, named) or not (light := _light_sizes(graph, named)):
        return None
    formulas = _formulas(graph)
    # Rules need the contents of shapes and scalars, so each stage works those out for itself.
    copied = {x: op for op in formulas if all(x.type.is_static for x in op.outputs) for x in op.outputs}
    placed = [operation for operation in graph.operations if operation.outputs[0] not in copied]
    if len({x for operation in placed for x in operation.outputs} & {*graph.outputs}) < len(graph.outputs):
        return None
    position = {operation: index for index, operation in enumerate(graph.operations)}
    needs = {op: sorted(_with_producers(op, copied), key=position.__getitem__) for op in placed}
    varying = {op for op in placed if op in formulas or not light.isdisjoint(_sizes_of(needs[op]))}
    groups = [{x: None for op in group for x in needs[op]} for group in _alternating(placed, varying)]
    return Stages(light, _uses(graph, groups)) if len(groups) >= _LEAST_STAGES else None


def _has_known_shapes(graph: Graph, named: set[str]) -> bool:
    operands = [*graph.inputs, *(x for operation in graph.operations for x in operation.outputs)]
    shapes = {operand.type.known_shape for operand in operands}
    return all(shape is not None and names_in(shape) <= named for shape in shapes) and not any(
        operation.subgraphs for operation in graph.operations
    )


def _light_sizes(graph: Graph, named: set[str]) -> frozenset[str]:
    layers = [*filter(_has_weights, graph.operations)]
    return frozenset(named - _sizes_of(layers) if layers else ())


def _has_weights(operation: Operation) -> bool:
    constants = [x.type.size for x in operation.operands if x.is_constant]
    return bool(find_operator(operation.type).flops) and max(constants, default=0) >= _LEAST_WEIGHTS


def _sizes_of(operations: Iterable[Operation]) -> set[str]:
    dims: set[Dim] = set()
    for operation in operations:
        dims.update(*(x.type.shape for x in (*operation.operands, *operation.outputs)))
        dims.update(operation.attributes["dims"] if operation.type == "Dimensions" else ())
    return names_in(dims)


def _formulas(graph: Graph) -> set[Operation]:
    """The operations that follow from sizes alone, and that binding the whole would fold."""
    formulas: set[Operation] = set()
    known: set[Operand] = set()
    for operation in graph.operations:
        is_known = all(x.is_constant or x in known for x in operation.operands)
        if is_known and not find_operator(operation.type).random and not _has_weights(operation):
            formulas.add(operation)
            known.update(operation.outputs)
    return formulas


def _with_producers(operation: Operation, producers: Mapping[Operand, Operation]) -> list[Operation]:
    needed = [operation]
    for reader in needed:
        needed += {producers[x] for x in reader.operands if x in producers}.difference(needed)
    return needed


def _alternating(operations: Sequence[Operation], varying: Collection[Operation]) -> list[list[Operation]]:
    """Each goes in the first group of its kind that can run it, or else in the one that has all its readers.

    So what all layers share, such as a mask, is in none of their groups, and what one layer needs is in its.
    """
    producer = {x: operation for operation in operations for x in operation.outputs}
    levels: dict[Operation, int] = {}
    for operation in operations:
        earliest = max((levels[producer[x]] for x in operation.operands if x in producer), default=0)
        levels[operation] = earliest + (earliest % 2 == (operation in varying))
    read_at: dict[Operation, set[int]] = defaultdict(set)
    for operation in reversed(operations):
        if len(read_at[operation]) == 1 and (level := min(read_at[operation])) % 2 == levels[operation] % 2:
            levels[operation] = level
        for operand in operation.operands:
            if operand in producer:
                read_at[producer[operand]].add(levels[operation])
    groups = defaultdict(list)
    for operation in operations:
        groups[levels[operation]].append(operation)
    return [groups[level] for level in sorted(groups)]


def _uses(graph: Graph, groups: Sequence[Collection[Operation]]) -> tuple[StageUse, ...]:
    entering = []
    for group in groups:
        made = {x for operation in group for x in operation.outputs}
        read = (x for operation in group for x in operation.operands if not x.is_constant and x not in made)
        entering.append(tuple(dict.fromkeys(read)))
    leaving = set(graph.outputs).union(*entering)
    last_reader = {x: inputs for inputs in entering for x in inputs if x not in graph.outputs}
    stages: dict[Hashable, Stage] = {}
    uses = []
    for operations, inputs in zip(groups, entering, strict=True):
        outputs = tuple(x for operation in operations for x in operation.outputs if x in leaving)
        stage = _stage(Graph(inputs, outputs, tuple(x.name for x in outputs), tuple(operations)), graph)
        stage = stages.setdefault((graph_likeness(stage.graph), stage.results), stage)
        spent = tuple(x for x in inputs if last_reader.get(x) is inputs)
        uses.append(StageUse(stage, inputs, outputs, spent))
    return tuple(uses)


def _stage(own: Graph, whole: Graph) -> Stage:
    sizes = _sizes_of(operation for operation in own.operations if operation.type == "Dimensions")
    results = tuple(index for index, operand in enumerate(own.outputs) if operand in whole.outputs)
    is_interpreted = (
        not results
        and all(x in whole.inputs and x.type.dtype in (np.bool_, np.int32, np.int64) for x in own.inputs)
        and not any(map(_has_weights, own.operations))
    )
    return Stage(own, tuple(sorted(sizes)), results, is_interpreted)
