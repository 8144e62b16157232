"""Writes a graph as an ONNX file, which is either whole or as it was."""

from __future__ import annotations

import hashlib
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from dataflow_rt.frontends.onnx.exporter import export_model
from dataflow_rt.frontends.onnx.limits import LARGEST_STRUCTURE_BYTES
from dataflow_rt.ir.graph import Graph
from dataflow_rt.staging import replacing_durably

# The rest of protobuf's limit is left to the nodes.
MOST_INLINE_BYTES = LARGEST_STRUCTURE_BYTES - (64 << 20)
_LEAST_EXTERNAL_BYTES = 1024


def write_model(graph: Graph, path: Path) -> None:
    constants = {x for operation in graph.walk() for x in operation.operands if x.is_constant}
    if sum(x.type.contents.nbytes for x in constants) <= MOST_INLINE_BYTES:
        model = export_model(graph)
    else:
        # Named by its content and written first, so that an old model keeps its weights until it is replaced.
        digest = hashlib.sha256(" ".join(operation.name for operation in graph.walk()).encode())
        for x in dict.fromkeys(x for operation in graph.walk() for x in operation.operands if x.is_constant):
            digest.update(x.type.contents.tobytes() if _is_external(x.type.contents) else b"")
        location = f"{path.name}.{digest.hexdigest()[:16]}.data"
        with replacing_durably(path.with_name(location)) as draft, draft.open("wb") as file:

            def store(array: np.ndarray, name: str) -> TensorProto:
                if not _is_external(array):
                    return numpy_helper.from_array(array, name)
                tensor = TensorProto(name=name, dims=array.shape, data_location=TensorProto.EXTERNAL)
                tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
                for key, value in {
                    "location": location,
                    "offset": file.tell(),
                    "length": array.nbytes,
                }.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(array.ravel().data)
                return tensor

            model = export_model(graph, store)
    with replacing_durably(path) as draft:
        draft.write_bytes(model.SerializeToString())


def _is_external(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 and array.nbytes >= _LEAST_EXTERNAL_BYTES
