"""Turns the nodes of a graph, a subgraph or a function into operations."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs
from onnx.shape_inference import InferenceError

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.onnx import functions
from dataflow_rt.frontends.onnx.attributes import bound_attributes, check_attributes, read_attributes
from dataflow_rt.frontends.onnx.node import Node, all_translations
from dataflow_rt.frontends.onnx.ordering import describe, node_name, outer_names, sorted_nodes, subgraphs
from dataflow_rt.frontends.onnx.storage import Storage
from dataflow_rt.frontends.onnx.tensors import read_sparse_tensor, read_tensor
from dataflow_rt.ir.builder import GraphBuilder, constant_operand
from dataflow_rt.ir.dims import Undecided
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.registry import BAD_OPERANDS


@dataclass(frozen=True)
class Scope:
    """The names that nodes can see, and the builder that their operations go to."""

    builder: GraphBuilder
    storage: Storage
    opsets: Mapping[str, int]
    local_functions: Mapping[functions.FunctionKey, FunctionProto]
    values: ChainMap[str, Operand | None] = field(default_factory=ChainMap)
    caller_attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    """Goes before the names of a function's nodes, which repeat at each call."""
    loop_depth: int = 0
    sequences: dict[Operand, tuple[Operand, ...]] = field(default_factory=dict)
    """The elements of each sequence whose length is known."""

    def define(self, name: str, operand: Operand | None) -> None:
        if name in self.values.maps[0]:
            raise ModelError(f"the name {name!r} is defined twice")
        self.values[name] = operand

    def find(self, name: str, user: str) -> Operand | None:
        if name and name not in self.values:
            raise ModelError(f"{user} reads {name!r}, which no input, initializer or node defines")
        return self.values[name] if name else None

    def inline(self, graph: GraphProto, inputs: Mapping[str, Operand | None]) -> list[Operand]:
        """Add a graph's nodes to this scope's builder, and return its outputs."""
        scope = replace(self, values=self.values.new_child(dict(inputs)))
        for tensor in graph.initializer:
            scope.define(tensor.name, constant_operand(read_tensor(tensor, self.storage), str(tensor.name)))
        for sparse in graph.sparse_initializer:
            name = sparse.values.name
            scope.define(name, constant_operand(read_sparse_tensor(sparse, self.storage), str(name)))
        scope._import_nodes(graph.node)
        outputs = [scope.find(output.name, "a graph output") for output in graph.output]
        if None in outputs:
            raise ModelError(f"graph {graph.name!r} has an output with no value")
        return [output for output in outputs if output]

    def _import_nodes(self, nodes: Sequence[NodeProto]) -> None:
        for node in sorted_nodes(nodes):
            label = describe(node)
            inputs = [self.find(name, label) for name in node.input]
            try:
                outputs = self._import_node(node, inputs)
            except (*BAD_OPERANDS, InferenceError) as cause:
                raise ModelError(f"{label}: {cause}") from cause
            except Undecided as cause:
                raise ModelError(f"{label}: it can only be loaded when {cause} is known") from cause
            if any(node.output[len(outputs) :]):
                raise ModelError(f"{label} has {len(node.output)} outputs, and can give {len(outputs)}")
            for name, operand in zip(node.output, outputs, strict=False):
                if name:
                    self.define(name, operand)

    def _import_node(self, proto: NodeProto, inputs: list[Operand | None]) -> Sequence[Operand | None]:
        attributes = bound_attributes(proto, self.caller_attributes)
        if function := functions.local_function(proto, self.local_functions):
            if any(map(outer_names, subgraphs(proto))):
                raise ValueError("a graph that is passed to a function cannot read its caller's values")
            return self._call(function, proto, inputs, attributes)
        name = functions.operator_name(proto)
        if schema := functions.find_schema(proto, self.opsets):
            check_attributes(attributes, schema)
            _check_arity(proto, inputs, schema)
            if not functions.is_native(name):
                body = functions.standard_body(schema, proto, attributes, inputs)
                return self._call(body, proto, inputs, attributes)
        outputs = [f"{self.prefix}{output}" if output else "" for output in proto.output]
        while outputs and not outputs[-1] and not (schema and schema.max_output > len(schema.outputs)):
            outputs.pop()
        values = read_attributes(attributes, self.storage)
        node = Node(name, tuple(inputs), values, tuple(outputs), self.prefix + node_name(proto), self)
        return _translate(node, schema.since_version if schema else 0)

    def _call(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: Sequence[Operand | None],
        attributes: Mapping[str, AttributeProto],
    ) -> list[Operand | None]:
        if any(inputs[len(function.input) :]):
            raise ValueError(f"its function takes {len(function.input)} inputs, and it has {len(inputs)}")
        scope = replace(
            self,
            opsets={**self.opsets, **functions.opsets_of(function.opset_import)},
            values=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))),
            caller_attributes={default.name: default for default in function.attribute_proto}
            | {**attributes},
            prefix=f"{self.prefix}{node_name(call)}/",
        )
        scope._import_nodes(function.node)
        wanted = zip(function.output, call.output, strict=False)
        return [scope.find(inner, describe(call)) if outer else None for inner, outer in wanted]


def _translate(node: Node, version: int) -> Sequence[Operand | None]:
    for before, translate in all_translations().get(node.type, ()):
        if version < before:
            result = translate(node)
            if not isinstance(result, Node):
                return [result] if isinstance(result, Operand) else result
            node = result
    return node.emit()


def _check_arity(node: NodeProto, inputs: Sequence[Operand | None], schema: defs.OpSchema) -> None:
    for what, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise ValueError(f"it takes {bound} {what}, and has {count}")
    if None in inputs:
        formals = schema.inputs
        for index, operand in enumerate(inputs):
            formal = formals[min(index, len(formals) - 1)]
            if operand is None and formal.option != defs.OpSchema.FormalParameterOption.Optional:
                raise ValueError(f"its input {formal.name!r} is not optional")
