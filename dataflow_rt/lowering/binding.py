"""Binds a program to concrete shapes: cuts it into tasks, generates their functions and plans memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.lowering.backend import Cost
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
    spent: list[list[Operand]] = field(init=False, repr=False)
    """For each task, the values from other tasks that it is the last to read."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "spent", [[] for _ in self.tasks])
        last_reader = {x: index for index, task in enumerate(self.tasks) for x in task.inputs}
        for operand in last_reader.keys() - {*self.graph.inputs, *self.graph.outputs}:
            self.spent[last_reader[operand]].append(operand)

    def run_in_order(self, inputs: Sequence[Array]) -> list[Array]:
        """Run every task on the calling thread."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for task, spent in zip(self.tasks, self.spent, strict=True):
            values.update(zip(task.outputs, task.run([values[x] for x in task.inputs]), strict=True))
            for operand in spent:
                del values[operand]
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
    graph = specialize(program.graph, input_types(program.graph, signature))
    plain = [x for x in graph.outputs if program.is_top_level or x.type.is_static]
    return bind_concrete(program, graph, cut, cores, {}, plain)


def bind_concrete(
    program: Program,
    graph: Graph,
    cut: str,
    cores: int,
    input_layouts: Mapping[Operand, Sequence[int]],
    plain_outputs: Collection[Operand],
) -> Binding:
    """A layout is an order of axes. Outputs that need not be plain stay as their kernels wrote them."""
    graph = reorder(graph)
    lanes = cores if cut == "branches" else 1
    groups = [[operation] for operation in graph.operations] if cut == "op" else _cut(program, graph, lanes)
    group_of = {x: index for index, group in enumerate(groups) for op in group for x in op.outputs}
    leaving = {x for index, group in enumerate(groups) for op in group for x in op.operands
               if group_of.get(x, index) != index}  # fmt: skip
    leaving.update(graph.outputs)
    layouts, plain = dict(input_layouts), set(plain_outputs)
    tasks: list[BoundTask] = []
    packings: list[Packing] = []
    for index, group in enumerate(groups):
        read = dict.fromkeys(x for operation in group for x in operation.operands if not x.is_constant)
        inputs = [operand for operand in read if group_of.get(operand) != index]
        outputs = {x: x in plain for operation in group for x in operation.outputs if x in leaving}
        name = program.backend_name(group[0])
        builder = _generate_task(program, group, {x: layouts.get(x) for x in inputs}, outputs, cores)
        plan = builder.plan()
        exported = dict(zip(outputs, plan.outputs, strict=True))
        layouts.update((operand, tensor.order) for operand, tensor in exported.items())
        if program.budget:
            results = [exported[x] for x in exported if program.is_top_level and x in plain]
            plan = charging(plan, program.budget, results)
        sequence = builder.backend.sequence(plan)
        tasks.append(BoundTask(name, tuple(inputs), tuple(outputs), plan, sequence, program.managers[name]))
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
    costs: dict[Hashable, Cost] = {}
    nodes = []
    for operation in operations:
        name, key = program.backend_name(operation), operation.likeness or operation
        if key not in costs:
            costs[key] = program.backends[name].cost(operation)
        predecessors = frozenset([producer[x] for x in operation.inputs if x in producer])
        nodes.append(Node(predecessors, name, *costs[key]))
    return [[operations[index] for index in group] for group in partition(nodes, lanes)]


def _generate_task(
    program: Program,
    operations: Sequence[Operation],
    inputs: Mapping[Operand, Sequence[int] | None],
    outputs: Mapping[Operand, bool],
    cores: int,
) -> TensorBuilder:
    """`inputs` gives each one's layout, and `outputs` whether each must be plain."""
    backend = program.backends[program.backend_name(operations[0])]
    foreign = {operation.operands[0] for operation in operations if operation.type == "Permute"}
    given = {x: Tensor.dynamic(x.name) if x in foreign else describe(x, order) for x, order in inputs.items()}
    builder = TensorBuilder(backend, program.store, operations, given, list(outputs), cores)
    for operation in operations:
        site = Site(builder, operation)
        if operation.type == "Permute":
            source = program.backends[operation.attributes["source"]]
            transfer = TransferFunction(source.memory, backend.memory)
            site.emit(transfer, [builder.tensor(site.operand(0))], [site.output()])
        else:
            generate(builder, site, program.bodies_of)
        for operand in operation.outputs:
            if operand in outputs:
                builder.export(site, operand, outputs[operand])
    return builder
