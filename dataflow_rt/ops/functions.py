"""Mathematical functions of one number."""

from __future__ import annotations

from importlib import import_module

import numpy as np

from dataflow_rt.ir.types import Array
from dataflow_rt.ops.elements import float_dtype, number_dtype, promoting
from dataflow_rt.ops.pointwise import elementwise
from dataflow_rt.ops.registry import Namespace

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


def special(xp: Namespace) -> Namespace:
    """SciPy's special functions, for the arrays of this namespace."""
    return import_module("scipy.special" if xp is np else "cupyx.scipy.special")


@elementwise("Erf", number_dtype)
@promoting
def erf(xp: Namespace, x: Array) -> Array:
    return special(xp).erf(x)


@elementwise("Reciprocal", float_dtype)
@promoting
def reciprocal(xp: Namespace, x: Array) -> Array:
    return 1 / x
