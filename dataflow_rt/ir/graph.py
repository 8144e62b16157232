"""Operands joined by operations. Both are immutable and compared by identity."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dataflow_rt.ir.dims import Shape, name_of
from dataflow_rt.ir.types import Quantization, TensorType


@dataclass(frozen=True, eq=False)
class Operand:
    """A graph input, a constant, or an operation's output.

    Inference may also find the value of an output. That is not a constant until folding makes it one.
    A literal is a constant that the file gives as part of a formula, and not among its weights.
    """

    name: str
    type: TensorType
    is_constant: bool = False
    quantization: Quantization | None = None
    is_literal: bool = False


def unique_name(wanted: str, taken: Counter[str]) -> str:
    """`wanted`, numbered if need be, since operands may share a name. It joins `taken`."""
    name = wanted
    while taken[name]:
        taken[wanted] += 1
        name = f"{wanted}_{taken[wanted]}"
    taken[name] += 1
    return name


def types_of(operands: Iterable[Operand | None]) -> list[TensorType | None]:
    return [None if operand is None else operand.type for operand in operands]


@dataclass(frozen=True, eq=False)
class Operation:
    """One use of an operator. `attributes` has every default filled in; an omitted input is None."""

    type: str
    inputs: tuple[Operand | None, ...]
    outputs: tuple[Operand, ...]
    attributes: Mapping[str, Any]
    name: str
    backend: str = ""
    likeness: int | None = None
    """Given at binding. Operations of one graph that share it differ only in their names and weights."""

    @property
    def operands(self) -> list[Operand]:
        """The inputs that are present."""
        return [*filter(None, self.inputs)]

    @property
    def input_types(self) -> list[TensorType | None]:
        return types_of(self.inputs)

    @property
    def is_static(self) -> bool:
        """Whether memory can be planned for all that it reads and writes."""
        return all(operand.type.is_static for operand in (*self.operands, *self.outputs))

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    def input(self, index: int) -> Operand | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def __str__(self) -> str:
        return f"{self.type} node {self.name!r}"


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Operations in an order that can run.

    A subgraph is closed: what it uses from outside is a constant, or arrives through its inputs.
    `input_aliases` maps other names that an input answers to onto its own.
    """

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    output_names: tuple[str, ...]
    operations: tuple[Operation, ...]
    name: str = "graph"
    input_aliases: Mapping[str, str] = field(default_factory=dict)

    def consumers(self) -> dict[Operand, list[Operation]]:
        """Who reads each operand, once for each read."""
        consumers = defaultdict(list)
        for operation in self.operations:
            for operand in operation.operands:
                consumers[operand].append(operation)
        return consumers

    def constants(self) -> list[Operand]:
        read = [operand for operation in self.operations for operand in operation.operands]
        return [operand for operand in dict.fromkeys([*read, *self.outputs]) if operand.is_constant]

    def named_sizes(self, shapes: Iterable[Shape | None]) -> dict[str, int]:
        """What each name in the inputs' shapes stands for, given their actual shapes."""
        return {
            name: int(size)
            for operand, shape in zip(self.inputs, shapes, strict=True)
            for dim, size in zip(operand.type.known_shape or (), shape or (), strict=False)
            if (name := name_of(dim))
        }

    def walk(self) -> Iterator[Operation]:
        """Every operation, those of subgraphs too."""
        for operation in self.operations:
            yield operation
            for subgraph in operation.subgraphs.values():
                yield from subgraph.walk()

    def __repr__(self) -> str:
        inputs = ", ".join(f"{operand.name}: {operand.type}" for operand in self.inputs)
        return f"<Graph ({inputs}) -> {', '.join(self.output_names)}; {len(self.operations)} operations>"
