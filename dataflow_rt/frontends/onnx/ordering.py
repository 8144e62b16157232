"""Puts a graph's nodes in an order that can run, keeping the file's order where it already can."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from dataflow_rt.errors import ModelError


def describe(node: NodeProto) -> str:
    return f"{node.op_type} node {node_name(node)!r}"


def node_name(node: NodeProto) -> str:
    """Many exporters leave nodes unnamed, and then the first output tells them apart."""
    return str(node.name or next(filter(None, node.output), ""))


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH)


def outer_names(graph: GraphProto) -> set[str]:
    """The names that a subgraph takes from the graphs around it."""
    used = {output.name for output in graph.output}.union(*map(_names_read, graph.node))
    used -= {value.name for values in (graph.input, graph.initializer) for value in values}
    used -= {sparse.values.name for sparse in graph.sparse_initializer}
    return used - {name for node in graph.node for name in node.output}


def sorted_nodes(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    nodes = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{producers[name] for name in _names_read(node) if name in producers} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, needed in enumerate(needs):
        for producer in needed:
            followers[producer].append(index)
    ready = [index for index, needed in enumerate(needs) if not needed]
    order = []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for follower in followers[index]:
            needs[follower].remove(index)
            if not needs[follower]:
                heapq.heappush(ready, follower)
    if len(order) < len(nodes):
        raise ModelError(f"the graph has a cycle through {describe(nodes[_on_a_cycle(needs)])}")
    return order


def _names_read(node: NodeProto) -> set[str]:
    return set(node.input).union(*map(outer_names, subgraphs(node)))


def _on_a_cycle(unmet_needs: list[set[int]]) -> int:
    index = next(index for index, needed in enumerate(unmet_needs) if needed)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(unmet_needs[index])
    return index
