"""Updates as elementwise operations, which a backend fuses. They follow PyTorch's definitions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, TypeAlias

from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Operand
from dataflow_rt.options import OPTIMIZER_NAMES, check_choice

Op: TypeAlias = Callable[..., Operand]


@dataclass(frozen=True)
class Sgd:
    momentum: float
    name: ClassVar = "sgd"

    @property
    def slots(self) -> tuple[str, ...]:
        """The tensors that it keeps for each weight. They start as zeros."""
        return ("velocity",) if self.momentum else ()

    def numbers(self, rate: float, step: int) -> tuple[float, ...]:
        """What changes from step to step, and so is an input of the graph. The first step is 1."""
        return (rate,)

    def update(
        self, op: Op, g: Operand, state: Sequence[Operand], numbers: Sequence[Operand]
    ) -> list[Operand]:
        """The new state: the weight, and then its slots."""
        velocity = [op("Add", op("Mul", v, self.momentum), g) for v in state[1:]]
        return [op("Sub", state[0], op("Mul", velocity[0] if velocity else g, numbers[0])), *velocity]


@dataclass(frozen=True)
class Adam:
    betas: tuple[float, float]
    epsilon: float
    name: ClassVar = "adam"
    slots: ClassVar = ("mean", "mean_square")

    def numbers(self, rate: float, step: int) -> tuple[float, ...]:
        return rate / (1 - self.betas[0] ** step), 1 / math.sqrt(1 - self.betas[1] ** step)

    def update(
        self, op: Op, g: Operand, state: Sequence[Operand], numbers: Sequence[Operand]
    ) -> list[Operand]:
        mean, square = (
            op("Add", op("Mul", old, beta), op("Mul", new, 1 - beta))
            for old, new, beta in zip(state[1:], (g, op("Mul", g, g)), self.betas, strict=True)
        )
        size = op("Add", op("Mul", op("Sqrt", square), numbers[1]), self.epsilon)
        return [op("Sub", state[0], op("Mul", op("Div", mean, size), numbers[0])), mean, square]


Optimizer: TypeAlias = Sgd | Adam


def make_optimizer(name: str, momentum: float, betas: Sequence[float], epsilon: float) -> Optimizer:
    check_choice("optimizer", name, OPTIMIZER_NAMES)
    if name == "sgd":
        return Sgd(checked_number("momentum", momentum, below=1))
    if momentum:
        raise Error("momentum is for sgd; adam takes betas")
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise Error(f"betas must be two numbers, not {betas!r}")
    first, second = (checked_number("each of betas", beta, below=1) for beta in betas)
    return Adam((first, second), checked_number("epsilon", epsilon))


def checked_number(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise Error(f"{name} must be a number that is at least 0 and {limit}, not {value!r}")
    return float(value)
