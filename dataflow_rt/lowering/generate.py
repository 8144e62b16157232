"""Turns one operation into functions: a sub-tensor, a backend's kernel, or the shared implementation."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dataflow_rt.ir.graph import Operation
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.reference import DynamicFunction, ReferenceFunction
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.lowering.tensor_builder import TensorBuilder, Window
from dataflow_rt.ops.registry import find_operator, run_operation
from dataflow_rt.scheduler.tensors import Tensor

Bodies = Mapping[str, Callable[[list[Array]], list[Array]]]


def generate(builder: TensorBuilder, site: Site, bodies_of: Callable[[Operation], Bodies]) -> None:
    """Bodies run the subgraphs; one called "alone" runs the operation itself, on any shapes."""
    if not _generate_without_reference(builder, site):
        _generate_reference(builder, site, bodies_of(site.operation))
    builder.notify_done(site.operation)


def _generate_without_reference(builder: TensorBuilder, site: Site) -> bool:
    operation = site.operation
    operands = operation.operands
    for operand in (*operands, *operation.outputs):
        if not operand.type.is_static or 0 in operand.type.shape:
            return False
    if find_operator(operation.type).view and all(x.is_constant for x in operands[1:]):
        return _generate_view(builder, site)
    if operation.type == "Concat":
        _generate_concat(builder, site)
        return True
    if generator := builder.backend.kernel_generator(operation):
        generator(site)
    return generator is not None


def _generate_reference(builder: TensorBuilder, site: Site, bodies: Bodies) -> None:
    operation = site.operation
    inputs = [builder.tensor(operand) if operand else None for operand in operation.inputs]
    planned = {i: x for i, x in enumerate(inputs) if x and not x.is_dynamic and x.buffer.constant is None}
    outputs = []
    for index, operand in enumerate(operation.outputs):
        # NumPy keeps its input's layout, and so the copy into the plan is a straight one.
        order = next((x.order for x in planned.values() if x.shape == operand.type.known_shape), None)
        site.output(index, order, any_strides)
        outputs.append(builder.tensor(operand))
    function = DynamicFunction if "alone" in bodies else ReferenceFunction
    backend = builder.backend
    site.emit(backend.shared(function(operation, backend.xp, tuple(planned), bodies)), inputs, outputs)


def _generate_view(builder: TensorBuilder, site: Site) -> bool:
    views = _views_of(builder, site.operation, builder.tensor(site.operand(0)))
    views = views or _views_of(builder, site.operation, site.input(0))
    for operand, view in zip(site.operation.outputs, views or (), strict=bool(views)):
        builder.register(operand, view)
    return bool(views)


def _views_of(builder: TensorBuilder, operation: Operation, source: Tensor) -> list[Tensor] | None:
    """Each layer of a network takes the same views, so they are worked out once."""
    key = operation.likeness or operation, source.strides, source.offset
    if key not in builder.views:
        builder.views[key] = _windows_of(operation, source)
    windows = builder.views[key]
    return [Tensor(source.buffer, source.dtype, *window) for window in windows] if windows else None


def _windows_of(operation: Operation, source: Tensor) -> list[Window] | None:
    """Learn the outputs' strides by running the operator on untouched bytes, one for each element."""
    elements = np.empty((source.buffer.nbytes or 0) // source.dtype.itemsize, np.uint8)
    stand_in = as_strided(elements[source.offset :], source.shape, source.strides)
    parameters = [operand and operand.type.value for operand in operation.inputs[1:]]
    views = run_operation(operation, np, [stand_in, *parameters], {})
    if not all(np.may_share_memory(view, elements) for view in views):
        return None
    start = elements.ctypes.data
    return [(view.shape, view.strides, view.ctypes.data - start) for view in views]


def _generate_concat(builder: TensorBuilder, site: Site) -> None:
    """Copy only the inputs that their producers did not write in place."""
    sources = [builder.tensor(operand) for operand in site.operation.operands]
    parts = builder.concat_parts(site.operation, max(sources, key=lambda source: source.size).order)
    for source, part in zip(sources, parts, strict=True):
        if source != part:
            site.permute(source, part)
