"""What a kernel generator sees: one operation, and ways to ask for tensors and emit functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from dataflow_rt.ir.graph import Operand, Operation
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.scheduler.function import IFunction, Step
from dataflow_rt.scheduler.tensors import Tensor

if TYPE_CHECKING:
    from dataflow_rt.lowering.tensor_builder import TensorBuilder

# Whether a kernel can work on a tensor as it lies. A contiguous one must always do.
Fits: TypeAlias = Callable[[Tensor], bool]


class ExtraScope(Enum):
    """Who may use an extra tensor: its operation's functions, or also those of that operation's gradient."""

    CALL = "call"
    FORWARD_TO_BACKWARD = "forward to backward"


def any_strides(tensor: Tensor) -> bool:
    return True


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class Site:
    """`order` lists an operand's axes as the kernel wants them in memory, outermost first.

    Tensors come back transposed to it: with (0, 2, 3, 1), a kernel sees an NCHW operand as NHWC.
    """

    def __init__(self, builder: TensorBuilder, operation: Operation) -> None:
        self._builder = builder
        self.backend = builder.backend
        self.operation = operation
        self.attributes = operation.attributes
        self.cores = builder.cores  # The most that one function may spread over.

    def operand(self, index: int) -> Operand:
        operand = self.operation.inputs[index]
        assert operand is not None
        return operand

    def has_input(self, index: int) -> bool:
        return self.operation.input(index) is not None

    def input(
        self, index: int, order: Sequence[int] | None = None, fits: Fits = Tensor.is_contiguous
    ) -> Tensor:
        """An input, permuted first if it does not fit as it lies."""
        return self._builder.read(self, self.operand(index), order, fits)

    def output(
        self,
        index: int = 0,
        order: Sequence[int] | None = None,
        fits: Fits = Tensor.is_contiguous,
        overwrite: Sequence[Tensor | None] = (),
    ) -> Tensor:
        """An output. It may be part of a Concat, or one of the inputs in `overwrite` that ends here."""
        return self._builder.write(self.operation.outputs[index], order, fits, overwrite)

    def output_is(self, tensor: Tensor, index: int = 0) -> None:
        """Make an output a window on a tensor, in place of asking for one."""
        self._builder.register(self.operation.outputs[index], tensor)

    def extra(
        self, shape: Sequence[int], dtype: Any = np.float32, scope: ExtraScope = ExtraScope.CALL
    ) -> Tensor:
        """Scratch, planned with the activations. It lives from its first function to its last."""
        tensor = Tensor.contiguous(f"{self.operation.name} (extra)", dtype, shape)
        if scope is ExtraScope.FORWARD_TO_BACKWARD:
            self._builder.kept_for_backward[self.operation.outputs[0]] = tensor
        return tensor

    def has_backward(self, operator: str) -> bool:
        """Whether an operation of this type reads the output in the same task, and so can share its extra."""
        return (operator, self.operation.outputs[0]) in self._builder.readers

    def forward_extra(self, index: int) -> Tensor | None:
        """The extra tensor that the producer of an input kept for the backward pass, if it did."""
        return self._builder.kept_for_backward.get(self.operand(index))

    def packed(
        self, source: np.ndarray, variant: str, nbytes: int, pack: Callable[[np.ndarray], np.ndarray]
    ) -> Packing:
        """A constant rearranged by `pack`, once for all bindings. `variant` names the arrangement."""
        return self._builder.request_packing(source, variant, nbytes, pack)

    def permute(self, source: Tensor, target: Tensor) -> None:
        self.backend.permute(self, source, target)

    def emit(
        self,
        function: IFunction,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        scratch: Sequence[Tensor] = (),
        operator: str = "",
    ) -> None:
        """Add a function. Every tensor that it touches must be listed, or that memory may be reused."""
        operator = operator or self.operation.type
        step = Step(function, tuple(inputs), tuple(outputs), tuple(scratch), self.operation.name, operator)
        self._builder.steps.append(step)
