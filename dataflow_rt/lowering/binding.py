"""Binds a program to concrete shapes: cuts it into tasks, generates their functions and plans memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.lowering.generate import generate
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.lowering.reference import TransferFunction
from dataflow_rt.lowering.reorder import reorder
from dataflow_rt.lowering.site import Site
from dataflow_rt.lowering.specialize import specialize
from dataflow_rt.lowering.tensor_builder import TensorBuilder, describe
from dataflow_rt.scheduler.budget import charging
from dataflow_rt.scheduler.function import IFunction
from dataflow_rt.scheduler.partition import Node, partition
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.tensor_manager import TensorManager
from dataflow_rt.scheduler.tensors import Tensor

if TYPE_CHECKING:
    from dataflow_rt.lowering.program import Program

# Each input's dtype and shape, or None for a sequence or an empty optional.
Signature: TypeAlias = tuple[tuple[np.dtype, tuple[int, ...]] | None, ...]


@dataclass(frozen=True, eq=False)
class BoundTask:
    """A function sequence with the operands that enter and leave it."""

    backend: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    plan: TaskPlan
    sequence: IFunction
    manager: TensorManager

    def run(self, values: Sequence[Array]) -> list[Array]:
        return self.manager.run(self.sequence, values, self.plan.arena_bytes)


@dataclass(frozen=True, eq=False)
class Binding:
    graph: Graph
    tasks: tuple[BoundTask, ...]
    packings: tuple[Packing, ...]

    def run_in_order(self, inputs: Sequence[Array]) -> list[Array]:
        """For a graph of one task, and for subgraphs, which are never cut."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for task in self.tasks:
            values.update(zip(task.outputs, task.run([values[x] for x in task.inputs]), strict=True))
        return [values[operand] for operand in self.graph.outputs]


def signature_of(values: Sequence[Array]) -> Signature:
    return tuple([(value.dtype, value.shape) if hasattr(value, "shape") else None for value in values])


def input_types(graph: Graph, signature: Signature) -> list[TensorType]:
    return [
        TensorType(*entry) if entry and not operand.type.container else TensorType(operand.type.dtype)
        for operand, entry in zip(graph.inputs, signature, strict=True)
    ]


def bind(program: Program, signature: Signature, cut: str, cores: int) -> Binding:
    """`cut` makes a task of each "op", of each of the "branches" that pay on `cores`, or of the "whole"."""
    graph = reorder(specialize(program.graph, input_types(program.graph, signature)))
    lanes = cores if cut == "branches" else 1
    groups = [[operation] for operation in graph.operations] if cut == "op" else _cut(program, graph, lanes)
    group_of = {x: index for index, group in enumerate(groups) for op in group for x in op.outputs}
    leaving = {x for index, group in enumerate(groups) for op in group for x in op.operands
               if group_of.get(x, index) != index}  # fmt: skip
    leaving.update(graph.outputs)
    layouts: dict[Operand, Any] = {}
    tasks: list[BoundTask] = []
    packings: list[Packing] = []
    for index, group in enumerate(groups):
        read = dict.fromkeys(x for operation in group for x in operation.operands if not x.is_constant)
        inputs = [operand for operand in read if group_of.get(operand) != index]
        outputs = [x for operation in group for x in operation.outputs if x in leaving]
        task, builder = _bind_task(program, graph, group, inputs, outputs, layouts, cores)
        tasks.append(task)
        packings += builder.packings
    with program.store.preparing(packings):
        for task in tasks:
            task.sequence.prepare()
    return Binding(graph, tuple(tasks), tuple(packings))


def _cut(program: Program, graph: Graph, lanes: int) -> list[list[Operation]]:
    operations = graph.operations
    if lanes == 1 and len({program.backend_name(operation) for operation in operations}) == 1:
        return [list(operations)]
    producer = {x: index for index, operation in enumerate(operations) for x in operation.outputs}
    nodes = [
        Node(
            frozenset(producer[x] for x in operation.operands if x in producer),
            program.backend_name(operation),
            *program.backends[program.backend_name(operation)].cost(operation),
        )
        for operation in operations
    ]
    return [[operations[index] for index in group] for group in partition(nodes, lanes)]


def _bind_task(
    program: Program,
    graph: Graph,
    operations: Sequence[Operation],
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    layouts: dict[Operand, Any],
    cores: int,
) -> tuple[BoundTask, TensorBuilder]:
    """`layouts` records each output's order of axes, for the tasks that read it."""
    name = program.backend_name(operations[0])
    backend = program.backends[name]
    foreign = {operation.operands[0] for operation in operations if operation.type == "Permute"}
    given = {x: Tensor.dynamic(x.name) if x in foreign else describe(x, layouts.get(x)) for x in inputs}
    builder = TensorBuilder(backend, program.store, operations, given, outputs, cores)
    exported = set(outputs)
    for operation in operations:
        site = Site(builder, operation)
        if operation.type == "Permute":
            transfer = TransferFunction(
                program.backends[operation.attributes["source"]].memory, backend.memory
            )
            site.emit(transfer, [builder.tensor(site.operand(0))], [site.output()])
        else:
            generate(builder, operation, program.bodies_of(operation))
        for operand in operation.outputs:
            if operand in exported:
                for_caller = program.is_top_level and operand in graph.outputs
                plain = for_caller or (operand in graph.outputs and operand.type.is_static)
                layouts[operand] = builder.export(site, operand, plain).order
    plan = builder.plan()
    if program.budget:
        results = [x for operand, x in zip(outputs, plan.outputs, strict=True) if operand in graph.outputs]
        plan = charging(plan, program.budget, results if program.is_top_level else ())
    task = BoundTask(
        name, tuple(inputs), tuple(outputs), plan, backend.sequence(plan), program.managers[name]
    )
    return task, builder
