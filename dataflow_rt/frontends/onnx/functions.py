"""Finds what stands behind a node's name: an operator of ours, a translation, or a function to inline."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TypeProto, defs, helper

from dataflow_rt.frontends.onnx.limits import NEWEST_OPSETS
from dataflow_rt.frontends.onnx.node import all_translations
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.custom import is_registered
from dataflow_rt.ops.registry import all_operators

FunctionKey = tuple[str, str]


def domain_of(proto: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def operator_name(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}" if domain_of(node) else str(node.op_type)


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(opset): opset.version for opset in imports}


def local_functions(functions: Iterable[FunctionProto]) -> dict[FunctionKey, FunctionProto]:
    return {(f"{domain_of(f)}.{f.name}".removeprefix("."), f.overload): f for f in functions}


def local_function(node: NodeProto, functions: Mapping[FunctionKey, FunctionProto]) -> FunctionProto | None:
    """The model's own definition, unless the user has registered an operator in its place."""
    name = operator_name(node)
    return None if is_registered(name) else functions.get((name, node.overload))


def is_native(name: str) -> bool:
    return name in all_operators() or is_translated(name)


def is_translated(name: str) -> bool:
    """Whether a translation covers all its versions."""
    return any(translation.before == math.inf for translation in all_translations().get(name, ()))


def find_schema(node: NodeProto, opsets: Mapping[str, int]) -> defs.OpSchema | None:
    domain = domain_of(node)
    return _schema(str(node.op_type), opsets.get(domain, 0), domain) if domain in NEWEST_OPSETS else None


def has_body(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


def standard_body(
    schema: Any,  # onnx's type stubs leave out functions.
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Operand | None],
) -> FunctionProto:
    """The standard's definition of an operator, for these attributes and input types."""
    if schema.has_context_dependent_function:
        call = NodeProto(op_type=node.op_type, domain=schema.domain, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [_type_proto(operand).SerializeToString() for operand in inputs]
        version = max(schema.context_dependent_function_opset_versions)
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    function = FunctionProto.FromString(body)
    if not function.node:
        raise ValueError("the standard does not define it for these attributes and input types")
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


@lru_cache(maxsize=4096)
def _schema(name: str, version: int, domain: str) -> defs.OpSchema | None:
    """An operator that is used before the standard had it, as onnxruntime allows, has its first meaning."""
    versions = standard_versions().get((domain, name))
    if not versions:
        return None
    return defs.get_schema(name, max([v for v in versions if v <= version] or versions[:1]), domain)


@cache
def standard_versions() -> Mapping[tuple[str, str], list[int]]:
    """The opsets at which each (domain, operator) changed, oldest first."""
    versions: dict[tuple[str, str], list[int]] = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        versions.setdefault((schema.domain, schema.name), []).append(schema.since_version)
    return versions


def _type_proto(operand: Operand | None) -> TypeProto:
    if operand is None or operand.type.dtype is None:
        return TypeProto()
    shape = operand.type.known_shape
    dims = None if shape is None else [dim if isinstance(dim, int) else str(dim) for dim in shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(operand.type.dtype), dims)
