"""Sees through sequences of known length, so that their elements keep their shapes.

PyTorch writes `split`, `chunk` and `unbind` as sequences. The sequence itself is still built, and is
removed as dead code if nothing else reads it.
"""

from __future__ import annotations

from collections.abc import Sequence

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ir.dims import Undecided
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.parameters import read_scalar
from dataflow_rt.ops.rules import normalize_axis
from dataflow_rt.ops.sequences import part_sizes

_LONGEST_FOLLOWED = 256


def _holding(node: Node, elements: Sequence[Operand]) -> Operand:
    (sequence,) = node.emit()
    if len(elements) <= _LONGEST_FOLLOWED:
        node.scope.sequences[sequence] = tuple(elements)
    return sequence


def _elements(node: Node) -> tuple[Operand, ...] | None:
    return node.scope.sequences.get(node.inputs[0])


@translates("SequenceConstruct", "SequenceEmpty")
def construct(node: Node) -> Translated:
    return _holding(node, node.inputs)


@translates("SequenceInsert")
def append(node: Node) -> Translated:
    elements = _elements(node)
    return node if elements is None or node.input(2) else _holding(node, [*elements, node.inputs[1]])


@translates("SplitToSequence")
def split(node: Node) -> Translated:
    x, sizes = node.inputs[0], node.input(1)
    try:
        axis = normalize_axis(node.attributes.get("axis", 0), x.type.rank)
        if sizes and sizes.type.rank:
            count = int(sizes.type.size)
        elif x.type.shape[axis] <= _LONGEST_FOLLOWED * max(
            1, read_scalar(sizes.type, "split") if sizes else 1
        ):
            sizes = part_sizes(int(x.type.shape[axis]), sizes and sizes.type)
            count = len(sizes)
        else:
            return node
    except Undecided:
        return node
    if not 0 < count <= _LONGEST_FOLLOWED:
        return node
    parts: Sequence[Operand] = node.ops(count, "Split", x, sizes, axis=axis)
    if node.input(1) is None and not node.attributes.get("keepdims", 1):
        parts = [node.op("Squeeze", part, [axis]) for part in parts]
    return _holding(node, parts)


@translates("SequenceAt")
def element_at(node: Node) -> Translated:
    elements, position = _elements(node), node.inputs[1].type
    if elements is None or position.value is None:
        return node
    index = int(read_scalar(position, "the position"))
    return elements[index] if -len(elements) <= index < len(elements) else node


@translates("SequenceLength")
def length(node: Node) -> Translated:
    elements = _elements(node)
    return node if elements is None else node.builder.constant(len(elements), "int64")


@translates("ConcatFromSequence")
def concatenate(node: Node) -> Translated:
    parts: Sequence[Operand] | None = _elements(node)
    if not parts:
        return node
    axis = node.attributes["axis"]
    if node.attributes.get("new_axis"):
        parts = [node.op("Unsqueeze", part, [axis]) for part in parts]
    return node.op("Concat", *parts, axis=axis)
