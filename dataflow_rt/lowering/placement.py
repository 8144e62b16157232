"""What a user says about where operations run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph, Operation
from dataflow_rt.lowering.backend import Backend

# A fused operator also answers to the names of those that it was made from.
_MADE_FROM = {"FusedConv": ("Conv",), "FullyConnected": ("MatMul", "Gemm"), "FusedAttention": ("Attention",)}


@dataclass(frozen=True)
class Placement:
    """Backends by name. `nodes` comes before `operators`, and that before `default`.

    Without a default, the other operations are placed from measured costs, which are kept in `profile`.
    """

    default: str | None = None
    operators: Mapping[str, str] = field(default_factory=dict)
    nodes: Mapping[str, str] = field(default_factory=dict)
    profile: str | os.PathLike[str] | None = None


def allowed_backends(
    graph: Graph, backends: Mapping[str, Backend], placement: Placement
) -> dict[Operation, list[str]]:
    """The backends that may run each operation, the preferred one first."""
    _check_names(graph, backends, placement)
    allowed = {}
    for operation in graph.operations:
        able = [name for name, backend in backends.items() if backend.supports(operation)]
        by_type = (placement.operators[name] for name in _types_of(operation) if name in placement.operators)
        if asked := placement.nodes.get(operation.name) or next(by_type, None):
            if asked not in able:
                raise Error(f"backend {asked!r} cannot run {operation}; place it on another")
            able = [asked]
        elif placement.default in able:
            able = [placement.default]
        allowed[operation] = able or [next(iter(backends.values())).fallback]
    return allowed


def _types_of(operation: Operation) -> tuple[str, ...]:
    return (operation.type, *_MADE_FROM.get(operation.type, ()))


def _check_names(graph: Graph, backends: Mapping[str, Backend], placement: Placement) -> None:
    for name in (placement.default, *placement.operators.values(), *placement.nodes.values()):
        if name is not None and name not in backends:
            raise Error(f"placement names the backend {name!r}, and backend lists only {', '.join(backends)}")
    for kind, asked, present in (
        ("operator", placement.operators, {name for op in graph.operations for name in _types_of(op)}),
        ("node", placement.nodes, {operation.name for operation in graph.operations}),
    ):
        if missing := [name for name in asked if name not in present]:
            raise Error(
                f"placement names the {kind} {missing[0]!r}, and the model has none once its nodes are "
                f"fused; it has {', '.join(sorted(present)[:20])}{', ...' * (len(present) > 20)}"
            )
