"""A node on its way from the file's meaning to ours, and the table of functions that translate it."""

from __future__ import annotations

import math
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

from dataflow_rt.frontends.onnx import translations
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.graph import Operand


@dataclass(frozen=True)
class Node:
    """`inputs` may hold arrays and lists, which become constants."""

    type: str
    inputs: tuple[Any, ...]
    attributes: Mapping[str, Any]
    outputs: tuple[str, ...]
    name: str
    scope: Any
    """The `importer.Scope` that the node stands in."""

    @property
    def builder(self) -> GraphBuilder:
        return self.scope.builder

    def input(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def but(self, *, without: Sequence[str] = (), **attributes: Any) -> Node:
        """The same node with some attributes dropped and others set."""
        kept = {name: value for name, value in self.attributes.items() if name not in without}
        return replace(self, attributes={**kept, **attributes})

    def taking(self, *inputs: Any) -> Node:
        return replace(self, inputs=inputs)

    def op(self, operator: str, /, *inputs: Any, **attributes: Any) -> Operand:
        """One step of an expansion. It carries the node's name, so that errors point at the model."""
        return self.ops(1, operator, *inputs, **attributes)[0]

    def ops(self, outputs: int, operator: str, /, *inputs: Any, **attributes: Any) -> tuple[Operand, ...]:
        name = f"{self.name}/{operator}_{len(self.builder.operations)}"
        return self.builder.add(operator, inputs, attributes, outputs=outputs, name=name)

    def emit(self) -> tuple[Operand, ...]:
        return self.builder.add(self.type, self.inputs, self.attributes, outputs=self.outputs, name=self.name)


# A changed node, which later translations see in turn, or the operands that stand for its outputs.
Translated: TypeAlias = Node | Operand | Sequence[Operand | None]
Translate: TypeAlias = Callable[..., Translated]


class Translation(NamedTuple):
    before: float
    translate: Translate


_TRANSLATIONS: dict[str, list[Translation]] = defaultdict(list)


def translates(*operators: str, before: float = math.inf) -> Callable[[Translate], Translate]:
    """Apply a function to these operators at opsets below `before`. The oldest translation runs first."""

    def register(translate: Translate) -> Translate:
        for name in operators:
            _TRANSLATIONS[name].append(Translation(before, translate))
            _TRANSLATIONS[name].sort(key=lambda translation: translation.before)
        return translate

    return register


@cache
def all_translations() -> Mapping[str, list[Translation]]:
    for module in pkgutil.walk_packages(translations.__path__, f"{translations.__name__}."):
        import_module(module.name)
    return dict(_TRANSLATIONS)
