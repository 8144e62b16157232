"""Ties the CUDA backend's passes, generators and sequences to the backend interface."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import cupy

from dataflow_rt.backends.cuda import attention, chains, namespace, pooling
from dataflow_rt.backends.cuda.functions import Launched, WithHostParameters
from dataflow_rt.backends.cuda.loops import WIDEST_ROW, copy_launch
from dataflow_rt.backends.cuda.memory import MEMORY, on_device
from dataflow_rt.backends.cuda.products import Products
from dataflow_rt.backends.cuda.rewriting import ALONG_ROWS, is_kernel_float, rewrite
from dataflow_rt.backends.cuda.sequence import CapturedSequence, plan_for_capture
from dataflow_rt.backends.cuda.support import is_supported, parameter_positions
from dataflow_rt.backends.cuda.tuning import seconds_of
from dataflow_rt.backends.cuda.weights import Weights
from dataflow_rt.ir.graph import Graph, Operation
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.backend import Backend, Cost, KernelGenerator
from dataflow_rt.lowering.costs import Workload, estimate_seconds
from dataflow_rt.lowering.reference import DynamicFunction, ReferenceFunction
from dataflow_rt.lowering.site import Site
from dataflow_rt.options import PRECISIONS, Options
from dataflow_rt.scheduler.function import IFunction, Step
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.tensors import Tensor

# The card is busy long before a slice has this much live.
_SLICE_BYTES = 1 << 30
_OF_ANY_TYPE: dict[str, KernelGenerator] = {
    "Elementwise": chains.generate_chain,
    "Gather": chains.generate_gather,
    "GatherElements": chains.generate_gather_elements,
    "GatherND": chains.generate_gather_nd,
}


class CudaBackend(Backend):
    precisions = PRECISIONS
    fallback = "cpu"
    # While one task computes, others fill their staging, upload and download.
    most_lanes = 4
    xp: Any = namespace
    memory = MEMORY

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._weights = Weights()
        self._products = Products(self._weights, allows_tf32=options.precision == "tf32")

    def supports(self, operation: Operation) -> bool:
        return is_supported(operation)

    def rewrite(self, graph: Graph) -> Graph:
        return rewrite(graph, self.options.precision)

    def pin(self, constant: Array) -> Array:
        return self._weights.array(constant)

    def kernel_generator(self, operation: Operation) -> KernelGenerator | None:
        generator = _OF_ANY_TYPE.get(operation.type) or self._generator(operation)
        return generator and on_device(generator)

    def shared(self, function: ReferenceFunction) -> IFunction:
        operands = {at: function.operation.input(at) for at in parameter_positions(function.operation)}
        parameters = {at: x.type.value for at, x in operands.items() if x and x.is_constant}
        is_plain = not parameters or isinstance(function, DynamicFunction)
        return function if is_plain else WithHostParameters(function, parameters)

    def permute(self, site: Site, source: Tensor, target: Tensor) -> None:
        site.emit(Launched(copy_launch(source, target)), [source], [target], operator="Permute")

    def plan(self, steps: Sequence[Step], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> TaskPlan:
        return plan_for_capture(steps, inputs, outputs, self.options.planner)

    def sequence(self, plan: TaskPlan) -> IFunction:
        return CapturedSequence(plan, self.options.poison)

    def run_timed(
        self, function: IFunction, inputs: Sequence[Array], outputs: list[Array], scratch: Sequence[Array]
    ) -> float:
        stream = cupy.cuda.get_current_stream()
        stream.synchronize()
        start = perf_counter()
        function.run(inputs, outputs, scratch)
        stream.synchronize()
        seconds = perf_counter() - start
        if not isinstance(function, Launched):
            return seconds
        addresses = [array.data.ptr for array in (*inputs, *outputs, *scratch)]
        # Launching from Python takes longer than most kernels do, so one that can be is run again in a graph.
        is_in_place = addresses[len(inputs)] in addresses[: len(inputs)]
        return seconds if is_in_place else seconds_of(function.launch, addresses)

    def cost(self, operation: Operation) -> Cost:
        return Cost(
            estimate_seconds(operation, flops_per_second=5e13, bytes_per_second=2e12) + 2e-6, splits=True
        )

    def slice_rows(self, row: Workload) -> int:
        return max(1, _SLICE_BYTES // max(row.live_bytes, 1))

    def _generator(self, operation: Operation) -> KernelGenerator | None:
        kind, products = operation.type, self._products
        if kind == "Chain":
            operators = {step.operator for step in operation.attributes["steps"]}
            if "FusedConv" in operators:
                return products.generate_conv
            fits = operators.isdisjoint(ALONG_ROWS) or operation.outputs[0].type.shape[-1] <= WIDEST_ROW
            return chains.generate_chain if fits else None
        if not operation.operands or not is_kernel_float(operation.operands[0].type.dtype):
            return None
        rank = operation.operands[0].type.rank
        if kind == "FusedAttention":
            if attention.is_fusable(operation):
                return attention.generate_fused
            fits = operation.operands[1].type.shape[-1] <= WIDEST_ROW
            return partial(attention.generate_in_steps, products) if fits else None
        if kind in ("MaxPool", "AveragePool"):
            return pooling.generate_pool if rank <= 4 and len(operation.outputs) == 1 else None
        if kind in pooling.REDUCTIONS:
            return pooling.generate_reduction if pooling.reduced_axes(operation) else None
        if kind == "FusedConv":
            return products.generate_conv if rank <= 5 else None
        return {"FullyConnected": products.generate_fully_connected, "MatMul": products.generate_matmul}.get(
            kind
        )
