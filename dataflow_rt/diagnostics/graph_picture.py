"""A compiled graph as SVG, or as Graphviz source for one that is too large to draw here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dataflow_rt.diagnostics import svg
from dataflow_rt.diagnostics.layering import Spot, lay_out
from dataflow_rt.diagnostics.summary import fused_parts
from dataflow_rt.diagnostics.text import printable
from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.runtime.interface import TensorInfo

MOST_DRAWN_OPERATIONS = 2000
_MOST_SPOTS = 200_000

_ROW, _BOX, _MARGIN = 60, 36, 24
_LONGEST_LABEL = 48
_KINDS = {"input or output": "#ffffff", "arithmetic": "#bfe1f6", "sub-tensor": "#f0f2f4", "other": "#fbe3b0"}
_BACKEND_COLOURS = ("#bfe1f6", "#b5e3d5", "#fbe3b0", "#eccbde")


class _Node(NamedTuple):
    label: str
    detail: str
    name: str
    kind: str
    sources: list[int]


def draw_graph(graph: Graph, title: str) -> str:
    """Constants are left out. Colour shows the backend where there are several, and otherwise the kind."""
    nodes, colours = _nodes(graph)
    if len(graph.operations) > MOST_DRAWN_OPERATIONS or _line_length(nodes) > _MOST_SPOTS:
        raise Error(f"a graph of {len(graph.operations):,} operations is too large to draw; name a .dot file")
    widths = [16 + svg.LETTER_WIDTH * max(12 * len(node.label), 10 * len(node.detail)) for node in nodes]
    spots = lay_out(widths, [node.sources for node in nodes])
    left = min(spot.x - spot.width / 2 for spot in spots)
    drawn = max(spot.x + spot.width / 2 for spot in spots) - left
    width = 2 * _MARGIN + max(drawn, 400, len(title) * 16 * svg.LETTER_WIDTH)
    for spot in spots:
        spot.x += (width - drawn) / 2 - left

    elements = [svg.text(_MARGIN, 28, title, 16, font_weight="bold"), *_legend(colours)]
    edges = "".join(_edge(spot, lower) for spot in spots for lower in spot.below)
    elements.append(svg.element("path", d=edges, fill="none", stroke=svg.FAINT))
    for node, spot in zip(nodes, spots, strict=False):
        top = _top(spot)
        box = svg.element(
            "rect",
            x=spot.x - spot.width / 2,
            y=top,
            width=spot.width,
            height=_BOX,
            rx=16 if node.kind == "input or output" else 4,
            fill=colours[node.kind],
            stroke=svg.FAINT,
        )
        label = svg.text(spot.x, top + 15, node.label, 12, "middle")
        detail = svg.text(spot.x, top + 29, node.detail, 10, "middle", fill="#52606d")
        elements.append(svg.element("g", box + label + detail, node.name))
    return svg.document(width, max(map(_top, spots)) + _BOX + _MARGIN, elements)


def graphviz_source(graph: Graph, title: str) -> str:
    def quoted(*lines: str) -> str:
        escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
        return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'

    nodes, colours = _nodes(graph)
    lines = [f"label={quoted(title)} labelloc=t", "node [shape=box style=filled fontname=Helvetica]"]
    for index, node in enumerate(nodes):
        label, colour = quoted(node.label, node.detail), colours[node.kind]
        lines.append(f'{index} [label={label} tooltip={quoted(node.name)} fillcolor="{colour}"]')
        lines += [f"{source} -> {index}" for source in node.sources]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _nodes(graph: Graph) -> tuple[list[_Node], dict[str, str]]:
    backends = sorted({operation.backend for operation in graph.operations} - {""})
    colours = dict(_KINDS)
    if len(backends) > 1:
        own = {name: _BACKEND_COLOURS[index % len(_BACKEND_COLOURS)] for index, name in enumerate(backends)}
        colours = {"input or output": _KINDS["input or output"], **own}
    nodes: list[_Node] = []
    made_by: dict[Operand, int] = {}

    def add(label: str, name: str, kind: str, reads: list[Operand], shown: Operand) -> None:
        sources = list(dict.fromkeys(made_by[operand] for operand in reads if operand in made_by))
        label, detail = (printable(text, _LONGEST_LABEL) for text in (label, TensorInfo.of("", shown)))
        nodes.append(_Node(label, detail, name, kind, sources))

    for operand in graph.inputs:
        made_by[operand] = len(nodes)
        add(operand.name, operand.name, "input or output", [], operand)
    for operation in graph.operations:
        operator = find_operator(operation.type)
        kind = (
            "sub-tensor"
            if operator.view or operation.type == "Concat"
            else "arithmetic"
            if operator.flops
            else "other"
        )
        if len(backends) > 1:
            kind = operation.backend or backends[0]
        label = "Attention" if operation.type == "FusedAttention" else " + ".join(fused_parts(operation))
        add(label, operation.name, kind, operation.operands, operation.outputs[0])
        made_by.update(dict.fromkeys(operation.outputs, len(nodes) - 1))
    for name, operand in zip(graph.output_names, graph.outputs, strict=True):
        add(name, name, "input or output", [operand], operand)
    used = {node.kind for node in nodes}
    return nodes, {kind: colour for kind, colour in colours.items() if kind in used}


def _line_length(nodes: list[_Node]) -> int:
    """At least the number of rows that long edges pass through."""
    last_reader = {source: index for index, node in enumerate(nodes) for source in node.sources}
    return sum(reader - source for source, reader in last_reader.items())


def _top(spot: Spot) -> int:
    return 72 + spot.row * _ROW


def _edge(upper: Spot, lower: Spot) -> str:
    start, end = _top(upper) + _BOX, _top(lower)
    middle = (start + end) // 2
    curve = f"M{upper.x:.1f} {start}C{upper.x:.1f} {middle} {lower.x:.1f} {middle} {lower.x:.1f} {end}"
    return curve + ("m-3 -5l3 5l3 -5" if lower.width else f"v{_BOX}")


def _legend(colours: dict[str, str]) -> Iterator[str]:
    x = float(_MARGIN)
    for kind, colour in colours.items():
        yield svg.element("rect", x=x, y=40, width=12, height=12, fill=colour, stroke=svg.FAINT)
        yield svg.text(x + 18, 50, kind, 11)
        x += 32 + len(kind) * 11 * svg.LETTER_WIDTH
