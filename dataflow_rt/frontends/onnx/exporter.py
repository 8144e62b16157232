"""An operand graph as an ONNX model, in the oldest opset from 21 on that can express it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
    numpy_helper,
)

from dataflow_rt import __version__
from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.onnx.limits import NEWEST_OPSETS
from dataflow_rt.frontends.onnx.standard_forms import in_standard_form
from dataflow_rt.ir.dims import name_of
from dataflow_rt.ir.graph import Graph, Operand, Operation, unique_name
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.registry import find_operator

# The first with today's meaning of GroupNormalization. Later ones only add operators, types and attributes.
OLDEST_OPSET = 21
# The importer adds these to describe a closed body.
_OWN_ATTRIBUTES = ("signature", "num_captured")

Store: TypeAlias = Callable[[np.ndarray, str], TensorProto]


def export_model(graph: Graph, store: Store = numpy_helper.from_array) -> ModelProto:
    """`store` makes the tensor for each weight."""
    graph = in_standard_form(graph)
    opsets = {"": _oldest_opset(graph), "ai.onnx.ml": NEWEST_OPSETS["ai.onnx.ml"]}
    used = {"", *(operation.type.rpartition(".")[0] for operation in graph.walk())}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items() if domain in used]
    model = ModelProto(producer_name="dataflow-rt", producer_version=__version__, opset_import=imports)
    model.ir_version = helper.find_min_ir_version_for(imports)
    taken = Counter([*(x.name for x in graph.inputs), *graph.output_names])
    _Writer(model.graph, opsets[""], store, taken).write(
        graph, [x.name for x in graph.inputs], graph.output_names
    )
    return model


def _oldest_opset(graph: Graph) -> int:
    opset, newest = OLDEST_OPSET, min(NEWEST_OPSETS[""], defs.onnx_opset_version())
    for operation in graph.walk():
        while not _expresses(opset, operation):
            if (opset := opset + 1) > newest:
                raise ModelError(f"{operation} has no equivalent in ONNX, so the model cannot be exported")
    return opset


def _schema(operation: Operation, opset: int) -> defs.OpSchema | None:
    domain, _, name = operation.type.rpartition(".")
    version = opset if not domain else NEWEST_OPSETS[domain] if domain == "ai.onnx.ml" else 0
    return defs.get_schema(name, version, domain) if defs.has(name, version, domain) else None


def _expresses(opset: int, operation: Operation) -> bool:
    schema = _schema(operation, opset)
    if schema is None or len(operation.inputs) - _captured_count(operation) > schema.max_input:
        return False
    return _chosen_attributes(operation).keys() <= schema.attributes.keys()


def _chosen_attributes(operation: Operation) -> dict[str, Any]:
    """Those that are not at their defaults, which are ONNX's own."""
    defaults = find_operator(operation.type).defaults
    return {
        name: value
        for name, value in operation.attributes.items()
        if value is not None and name not in _OWN_ATTRIBUTES
        if isinstance(value, np.ndarray) or defaults[name] is None or value != defaults[name]
    }


def _captured_count(operation: Operation) -> int:
    return (
        len(operation.inputs) - 1 if operation.type == "If" else operation.attributes.get("num_captured", 0)
    )


