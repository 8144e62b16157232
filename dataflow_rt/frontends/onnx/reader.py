"""An ONNX model as a graph."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TensorShapeProto, ValueInfoProto

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.onnx.attributes import unwrap_type
from dataflow_rt.frontends.onnx.functions import local_functions, opsets_of
from dataflow_rt.frontends.onnx.importer import Scope
from dataflow_rt.frontends.onnx.limits import HIGHEST_RANK
from dataflow_rt.frontends.onnx.storage import Storage, checked_location
from dataflow_rt.frontends.onnx.survey import check_supported
from dataflow_rt.frontends.onnx.tensors import element_type
from dataflow_rt.frontends.onnx.wire import parse_model
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.passes.common_batch import name_common_batch

# Exporters write these for any free size, so two of them need not be equal.
_PLACEHOLDERS = {"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic"}


def read_model(stream: BinaryIO, path: Path | None) -> Graph:
    return import_model(parse_model(stream), Storage(stream, path))


def import_model(model: ModelProto, storage: Storage | None = None) -> Graph:
    """Only the inputs' declared types are trusted. All others are inferred."""
    if not model.HasField("graph"):
        raise ModelError("the ONNX model has no graph: it is truncated, or not a model")
    check_supported(model)
    graph = model.graph
    if not all(isinstance(value.name, str) for value in (*graph.input, *graph.output)):
        raise ModelError("the name of an input or output is not UTF-8; the model is damaged")
    builder = GraphBuilder(str(graph.name) or "graph")
    weights = {t.name for t in graph.initializer} | {
        sparse.values.name for sparse in graph.sparse_initializer
    }
    inputs = {value.name: _declare(builder, value) for value in graph.input if value.name not in weights}
    scope = Scope(
        builder, storage or Storage(), opsets_of(model.opset_import), local_functions(model.functions)
    )
    for value, operand in zip(graph.output, scope.inline(graph, inputs), strict=True):
        builder.output(value.name, operand)
    return name_common_batch(builder.build())


def weight_files(path: Path) -> list[str]:
    """The files of external data that a model names, relative to its folder."""
    with path.open("rb") as stream:
        model = parse_model(stream)
    tensors = [*_graph_tensors(model.graph)]
    tensors += [tensor for f in model.functions for node in f.node for tensor in _node_tensors(node)]
    entries = [entry for t in tensors if t.data_location == TensorProto.EXTERNAL for entry in t.external_data]
    return sorted({checked_location(str(entry.value)) for entry in entries if entry.key == "location"})


def _declare(builder: GraphBuilder, value: ValueInfoProto) -> Operand:
    try:
        container: Any
        container, tensor = unwrap_type(value.type)
        dtype = element_type(tensor.elem_type)
        if len(tensor.shape.dim) > HIGHEST_RANK:
            raise ValueError(f"its rank is {len(tensor.shape.dim)}, and the limit is {HIGHEST_RANK}")
    except ValueError as cause:
        raise ModelError(f"input {value.name!r}: {cause}") from cause
    shape = [_size(dim) for dim in tensor.shape.dim] if tensor.HasField("shape") else None
    return builder.input(value.name, dtype, shape, container=container)


def _size(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = str(dim.dim_param)
    return None if name.lower() in _PLACEHOLDERS else name


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in graph.node:
        yield from _node_tensors(node)


def _node_tensors(node: NodeProto) -> Iterator[TensorProto]:
    for attribute in node.attribute:
        yield from (attribute.t, *attribute.tensors)
        yield from _graph_tensors(attribute.g)
