"""Fused convolution and attention from cuDNN's graph API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from threading import Lock
from typing import Any

import cudnn
import numpy as np

from dataflow_rt.backends.cuda.launching import Lane
from dataflow_rt.backends.cuda.problems import (
    BIAS,
    MOST_WORKSPACE_BYTES,
    RESIDUAL,
    Candidate,
    Product,
    W,
    X,
    Y,
)
from dataflow_rt.scheduler.tensors import Tensor

_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}
# What cuDNN raises for a graph, or one plan for it, that it cannot run.
_DECLINED = (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError)
# A handle serves one thread at a time. It is busy only while graphs are built and captured.
_LOCK = Lock()


@cache
def _handle() -> Any:
    return cudnn.create_handle()


def convolutions(product: Product, most: int, last_resort: bool = False) -> list[Candidate]:
    """They apply no activation but ReLU. Only a last resort may be slow, or take seconds to compile."""
    graph = _new_graph(product.dtype)

    def laid_out(shape: Sequence[int], dtype: np.dtype = product.sum_dtype) -> Tensor:
        order = (0, len(shape) - 1, *range(1, len(shape) - 1))
        return Tensor.contiguous("", dtype, shape).transposed(order)

    window = product.window
    tensors = {
        at: _input(graph, laid_out(shape, product.dtype)) for at, shape in ((X, product.x), (W, product.w))
    }
    y = graph.conv_fprop(
        image=tensors[X],
        weight=tensors[W],
        pre_padding=list(window.pads_before),
        post_padding=list(window.pads_after),
        stride=list(window.strides),
        dilation=list(window.dilations),
    )
    # This order is the one that has precompiled kernels.
    if product.has_residual:
        tensors[RESIDUAL] = _input(graph, laid_out(product.y))
        y = graph.add(a=y, b=tensors[RESIDUAL])
    if product.has_bias:
        tensors[BIAS] = _input(graph, laid_out([*[1] * (len(product.y) - 1), product.filters]))
        y = graph.bias(input=y, bias=tensors[BIAS])
    tensors[Y] = _output(graph.relu(input=y) if product.has_relu else y, laid_out(product.y))

    notes = cudnn.numerical_note
    barred = [notes.REDUCED_PRECISION_REDUCTION, notes.NONDETERMINISTIC]
    if product.dtype == np.float32 and not product.allows_tf32:
        barred += [notes.TENSOR_CORE, notes.DOWN_CONVERT_INPUTS]
    graph.deselect_numeric_notes(barred)
    if not last_resort:
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    return _plans(graph, tensors, most, last_resort)


def attentions(q: Tensor, k: Tensor, v: Tensor, y: Tensor, scale: float) -> list[Candidate]:
    """With no mask. They take the addresses of q, k, v, the mask, y and a workspace."""
    graph = _new_graph(q.dtype)
    tensors = {position: _input(graph, tensor) for position, tensor in enumerate((q, k, v))}
    result, _ = graph.sdpa(q=tensors[0], k=tensors[1], v=tensors[2], generate_stats=False, attn_scale=scale)
    return _plans(graph, {**tensors, Y: _output(result, y)}, 1, False)


def _new_graph(dtype: np.dtype) -> Any:
    wide = cudnn.data_type.FLOAT
    return cudnn.pygraph(
        handle=_handle(), io_data_type=_data_type(dtype), intermediate_data_type=wide, compute_data_type=wide
    )


def _data_type(dtype: np.dtype) -> Any:
    return getattr(cudnn.data_type, _DATA_TYPES[dtype.name])


def _input(graph: Any, tensor: Tensor) -> Any:
    return graph.tensor(
        dim=list(tensor.shape), stride=list(tensor.strides), data_type=_data_type(tensor.dtype)
    )


def _output(result: Any, tensor: Tensor) -> Any:
    result.set_output(True).set_data_type(_data_type(tensor.dtype))
    return result.set_dim(list(tensor.shape)).set_stride(list(tensor.strides))


def _plans(graph: Any, tensors: Mapping[int, Any], most: int, last_resort: bool) -> list[Candidate]:
    found: list[Candidate] = []
    with _LOCK, suppress(*_DECLINED):
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, *[cudnn.heur_mode.FALLBACK] * last_resort])
        graph.check_support()
        for index in range(graph.get_execution_plan_count()):
            with suppress(*_DECLINED):
                graph.build_plan_at_index(index)
                nbytes = graph.get_workspace_size_plan_at_index(index)
                if nbytes <= MOST_WORKSPACE_BYTES or last_resort:
                    found.append(Candidate(f"cuDNN {index}", partial(_launch, graph, tensors, index), nbytes))
            if len(found) == most:
                break
    return found


def _launch(graph: Any, tensors: Mapping[int, Any], index: int, addresses: Sequence[int], lane: Lane) -> None:
    with _LOCK:
        cudnn.set_stream(_handle(), lane.stream)
        bound = {tensor: addresses[position] for position, tensor in tensors.items()}
        graph.execute_plan_at_index(bound, addresses[-1], index, handle=_handle())
