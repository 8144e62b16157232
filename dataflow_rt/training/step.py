"""Writes the graph of one step. It is pure: the state goes in, and a new one comes out.

Inputs: the model's, each weight followed by its slots, the loss's, and the optimiser's numbers.
Outputs: the loss, a number that is finite only if all of the new state is, and the new state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from dataflow_rt.errors import ModelError
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.differentiation import differentiate
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.passes.dead_code import remove_dead_code
from dataflow_rt.training.losses import Loss
from dataflow_rt.training.optimizers import Optimizer
from dataflow_rt.training.rewrites import ready_to_differentiate
from dataflow_rt.training.weights import Template


def build_step(template: Template, forward: Graph, loss: Loss, optimizer: Optimizer) -> Graph:
    """`forward` is the template's graph, with the one output that the loss takes."""
    builder = GraphBuilder(f"{forward.name}/step")
    builder.adopt_inputs(template.inputs)
    states, views = [], []
    for weight in template.weights:
        type_ = weight.operand.type
        shape = [type_.shape[axis] for axis in weight.order]
        names = [f"{kind}/{weight.name}" for kind in ("weight", *optimizer.slots)]
        states.append([builder.input(name, type_.dtype, shape) for name in names])
        attributes = {"perm": weight.back}
        views.append(Operation("Transpose", (states[-1][0],), (weight.operand,), attributes, weight.name))

    forward = replace(forward, inputs=tuple(builder.inputs), operations=(*views, *forward.operations))
    forward = ready_to_differentiate(forward)
    for operation in forward.operations:
        builder.append(operation)
    value = loss.add_to(builder, forward.outputs[0])
    gradients = differentiate(builder, value, [state[0] for state in states])
    if not any(gradients):
        raise ModelError(
            f"output {forward.output_names[0]!r} does not depend on the weights that are trained"
        )

    count = len(optimizer.numbers(1, 1))
    numbers = [builder.input(f"optimizer/{index}", np.float64, ()) for index in range(count)]
    first_update = len(builder.operations)
    results: list[Operand] = []
    checks = []
    for weight, state, g in zip(template.weights, states, gradients, strict=True):
        op = partial(builder.op, name=f"{weight.name}/update")
        own_numbers = [op("Cast", number, to=state[0].type.dtype) for number in numbers]
        new = optimizer.update(op, g, state, own_numbers) if g else state
        results += new
        # A bad gradient reaches the weight, except through a mean square that overflows.
        checks += [op("Cast", op("ReduceSum", x, keepdims=0), to=value.type.dtype) for x in new[::2]]
    builder.output("loss", value)
    builder.output("check", reduce(partial(builder.op, "Add", name="check"), checks))
    for index, result in enumerate(results):
        builder.output(f"state/{index}", result)
    operations = _interleaved(builder.operations, first_update)
    return remove_dead_code(replace(builder.build(), operations=operations))


def _interleaved(operations: Sequence[Operation], first_update: int) -> tuple[Operation, ...]:
    """Each update follows its gradient at once, which is then released while it is still in the cache."""
    made_at: dict[Operand, int] = {}
    places = []
    for index, operation in enumerate(operations):
        is_update = index >= first_update
        places.append(max(made_at.get(x, 0) for x in operation.operands) if is_update else index)
        made_at.update(dict.fromkeys(operation.outputs, places[-1]))
    return tuple(operations[index] for index in sorted(range(len(operations)), key=places.__getitem__))
