"""The CUDA backend's own passes: narrow storage, and chains that become one kernel each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow_rt.backends.cuda.expressions import C_TYPES, has_expression
from dataflow_rt.ir.graph import Graph, Operand, Operation
from dataflow_rt.ops.elements import is_float
from dataflow_rt.ops.fused import ElementStep
from dataflow_rt.passes.fuse_elementwise import MOST_INPUTS, MOST_STEPS, fuse_elementwise
from dataflow_rt.passes.precision import STORAGE_DTYPES, narrow_storage
from dataflow_rt.passes.rewriting import Replacement, Rewriter, apply_patterns, pattern

ALONG_ROWS = ("LayerNormalization", "RMSNormalization", "Softmax", "LogSoftmax")
# Tensor cores want eight channels at a time, so images with up to this many are folded first.
FEW_CHANNELS = 4


def rewrite(graph: Graph, precision: str) -> Graph:
    if precision in STORAGE_DTYPES:
        graph = narrow_storage(graph, STORAGE_DTYPES[precision])
    return apply_patterns(fuse_elementwise(graph, has_expression), (along_rows, longer_chain, casting_stem))


def is_kernel_float(dtype: np.dtype | None) -> bool:
    """Whether kernels that compute in float32 lose nothing of it."""
    return dtype in C_TYPES and dtype is not None and is_float(dtype) and dtype.itemsize <= 4


def is_stem(w: Operand, group: int) -> bool:
    return w.is_constant and w.type.rank == 4 and group == 1 and w.type.shape[1] <= FEW_CHANNELS


@pattern(*ALONG_ROWS)
def along_rows(graph: Rewriter, operation: Operation) -> Replacement:
    x, attributes = operation.operands[0], operation.attributes
    if len(operation.outputs) > 1 or attributes["axis"] not in (-1, x.type.rank - 1):
        return None
    if not all(is_kernel_float(operand.type.dtype) for operand in operation.operands):
        return None
    if attributes.get("stash_type") is not None and attributes["stash_type"] != np.float32:
        return None
    return _chain(graph, operation, [])


@pattern("Chain", "Elementwise")
def longer_chain(graph: Rewriter, operation: Operation) -> Replacement:
    """Takes in what has the same shape, and reads of a table's rows, which cost no more than their result."""
    shape = operation.outputs[0].type.shape
    for x in operation.operands:
        producer = graph.sole_producer(x, "Chain", "Elementwise", "Gather")
        if producer is None or any(
            step.operator == "FusedConv" for op in (producer, operation) for step in _steps(op)
        ):
            continue
        if producer.type == "Gather":
            table = producer.operands[0]
            is_lookup = table.is_constant and table.type.rank == 2 and producer.attributes["axis"] in (0, -2)
            joins = is_lookup and table.type.size > 0 and x.type.shape[-1:] == shape[-1:]
        elif [step.operator for step in _steps(producer)] == ["Gather", "Cast"]:
            joins = x.type.shape[-1:] == shape[-1:]
        else:  # Two chains of elementwise steps alone were left apart for a reason.
            joins = x.type.shape == shape and "Chain" in (producer.type, operation.type)
        steps = [*_steps(producer), *_steps(operation)]
        # What a Gather reads stays an input of the chain.
        is_index = any(s.operator == "Gather" and x in _read_by(s, operation) for s in _steps(operation))
        is_small = (
            len(steps) <= MOST_STEPS and len({*producer.operands, *operation.operands}) <= MOST_INPUTS + 4
        )
        if joins and is_small and not is_index and sum(step.operator in ALONG_ROWS for step in steps) <= 1:
            return _chain(graph, operation, [producer])
    return None


@pattern("FusedConv")
def casting_stem(graph: Rewriter, conv: Operation) -> Replacement:
    """Folding the image casts it too."""
    x, w, *others = conv.operands
    cast = graph.sole_producer(x, "Elementwise")
    if cast is None or [step.operator for step in _steps(cast)] != ["Cast"] or conv.input(3):
        return None
    if not is_stem(w, conv.attributes["conv"]["group"]) or not all(other.is_constant for other in others):
        return None
    is_narrowing = cast.operands[0].type.dtype == np.float32 and is_kernel_float(x.type.dtype)
    return _chain(graph, conv, [cast]) if is_narrowing else None


def _steps(operation: Operation) -> Sequence[ElementStep]:
    """The operation as steps whose sources count through its inputs."""
    if "steps" in operation.attributes:
        return tuple(operation.attributes["steps"])
    sources = tuple(index if x else None for index, x in enumerate(operation.inputs))
    # A Gather can fail, and its error should name it and not the chain.
    blame = {"node": str(operation)} if operation.type == "Gather" else {}
    return (ElementStep(operation.type, {**operation.attributes, **blame}, sources),)


def _read_by(step: ElementStep, operation: Operation) -> list[Operand | None]:
    return [operation.input(source) for source in step.sources if source is not None]


def _chain(graph: Rewriter, last: Operation, earlier: Sequence[Operation]) -> Operand:
    inner = {operation.outputs[0] for operation in earlier}
    inputs = list(dict.fromkeys(x for op in (*earlier, last) for x in op.operands if x not in inner))
    position: dict[Operand | None, int] = {operand: index for index, operand in enumerate(inputs)}
    steps: list[ElementStep] = []
    for operation in (*earlier, last):
        first, own = len(inputs) + len(steps), _steps(operation)
        moved = [*map(position.get, operation.inputs), *range(first, first + len(own))]
        steps += [
            s._replace(sources=tuple(None if at is None else moved[at] for at in s.sources)) for s in own
        ]
        position[operation.outputs[0]] = first + len(own) - 1
    # Named after its heaviest part, which is what a profile should show.
    name = next((op.name for op in (last, *earlier) if op.type != "Elementwise"), last.name)
    return graph.op("Chain", *inputs, name=name, steps=steps, dtype=last.outputs[0].type.dtype)
