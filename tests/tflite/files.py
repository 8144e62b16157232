"""Writes small TFLite and circle files, and runs them on the runtimes that they were made for."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest
from circle_schema.v0_10 import circle
from flatbuffers import flexbuffers


def table(schema_name, /, **fields):
    result = getattr(getattr(circle, schema_name), f"{schema_name}T")()
    assert fields.keys() <= vars(result).keys()
    vars(result).update(fields)
    return result


@dataclass(eq=False)
class Tensor:
    """An input if it has a `feed`, a constant if it has `data`, and otherwise a result or a variable."""

    dtype: str = "float32"
    shape: tuple = ()
    scale: object = None
    zero: object = 0
    axis: int = 0
    feed: np.ndarray = None
    data: bytes = None
    name: str = ""
    fields: dict = field(default_factory=dict)


def given(array, scale=None, zero=0, **fields):
    array = np.asarray(array)
    return Tensor(array.dtype.name, array.shape, scale, zero, feed=array, **fields)


def constant(array, scale=None, zero=0, axis=0):
    array = np.asarray(array, None if hasattr(array, "dtype") else np.int32)
    return Tensor(array.dtype.name, array.shape, scale, zero, axis, data=array.tobytes())


def variable(shape, dtype="float32", **fields):
    return Tensor(dtype, shape, fields={"isVariable": True}, **fields)


@dataclass(eq=False)
class Op:
    """`options` names a table of the schema, less "Options". A custom operator has only `fields`."""

    kind: str
    inputs: list
    outputs: list
    options: str = ""
    fields: dict = field(default_factory=dict)

    def __post_init__(self):
        self.inputs = [x if x is None or isinstance(x, Tensor) else constant(x) for x in self.inputs]


def op(kind, inputs, outputs="float32", options="", **fields):
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return Op(kind, inputs, [Tensor(x) if isinstance(x, str) else x for x in outputs], options, fields)


@dataclass
class Subgraph:
    """By default its inputs are the tensors with a feed, and its outputs are the last operator's."""

    ops: list
    inputs: list = None
    outputs: list = None

    def __post_init__(self):
        read = [x for each in self.ops for x in each.inputs if x is not None]
        if self.inputs is None:
            self.inputs = [x for x in dict.fromkeys(read) if x.feed is not None]
        if self.outputs is None:
            self.outputs = self.ops[-1].outputs
        written = [x for each in self.ops for x in each.outputs]
        self.tensors = list(dict.fromkeys([*self.inputs, *read, *written, *self.outputs]))

    @property
    def feeds(self):
        return [x.feed for x in self.inputs]

    def indices(self, tensors):
        return [-1 if x is None else self.tensors.index(x) for x in tensors]


def _tensor_table(x, index, buffers):
    buffers.append(table("Buffer", data=None if x.data is None else np.frombuffer(x.data, np.uint8)))
    quantization = x.scale is not None and table(
        "QuantizationParameters",
        scale=np.ravel(x.scale).tolist(),
        zeroPoint=np.resize(x.zero, np.size(x.scale)).tolist(),
        quantizedDimension=x.axis,
    )
    kind = getattr(circle.TensorType.TensorType, x.dtype.upper())
    fields = {"shape": list(x.shape), "buffer": len(buffers) - 1, "quantization": quantization or None}
    return table("Tensor", name=x.name or f"t{index}", type=kind, **fields | x.fields)


def _operator_table(each, graph, codes):
    code = getattr(circle.BuiltinOperator.BuiltinOperator, each.kind, 32)
    custom = each.kind if code == 32 else None
    codes.append(
        table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), customCode=custom)
    )
    codes[-1].version = 2 if each.kind == "BROADCAST_TO" else 1
    result = table("Operator", opcodeIndex=len(codes) - 1)
    result.inputs, result.outputs = graph.indices(each.inputs), graph.indices(each.outputs)
    if custom:
        result.customOptions = list(each.fields.get("raw") or flexbuffers.Dumps(each.fields))
    elif each.options:
        name = f"{each.options}Options"
        union = "" if hasattr(circle.BuiltinOptions.BuiltinOptions, name) else "2"
        kinds = getattr(getattr(circle, f"BuiltinOptions{union}"), f"BuiltinOptions{union}")
        setattr(result, f"builtinOptions{union}Type", getattr(kinds, name))
        setattr(result, f"builtinOptions{union}", table(name, **each.fields))
    return result


def write(*subgraphs, signatures=(), identifier=b"TFL3"):
    """A signature is (key, subgraph index, names for its inputs)."""
    model = table("Model", version=3, operatorCodes=[], subgraphs=[], buffers=[table("Buffer")])
    for graph in subgraphs:
        model.subgraphs.append(
            table(
                "SubGraph",
                tensors=[_tensor_table(x, index, model.buffers) for index, x in enumerate(graph.tensors)],
                inputs=graph.indices(graph.inputs),
                outputs=graph.indices(graph.outputs),
                operators=[_operator_table(each, graph, model.operatorCodes) for each in graph.ops],
            )
        )
    model.signatureDefs = [
        table(
            "SignatureDef",
            signatureKey=key,
            subgraphIndex=index,
            inputs=[table("TensorMap", name=name, tensorIndex=i) for i, name in enumerate(names)],
            outputs=[],
        )
        for key, index, names in signatures
    ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), identifier)
    return bytes(builder.Output())


def litert(data, kernels="BUILTIN_REF"):
    """A function from inputs to outputs, on LiteRT's reference kernels. Variables last between calls."""
    module = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = module.Interpreter(
        model_content=data, experimental_op_resolver_type=module.OpResolverType[kernels]
    )
    interpreter.allocate_tensors()

    def run(inputs):
        for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]

    return run


def run(model, inputs):
    return list(model.run({info.name: x for info, x in zip(model.inputs, inputs, strict=True)}).values())


def assert_agrees(actual, expected, steps=0, tolerance=1e-4):
    """Integers are exact, unless `steps` allows otherwise."""
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_allclose(ours.astype(np.int64), theirs.astype(np.int64), rtol=0, atol=steps)
