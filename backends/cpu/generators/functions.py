"""Which native function computes an elementwise operator."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dataflow_rt.backends.cpu.native.layout import Code
from dataflow_rt.ops.fused import Activation

BINARY = {
    "Add": Code.ADD,
    "Sum": Code.ADD,
    "Sub": Code.SUB,
    "Mul": Code.MUL,
    "Div": Code.DIV,
    "Max": Code.MAX,
    "Min": Code.MIN,
    "PRelu": Code.PRELU,
    "Gate": Code.GATE,
}
UNARY = {
    "Relu": Code.CLAMP,
    "Clip": Code.CLAMP,
    "Neg": Code.NEG,
    "Abs": Code.ABS,
    "Sqrt": Code.SQRT,
    "Reciprocal": Code.RECIPROCAL,
    "Exp": Code.EXP,
    "Erf": Code.ERF,
    "Tanh": Code.TANH,
    "Atan": Code.ATAN,
    "Sigmoid": Code.SIGMOID,
    "HardSigmoid": Code.HARD_SIGMOID,
    "LeakyRelu": Code.LEAKY_RELU,
    "Gelu": Code.GELU,
    "Swish": Code.SWISH,
    "HardSwish": Code.HARD_SWISH,
    "ThresholdedRelu": Code.THRESHOLD,
    "Softsign": Code.SOFTSIGN,
    "Softplus": Code.SOFTPLUS,
    "Mish": Code.MISH,
    "Elu": Code.ELU,
    "Selu": Code.ELU,
}
POWERS = {2.0: Code.MUL, 3.0: Code.CUBE}


class Function(NamedTuple):
    code: int
    alpha: float = 0.0
    beta: float = 0.0


_UNCHANGED = Function(Code.CLAMP, -math.inf, math.inf)


def unary_function(
    operator: str, attributes: Mapping[str, Any], parameters: Sequence[float | None]
) -> Function:
    if operator == "Relu":
        return Function(Code.CLAMP, 0.0, math.inf)
    if operator == "Clip":
        low, high = (*parameters, None, None)[:2]
        bounds = -math.inf if low is None else low, math.inf if high is None else high
        # A NaN bound makes every result NaN. A clamp would ignore it, and HardSigmoid's formula does not.
        return Function(Code.HARD_SIGMOID if any(map(math.isnan, bounds)) else Code.CLAMP, *bounds)
    if operator in ("Elu", "Selu"):
        return Function(Code.ELU, attributes["alpha"], attributes.get("gamma", 1.0))
    if operator == "Gelu" and attributes["approximate"] == "tanh":
        return Function(Code.GELU_TANH)
    return Function(UNARY[operator], attributes.get("alpha", 0.0), attributes.get("beta", 0.0))


def epilogue(activation: Activation | None) -> dict[str, Any]:
    """The arguments by which a kernel takes its activation."""
    code, alpha, beta = unary_function(*activation) if activation else _UNCHANGED
    return {"code": code, "alpha": alpha, "beta": beta}
