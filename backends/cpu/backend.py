"""Chooses kernels, slices and costs for the tuned CPU backend."""

from __future__ import annotations

from collections.abc import Callable

from dataflow_rt.backends.cpu.generators import (
    attention,
    convolution,
    copies,
    elements,
    gradients,
    indexing,
    integer_elementwise,
    integer_images,
    integer_products,
    lines,
    matmul,
    pooling,
    recurrent,
    rows,
    sampling,
    strided,
)
from dataflow_rt.backends.cpu.generators.launching import (
    BYTES_PER_SECOND,
    FLOPS_PER_SECOND,
    LEAST_SPLIT_SECONDS,
    is_float32,
)
from dataflow_rt.backends.cpu.generators.pairing import mark_dense_weights
from dataflow_rt.backends.cpu.native.function import merge_native_steps
from dataflow_rt.backends.cpu.native.team import Team
from dataflow_rt.ir.graph import Graph, Operation
from dataflow_rt.lowering.backend import Backend, Cost, KernelGenerator
from dataflow_rt.lowering.costs import Workload, estimate_seconds
from dataflow_rt.lowering.site import Site
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.options import Options
from dataflow_rt.passes.decompose import decompose
from dataflow_rt.passes.fuse_elementwise import fuse_elementwise
from dataflow_rt.scheduler.function import IFunction
from dataflow_rt.scheduler.plan import TaskPlan
from dataflow_rt.scheduler.tensors import Tensor


def _one_float32(operation: Operation) -> bool:
    return len(operation.outputs) == 1 and is_float32(operation)


def _of_matrices(operation: Operation) -> bool:
    return is_float32(operation) and all(operand.type.rank >= 2 for operand in operation.operands)


def _plain_norm(operation: Operation) -> bool:
    return _one_float32(operation) and rows.has_full_parameters(operation)


_REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax", "GlobalAveragePool", "GlobalMaxPool")

# For each operator, its generator and what that asks of an operation. The rest use the reference.
GENERATORS: dict[str, tuple[KernelGenerator, Callable[[Operation], object]]] = {
    "FusedConv": (convolution.convolution, is_float32),
    "FullyConnected": (matmul.fully_connected, is_float32),
    "MatMul": (matmul.matmul, _of_matrices),
    "FusedAttention": (attention.attention, is_float32),
    "Elementwise": (strided.chain, strided.is_native_chain),
    "AveragePool": (pooling.pooling, is_float32),
    "LayerNormalization": (rows.normalization, _plain_norm),
    "RMSNormalization": (rows.normalization, _plain_norm),
    "Softmax": (rows.softmax, is_float32),
    **dict.fromkeys(_REDUCTIONS, (rows.reduction, rows.reduced_axes)),
    **gradients.GENERATORS,
    **copies.GENERATORS,
    **elements.GENERATORS,
    **indexing.GENERATORS,
    **lines.GENERATORS,
    **integer_products.GENERATORS,
    **integer_images.GENERATORS,
    **integer_elementwise.GENERATORS,
    "GridSample": (sampling.grid_sample, sampling.is_bilinear),
    "LSTMCells": (recurrent.lstm_cells, recurrent.is_plain_lstm),
}

# A slice should be long beside the cost of a task, and beside the time that its weights take to stream in.
_SLICE_FLOPS = 5e8
_SLICE_FLOPS_PER_WEIGHT_BYTE = 680
_MOST_SLICE_BYTES = 32 << 20
# While a slice still fits the shared cache, a longer one saves the time between tasks.
_SMALL_SLICE_FLOPS, _SMALL_SLICE_BYTES = 4e9, 7 << 20


class CpuBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.team = Team(options.thread_count)

    def rewrite(self, graph: Graph) -> Graph:
        graph = decompose(graph)
        return mark_dense_weights(fuse_elementwise(graph, strided.joins_chain))

    def kernel_generator(self, operation: Operation) -> KernelGenerator | None:
        if operation.type in GENERATORS:
            generator, accepts = GENERATORS[operation.type]
            return generator if accepts(operation) else None
        return None

    def permute(self, site: Site, source: Tensor, target: Tensor) -> None:
        if source.size and source.dtype.itemsize in strided.COPIED_ITEMSIZES:
            strided.permute(site, source, target)
        else:
            super().permute(site, source, target)

    def sequence(self, plan: TaskPlan) -> IFunction:
        return super().sequence(plan if self.options.poison else merge_native_steps(plan))

    def cost(self, operation: Operation) -> Cost:
        moves_data = operation.type == "Concat" or find_operator(operation.type).view
        if not operation.is_static or not (moves_data or self.kernel_generator(operation)):
            return super().cost(operation)
        seconds = estimate_seconds(operation, FLOPS_PER_SECOND, BYTES_PER_SECOND)
        return Cost(seconds, splits=seconds > 2 * LEAST_SPLIT_SECONDS)

    def slice_rows(self, row: Workload) -> int:
        wanted = max(_SLICE_FLOPS, _SLICE_FLOPS_PER_WEIGHT_BYTE * row.weight_bytes) // max(row.flops, 1)
        wanted = max(
            wanted, min(_SMALL_SLICE_FLOPS // max(row.flops, 1), _SMALL_SLICE_BYTES // max(row.live_bytes, 1))
        )
        # Activations that outgrow the weights cost more to stream than a longer slice saves.
        most_bytes = min(_MOST_SLICE_BYTES, max(_SMALL_SLICE_BYTES, 2 * row.weight_bytes // 3))
        return max(1, min(int(wanted), most_bytes // max(row.live_bytes, 1)))
