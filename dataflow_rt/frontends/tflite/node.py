"""One operator of the file as a translation sees it, and the tables of translations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dataflow_rt.frontends.tflite.schema import FileOperator, FileTensor, enum_name
from dataflow_rt.ir.dims import Dim
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.fused import Activation

if TYPE_CHECKING:
    from dataflow_rt.frontends.tflite.scope import Scope

# A translation returns its outputs. An integer one returns None to leave the node to the float one.
Translated: TypeAlias = Operand | Sequence[Any] | None
Translation: TypeAlias = Callable[["Node"], Translated]

# These are given real numbers: quantised inputs are dequantised first, and outputs quantised afterwards.
ON_REALS: dict[str, Translation] = {}
# These are given what is stored. They are tried first, on every node.
ON_STORED: dict[str, Translation] = {}

ACTIVATIONS = {
    "NONE": None,
    "RELU": Activation("Relu", {}),
    "RELU_N1_TO_1": Activation("Clip", {}, (-1, 1)),
    "RELU_0_TO_1": Activation("Clip", {}, (0, 1)),
    "RELU6": Activation("Clip", {}, (0, 6)),
    "TANH": Activation("Tanh", {}),
}
TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def translates(*kinds: str, stored: bool = False) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        (ON_STORED if stored else ON_REALS).update(dict.fromkeys(kinds, translation))
        return translation

    return register


@dataclass(frozen=True)
class Node:
    """A translation raises ValueError or IndexError for what it cannot take; the caller adds the name."""

    scope: Scope
    operator: FileOperator
    name: str
    inputs: tuple[Any, ...]

    @property
    def kind(self) -> str:
        return self.operator.kind

    @property
    def result(self) -> FileTensor:
        return self.operator.outputs[0]

    def input(self, index: int) -> Any:
        """An optional input, or None."""
        return self.inputs[index] if index < len(self.inputs) else None

    def tensor(self, index: int) -> FileTensor:
        tensor = self.operator.inputs[index]
        if tensor is None:
            raise ValueError(f"it needs input {index}")
        return tensor

    def option(self, name: str, default: Any = 0) -> Any:
        value = self.operator.options.get(name)
        return default if value is None else value

    def ints(self, index: int) -> list[int]:
        """An input that must be known when the model is loaded."""
        if (value := self.inputs[index].type.value) is None or value.dtype.kind not in "iu":
            raise ValueError(f"input {index} ({self.tensor(index).name!r}) must be constant integers")
        return value.ravel().tolist()

    def op(self, operator: str, /, *inputs: Any, **attributes: Any) -> Operand:
        return self.scope.builder.op(operator, *inputs, name=self.name, **attributes)

    def ops(self, operator: str, count: int, /, *inputs: Any, **attributes: Any) -> tuple[Operand, ...]:
        return self.scope.builder.add(operator, inputs, attributes, outputs=count, name=self.name)

    def cast(self, x: Operand, dtype: Any) -> Operand:
        return x if x.type.dtype == dtype else self.op("Cast", x, to=np.dtype(dtype))

    def transpose(self, x: Operand, order: Sequence[int]) -> Operand:
        return self.op("Transpose", x, perm=tuple(order))

    def sizes(self, dims: Sequence[Dim]) -> Operand:
        if (sizes := self.scope.builder.dimensions(list(dims))) is None:
            raise ValueError("its sizes must follow from those of the model's inputs")
        return sizes

    def reshape(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        return self.op("Reshape", x, self.sizes(dims), allowzero=1)

    @property
    def activation(self) -> Activation | None:
        name = enum_name("ActivationFunctionType", self.option("fusedActivationFunction"))
        if name not in ACTIVATIONS:
            raise ValueError(f"the fused activation {name} is not supported")
        return ACTIVATIONS[name]

    def activated(self, x: Operand, activation: Activation | None = None) -> Operand:
        """After the fused activation, or after another one."""
        activation = activation or self.activation
        return x if activation is None else self.op(activation.operator, x, *activation.parameters)
