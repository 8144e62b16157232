"""The text of `inspect`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dataflow_rt.diagnostics.text import table
from dataflow_rt.ir.graph import Graph, Operation
from dataflow_rt.lowering.binding import Binding
from dataflow_rt.lowering.costs import count_flops
from dataflow_rt.lowering.reference import DynamicFunction, ReferenceFunction
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.runtime.footprint import peak_bytes
from dataflow_rt.runtime.interface import TensorInfo
from dataflow_rt.runtime.report import MemoryPlan
from dataflow_rt.sizes import format_size

_PRODUCTS = {"FusedConv": "Conv", "FullyConnected": "MatMul"}
_ATTENTION = ("MatMul", "scale", "mask", "Softmax", "MatMul")


def fused_parts(operation: Operation) -> list[str]:
    """What an operation does, in the terms of the model's own operators."""
    attributes = operation.attributes
    if operation.type == "Elementwise":
        return [step.operator for step in attributes["steps"]]
    if operation.type == "FusedAttention":
        return [part for part in _ATTENTION if part != "mask" or operation.input(3)]
    parts = [_PRODUCTS.get(operation.type, operation.type)]
    if operation.type in _PRODUCTS:
        parts += [part for index, part in ((2, "bias"), (3, "residual")) if operation.input(index)]
    if fused := getattr(attributes.get("activation"), "operator", None):
        parts.append(fused)
    return parts


def describe_tensors(tensors: Sequence[TensorInfo]) -> str:
    def quantization(tensor: TensorInfo) -> str:
        if (given := tensor.quantization) is None:
            return ""
        if given.scale.size > 1:
            return f"quantised along axis {given.axis}"
        return f"scale {given.scale.item():.6g}, zero point {given.zero_point.flat[0]}"

    return table((tensor.name, tensor, quantization(tensor)) for tensor in tensors)


def describe_operators(source: Graph, compiled: Graph) -> str:
    before, after = (Counter(operation.type for operation in graph.walk()) for graph in (source, compiled))
    names = sorted(before | after, key=lambda name: (-after[name], -before[name], name))
    rows = [(name, before[name] or "-", after[name] or "-") for name in names]
    return table([*rows, ("all", before.total(), after.total())], ("operator", "loaded", "compiled"))


def describe_fusions(compiled: Graph) -> str:
    fusions = Counter((operation.type, *fused_parts(operation)) for operation in compiled.walk())
    rows = [(count, kind, " + ".join(parts)) for (kind, *parts), count in fusions.most_common() if parts[1:]]
    return table(rows, ("count", "operator", "does"))


def describe_placement(binding: Binding) -> str:
    """Copies are those between layouts, and into a Concat whose inputs were not written in place."""
    steps = [(task.backend, step) for task in binding.tasks for step in task.plan.steps]
    functions = {(step.node, step.operator): step.function for _, step in steps}
    copies = Counter(backend for backend, step in steps if step.operator == "Permute")
    counts: Counter[tuple[str, str, str]] = Counter()
    flops: Counter[tuple[str, str, str]] = Counter()
    for operation in binding.graph.operations:
        backend, how = operation.backend or binding.tasks[0].backend, "kernel"
        function = functions.get((operation.name, operation.type))
        if isinstance(function, DynamicFunction):
            how = "bound when run"
        elif isinstance(function, ReferenceFunction):
            how = "shared implementation"
        elif find_operator(operation.type).view or operation.type == "Concat":
            how = "sub-tensor"
        elif operation.type == "Permute":
            how = "transfer"
            copies[backend] -= 1
        counts[backend, operation.type, how] += 1
        flops[backend, operation.type, how] += count_flops(operation) if how != "sub-tensor" else 0
    rows = [(*key, counts[key], f"{work / 1e6:,.1f}") for key, work in flops.most_common()]
    rows += [(backend, "Permute", "copy", count, "-") for backend, count in (+copies).items()]
    return table(rows, ("backend", "operator", "runs as", "count", "MFLOP"))


def describe_plan(plan: MemoryPlan, binding: Binding) -> str:
    largest = max(binding.tasks, key=lambda task: task.plan.arena_bytes)
    tasks = f"{len(binding.tasks)} task{'s' * (len(binding.tasks) > 1)}"
    if plan.slices > 1:
        each = format_size(peak_bytes(binding))
        tasks = f"{plan.slices} slices of {tasks}, {plan.slices_at_once} at once, {each} each"
    rows = [
        ("peak", format_size(plan.peak_bytes), f"{tasks}; planned by {largest.plan.planner}"),
        ("lower bound", format_size(plan.lower_bound_bytes), "the most bytes live at one step"),
        ("without reuse", format_size(plan.unshared_bytes), ""),
        ("constants", format_size(plan.constant_bytes), "mapped, and shared between processes"),
    ]
    if plan.dynamic_tensors:
        rows.append(("dynamic tensors", str(plan.dynamic_tensors), "sized as they are made, and not counted"))
    return table(rows)
