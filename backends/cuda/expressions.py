"""Elementwise operators as CUDA C++.

Only numbers reach the source from a model, and they go as bit patterns. `F` is the type computed in.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from dataflow_rt.ir.graph import Operation
from dataflow_rt.ops.elements import is_float, promoted_dtype
from dataflow_rt.ops.fused import Activation

C_TYPES = {
    np.dtype(dtype): name
    for dtype, name in {
        np.bool_: "bool",
        np.int8: "signed char",
        np.int16: "short",
        np.int32: "int",
        np.int64: "int64",
        np.uint8: "unsigned char",
        np.uint16: "unsigned short",
        np.uint32: "unsigned",
        np.uint64: "unsigned long long",
        np.float16: "half",
        ml_dtypes.bfloat16: "bfloat16",
        np.float32: "float",
        np.float64: "double",
    }.items()
}
# As operands of tensor cores.
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}

_OF_ANY_TYPE = {
    "Identity": "{0}",
    "Cast": "{0}",
    "Where": "{0} ? {1} : {2}",
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Abs": "{0} <= 0 ? 0 - {0} : {0}",
    "Sign": "{0} != {0} ? {0} : F(({0} > 0) - ({0} < 0))",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "LessOrEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "And": "{0} && {1}",
    "Or": "{0} || {1}",
    "Xor": "{0} != {1}",
    "Not": "!{0}",
    "BitwiseAnd": "{0} & {1}",
    "BitwiseOr": "{0} | {1}",
    "BitwiseXor": "{0} ^ {1}",
    "BitwiseNot": "~{0}",
}
_LIBRARY_FUNCTIONS = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp",
                      "Expm1", "Floor", "Log", "Log1p", "Sin", "Sinh", "Sqrt", "Tan", "Tanh")  # fmt: skip
_SOFTPLUS = "log1p(exp(-fabs({0}))) + larger({0}, F(0))"
_OF_FLOATS = {
    **{name: f"{name.lower()}({{0}})" for name in _LIBRARY_FUNCTIONS},
    "Div": "{0} / {1}",
    "Mod": "fmod({0}, {1})",
    "Reciprocal": "1 / {0}",
    "Round": "rint({0})",
    "Pow": "{1} == 2 ? {0} * {0} : {1} == 3 ? {0} * {0} * {0} : pow({0}, F({1}))",
    "IsNaN": "{0} != {0}",
    "LeakyRelu": "{0} < 0 ? {0} * {alpha} : {0}",
    "PRelu": "{0} < 0 ? {0} * {1} : {0}",
    "Gate": "{1} > 0 ? {0} : F(0)",
    "Elu": "{0} < 0 ? expm1({0}) * {alpha} : {0}",
    "Celu": "larger({0}, F(0)) + smaller(expm1({0} / {alpha}) * {alpha}, F(0))",
    "Selu": "({0} < 0 ? expm1({0}) * {alpha} : {0}) * {gamma}",
    "Sigmoid": "1 / (exp(-{0}) + 1)",
    "Swish": "{0} / (exp(-{0} * {alpha}) + 1)",
    "HardSigmoid": "smaller(larger({0} * {alpha} + {beta}, F(0)), F(1))",
    "HardSwish": "smaller(larger({0} * F(1 / 6.0) + F(0.5), F(0)), F(1)) * {0}",
    "Softplus": _SOFTPLUS,
    "Softsign": "{0} / (fabs({0}) + 1)",
    "Mish": f"tanh({_SOFTPLUS}) * {{0}}",
    "Gelu": "gelu({0})",
}
# Steps that only generators write. They keep their first input's type.
OWN_STEPS = {
    "Activation": "",
    "Scale": "{0} * {factor}",
    "AddMask": "{0} + {1}",
    "NaNToZero": "{0} != {0} ? 0 : {0}",
}
_TANH_GELU = "{0} / (exp(({0} * {0} * F(0.044715) + 1) * {0} * F(-1.5957691216057308)) + 1)"
_FOLDS = {"Min": "smaller({}, {})", "Max": "larger({}, {})", "Sum": "({} + {})"}


def has_expression(operation: Operation) -> bool:
    dtypes: list[Any] = [x.type.dtype for x in (*operation.operands, *operation.outputs)]
    if not all(dtype in C_TYPES for dtype in dtypes):
        return False
    if operation.type in _OF_FLOATS:
        return is_float(dtypes[0]) and operation.attributes.get("fmod") != 0
    return operation.type in (*_OF_ANY_TYPE, *_FOLDS, "Clip")


def expression(operator: str, attributes: Mapping[str, Any], sources: Sequence[str | None]) -> str:
    if operator == "Activation":
        return activation_expression(attributes["activation"], str(sources[0]))
    if operator in _FOLDS:
        return str(reduce(_FOLDS[operator].format, sources))
    if operator == "Clip":
        result = str(sources[0])
        for function, bound in zip(("larger", "smaller"), sources[1:], strict=False):
            result = f"{function}({result}, {bound})" if bound else result
        return result
    is_tanh_gelu = operator == "Gelu" and attributes["approximate"] == "tanh"
    template = _TANH_GELU if is_tanh_gelu else (_OF_ANY_TYPE | _OF_FLOATS | OWN_STEPS)[operator]
    numbers = {name: literal(value) for name, value in attributes.items() if f"{{{name}}}" in template}
    return template.format(*sources, **numbers)


def activation_expression(activation: Activation | None, x: str) -> str:
    if activation is None:
        return x
    parameters = [None if value is None else literal(value) for value in activation.parameters]
    return expression(activation.operator, activation.attributes, [x, *parameters])


def literal(value: float) -> str:
    (bits,) = struct.unpack("<Q", struct.pack("<d", float(value)))
    return f"F(__longlong_as_double({bits:#x}ull))"


def computed_type(dtype: np.dtype) -> str:
    return C_TYPES[promoted_dtype(dtype)]