@dataclass(frozen=True)
class _Writer:
    """Fills one graph. `taken` counts the names of the whole model, since a body sees those outside it."""

    proto: GraphProto
    opset: int
    store: Store
    taken: Counter[str]
    names: dict[Operand | None, str] = field(default_factory=lambda: {None: ""})
    node_names: Counter[str] = field(default_factory=Counter)

    def write(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str], captured: int = 0) -> None:
        self.proto.name = graph.name or "graph"
        self.names.update(zip(graph.inputs, inputs, strict=True))
        own = graph.inputs[: len(inputs) - captured]
        self.proto.input.extend(_value_info(self.names[x], x.type) for x in own)
        made = {x for operation in graph.operations for x in operation.outputs}
        for x, name in zip(graph.outputs, outputs, strict=True):
            if x in made:
                self.names.setdefault(x, name)
        for operation in graph.operations:
            self._add_operation(operation)
        for name, x in dict(zip(outputs, graph.outputs, strict=True)).items():
            if self._name(x) != name:
                self._add_node("Identity", [self._name(x)], [name])
        self.proto.output.extend(
            _value_info(name, x.type) for name, x in zip(outputs, graph.outputs, strict=True)
        )

    def _name(self, x: Operand | None) -> str:
        if x is not None and x not in self.names:
            self.names[x] = name = unique_name(x.name or "unnamed", self.taken)
            if x.is_literal:
                self._add_node("Constant", [], [name], value=numpy_helper.from_array(x.type.contents))
            elif x.is_constant:
                self.proto.initializer.append(self.store(x.type.contents, name))
        return self.names[x]

    def _add_node(
        self, operator: str, inputs: list[str], outputs: list[str], /, **attributes: Any
    ) -> NodeProto:
        self.proto.node.append(helper.make_node(operator, inputs, outputs, **attributes))
        return self.proto.node[-1]

    def _add_operation(self, operation: Operation) -> None:
        schema = _schema(operation, self.opset)
        assert schema is not None
        names = [*map(self._name, operation.inputs)]
        own = len(names) - _captured_count(operation)
        inputs = [self._as_required(x, schema, at) for at, x in enumerate(operation.inputs[:own])]
        inputs += [""] * (schema.min_input - own)
        outputs = [*map(self._name, operation.outputs)]
        name = unique_name(operation.name, self.node_names)
        node = self._add_node(schema.name, inputs, outputs, name=name, domain=schema.domain)
        required = {
            key: operation.attributes[key] for key, known in schema.attributes.items() if known.required
        }
        for key, value in {**required, **_chosen_attributes(operation)}.items():
            if isinstance(value, Graph):
                value = self._body(value, names[own:])
            kind: Any = schema.attributes[key].type  # Its stub does not say that it is a number.
            node.attribute.append(_attribute(key, value, int(kind)))

    def _as_required(self, x: Operand | None, schema: defs.OpSchema, index: int) -> str:
        """Our operators take sizes and indices in any integer type, where ONNX's may want int64."""
        allowed = schema.inputs[min(index, len(schema.inputs) - 1)].types
        dtype = x.type.dtype if x else None
        if dtype is None or dtype.kind not in "iu" or f"tensor({dtype})" in allowed or len(allowed) > 2:
            return self._name(x)
        wide = unique_name(f"{self._name(x)}/int64", self.taken)
        self._add_node("Cast", [self._name(x)], [wide], to=TensorProto.INT64)
        return wide

    def _body(self, body: Graph, captured: list[str]) -> GraphProto:
        own = [unique_name(x.name, self.taken) for x in body.inputs[: len(body.inputs) - len(captured)]]
        writer = _Writer(GraphProto(), self.opset, self.store, self.taken)
        outputs = [unique_name(name, self.taken) for name in body.output_names]
        writer.write(body, own + captured, outputs, len(captured))
        return writer.proto


def _value_info(name: str, type_: TensorType) -> ValueInfoProto:
    element = TensorProto.UNDEFINED if type_.dtype is None else helper.np_dtype_to_tensor_dtype(type_.dtype)
    known = type_.known_shape
    shape = None if known is None else [dim if isinstance(dim, int) else _size_name(dim) for dim in known]
    proto = helper.make_tensor_type_proto(element, shape)
    wrappers = {"sequence": helper.make_sequence_type_proto, "optional": helper.make_optional_type_proto}
    for container in reversed(type_.container.split()):
        proto = wrappers[container](proto)
    return helper.make_value_info(name, proto)


def _size_name(dim: Any) -> str | None:
    name = name_of(dim)
    return None if name is None or name.startswith("?") else name


def _attribute(name: str, value: Any, kind: int) -> AttributeProto:
    if isinstance(value, np.dtype | type):
        value = helper.np_dtype_to_tensor_dtype(np.dtype(value))
    convert: Mapping[int, Callable[[Any], Any]] = {
        AttributeProto.FLOAT: float,
        AttributeProto.INT: int,
        AttributeProto.FLOATS: lambda values: [*map(float, values)],
        AttributeProto.INTS: lambda values: [*map(int, values)],
        AttributeProto.TENSOR: numpy_helper.from_array,
        AttributeProto.TYPE_PROTO: lambda element: helper.make_tensor_type_proto(element, None),
    }
    return helper.make_attribute(name, convert.get(kind, lambda same: same)(value), attr_type=kind)
