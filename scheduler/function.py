"""All that an executor knows of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dataflow_rt.scheduler.tensors import Tensor


class IFunction(Protocol):
    """Owns no activations and is immutable after `prepare()`, so any number of threads may run it."""

    def prepare(self) -> None:
        """Called once, after the constants are pinned. This is where weights are packed."""

    def run(self, inputs: Sequence[Any], outputs: list[Any], scratch: Sequence[Any]) -> None:
        """Fill `outputs`. An entry that is None is dynamic: the function allocates it and stores it there."""


@dataclass(frozen=True, eq=False)
class Step:
    """A function with the tensors that it is run on. `node` and `operator` say where it came from."""

    function: IFunction
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    scratch: tuple[Tensor, ...] = ()
    node: str = ""
    operator: str = ""

    @property
    def tensors(self) -> list[Tensor]:
        return [*filter(None, self.inputs), *self.outputs, *self.scratch]
