"""A node's attributes as Python values, checked against the operator's schema where it has one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from onnx import AttributeProto, NodeProto, TypeProto, defs

from dataflow_rt.frontends.onnx.storage import Storage
from dataflow_rt.frontends.onnx.tensors import element_type, read_sparse_tensor, read_tensor

_NAMES_A_TYPE = {
    "to",
    "dtype",
    "output_dtype",
    "output_datatype",
    "output_type",
    "stash_type",
    "softmax_precision",
    "precision",
}

_READERS: dict[int, Callable[[AttributeProto, Storage], Any]] = {
    AttributeProto.FLOAT: lambda a, _: a.f,
    AttributeProto.INT: lambda a, _: a.i,
    AttributeProto.STRING: lambda a, _: a.s.decode(),
    AttributeProto.TENSOR: lambda a, storage: read_tensor(a.t, storage),
    AttributeProto.SPARSE_TENSOR: lambda a, storage: read_sparse_tensor(a.sparse_tensor, storage),
    AttributeProto.GRAPH: lambda a, _: a.g,
    AttributeProto.TYPE_PROTO: lambda a, _: element_type(unwrap_type(a.tp)[1].elem_type),
    AttributeProto.FLOATS: lambda a, _: tuple(a.floats),
    AttributeProto.INTS: lambda a, _: tuple(a.ints),
    AttributeProto.STRINGS: lambda a, _: tuple(text.decode() for text in a.strings),
    AttributeProto.TENSORS: lambda a, storage: tuple(read_tensor(t, storage) for t in a.tensors),
}


def bound_attributes(node: NodeProto, caller: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
    """The attributes by name. Inside a function they may refer to the caller's, or to none that it gave."""
    bound = {}
    for attribute in node.attribute:
        if attribute.name in bound:
            raise ValueError(f"it has two attributes called {attribute.name!r}")
        if not attribute.ref_attr_name:
            bound[attribute.name] = attribute
        elif attribute.ref_attr_name in caller:
            bound[attribute.name] = caller[attribute.ref_attr_name]
    return bound


def check_attributes(attributes: Mapping[str, AttributeProto], schema: defs.OpSchema) -> None:
    kinds, required = _declared(schema.name, schema.since_version, schema.domain)
    for name, attribute in attributes.items():
        if name not in kinds:
            raise ValueError(
                f"it has no attribute {name!r} in version {schema.since_version}; it takes {sorted(kinds)}"
            )
        if attribute.type != kinds[name]:
            raise ValueError(
                f"its attribute {name!r} must be {_kind_name(kinds[name])}, not {_kind_name(attribute.type)}"
            )
    if missing := sorted(required - attributes.keys()):
        raise ValueError(f"it needs the attribute {missing[0]!r}")


def read_attributes(attributes: Mapping[str, AttributeProto], storage: Storage) -> dict[str, Any]:
    """Graphs stay protos, since only their operator knows what their inputs are."""
    values = {}
    for name, attribute in attributes.items():
        if name == "consumed_inputs":  # A hint about memory, on many operators before opset 6.
            continue
        if attribute.type not in _READERS:
            raise ValueError(
                f"its attribute {name!r} is {_kind_name(attribute.type)}, which is not supported"
            )
        value = _READERS[attribute.type](attribute, storage)
        values[name] = element_type(value) if name in _NAMES_A_TYPE and isinstance(value, int) else value
    return values


def unwrap_type(type_: TypeProto) -> tuple[str, TypeProto.Tensor]:
    """The containers, outermost first, and the type of the tensors in them."""
    containers = []
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append(kind.removesuffix("_type"))
        type_ = getattr(type_, kind).elem_type
    container = " ".join(containers)
    if kind not in (None, "tensor_type") or container not in (
        "",
        "sequence",
        "optional",
        "optional sequence",
    ):
        raise ValueError(f"its type, {container} {kind}, is not a tensor, or a sequence or optional of them")
    return container, type_.tensor_type


@cache
def _declared(name: str, version: int, domain: str) -> tuple[dict[str, int], set[str]]:
    attributes: dict[str, Any] = defs.get_schema(name, version, domain).attributes
    kinds = {name: int(attribute.type) for name, attribute in attributes.items()}
    return kinds, {name for name, attribute in attributes.items() if attribute.required}


def _kind_name(kind: int) -> str:
    return AttributeProto.AttributeType.Name(kind)
