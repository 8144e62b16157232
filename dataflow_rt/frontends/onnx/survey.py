"""Looks over a whole model before any weight is read, so that a refusal is quick and complete."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import ModelProto, NodeProto, defs

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.onnx import functions
from dataflow_rt.frontends.onnx.limits import DEEPEST_NESTING, MOST_NODES, NEWEST_OPSETS
from dataflow_rt.frontends.onnx.ordering import describe, subgraphs
from dataflow_rt.ops.custom import is_registered

_MOST_LISTED = 200


def check_supported(model: ModelProto) -> None:
    """Refuse a model that is past a limit, or that uses operators we lack."""
    local = functions.local_functions(model.functions)
    missing: set[str] = set()
    sizes: dict[tuple[int, int], int] = {}

    def count_nodes(nodes: Sequence[NodeProto], opsets: Mapping[str, int], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise ModelError(
                f"subgraphs and functions nest over {DEEPEST_NESTING} deep, or a function calls itself"
            )
        _check_opsets(opsets)
        count = _within_limit(len(nodes))
        for node in nodes:
            if function := functions.local_function(node, local):
                if (id(function), depth) not in sizes:
                    inner = {**opsets, **functions.opsets_of(function.opset_import)}
                    sizes[id(function), depth] = count_nodes(function.node, inner, depth + 1)
                count += sizes[id(function), depth]
            elif lack := _lack(node, opsets):
                missing.add(lack)
            count += sum(count_nodes(graph.node, opsets, depth + 1) for graph in subgraphs(node))
        return _within_limit(count)

    count_nodes(model.graph.node, functions.opsets_of(model.opset_import), 0)
    if missing:
        listed = ", ".join(sorted(missing)[:_MOST_LISTED])
        raise ModelError(
            f"the model uses {len(missing)} unsupported operator{'s' * (len(missing) > 1)}: {listed}. "
            "Export it without them, or define them with dfrt.register_operator"
        )


def _within_limit(count: int) -> int:
    if count > MOST_NODES:
        raise ModelError(f"the model has over {MOST_NODES:,} nodes once its functions are inlined")
    return count


def _check_opsets(opsets: Mapping[str, int]) -> None:
    installed = defs.onnx_opset_version()
    if opsets.get("", 0) > installed:
        raise ModelError(
            f"the model uses opset {opsets['']}, and the installed onnx package knows opsets up to "
            f"{installed}; upgrade it, or export the model at an older opset"
        )


def _lack(node: NodeProto, opsets: Mapping[str, int]) -> str | None:
    """How to list the node's operator, if it cannot run."""
    name, domain = functions.operator_name(node), functions.domain_of(node)
    if domain in NEWEST_OPSETS and domain not in opsets:
        raise ModelError(
            f"{describe(node)} needs an opset for {domain or 'ai.onnx'}, and the model imports none; "
            "it may be truncated"
        )
    schema = functions.find_schema(node, opsets)
    if schema is None:
        # The operators that our passes make are not for models to name.
        return None if is_registered(name) or functions.is_translated(name) else name
    if functions.is_native(name):
        is_known = schema.since_version <= NEWEST_OPSETS[domain]
        return None if is_known else f"{name} at opset {schema.since_version}"
    return None if functions.has_body(schema) else name
