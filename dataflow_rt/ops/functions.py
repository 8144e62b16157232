"""Mathematical functions of one number."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

import numpy as np

from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import float_dtype, in_blocks, number_dtype, promoting
from dataflow_rt.ops.pointwise import elementwise
from dataflow_rt.ops.registry import Namespace, gradient

_NUMPY_NAMES = {
    "Acos": "arccos",
    "Acosh": "arccosh",
    "Asin": "arcsin",
    "Asinh": "arcsinh",
    "Atan": "arctan",
    "Atanh": "arctanh",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Log": "log",
    "Log1p": "log1p",
    "Round": "rint",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}


def _define(name: str, numpy_name: str) -> None:
    @elementwise(name, float_dtype)
    @promoting
    def compute(xp: Namespace, x: Array) -> Array:
        return getattr(xp, numpy_name)(x)


for _names in _NUMPY_NAMES.items():
    _define(*_names)


# A minimax fit of erf(x) = tanh(x * P(x * x)), highest power first. Its relative error in float32 is
# below 4e-7, and NumPy's vectorised steps are several times quicker than SciPy's scalar routine.
ERF_FIT = (
    1.41853009e-7,
    -5.66849035e-6,
    8.76374247e-5,
    -6.19784939e-4,
    -1.91830449e-4,
    0.102769056,
    1.12837927,
)


@elementwise("Erf", number_dtype)
@in_blocks
def erf(xp: Namespace, x: Array) -> Array:
    if xp is not np or x.dtype != np.float32:
        return import_module("scipy.special" if xp is np else "cupyx.scipy.special").erf(x)
    square = x * x
    polynomial = square * ERF_FIT[0] + ERF_FIT[1]
    for coefficient in ERF_FIT[2:]:
        polynomial *= square
        polynomial += coefficient
    return np.tanh(polynomial * x)


@elementwise("Reciprocal", float_dtype)
@promoting
def reciprocal(xp: Namespace, x: Array) -> Array:
    return 1 / x


_GRADIENTS: dict[str, Callable[[Backward, Operand, Operand], Gradients]] = {
    "Exp": lambda op, g, x: op("Mul", g, op.y),
    "Expm1": lambda op, g, x: op("Mul", g, op("Add", op.y, 1)),
    "Log": lambda op, g, x: op("Div", g, x),
    "Log1p": lambda op, g, x: op("Div", g, op("Add", x, 1)),
    "Sqrt": lambda op, g, x: op("Div", g, op("Mul", op.y, 2)),
    "Reciprocal": lambda op, g, x: op("Neg", op("Mul", op("Mul", g, op.y), op.y)),
    "Sin": lambda op, g, x: op("Mul", g, op("Cos", x)),
    "Cos": lambda op, g, x: op("Neg", op("Mul", g, op("Sin", x))),
    "Tanh": lambda op, g, x: op("Mul", g, op("Sub", 1, op("Mul", op.y, op.y))),
    "Erf": lambda op, g, x: op("Mul", op("Mul", g, op("Exp", op("Neg", op("Mul", x, x)))), 2 / np.pi**0.5),
    **dict.fromkeys(("Ceil", "Floor", "Round"), lambda op, g, x: None),
}
for _name, _rule in _GRADIENTS.items():
    gradient(_name)(_rule)
