"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.ir.dims import Shape, differ
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import float_dtype, in_blocks, number_dtype, promoting
from dataflow_rt.ops.functions import erf
from dataflow_rt.ops.pointwise import elementwise
from dataflow_rt.ops.registry import Namespace, gradient
from dataflow_rt.ops.rules import broadcast_shape, require_broadcast, require_choice


@elementwise("Relu", number_dtype)
@promoting
def relu(xp: Namespace, x: Array) -> Array:
    # NumPy clips several times more quickly than it takes the maximum with a number.
    return xp.clip(x, 0, np.inf) if x.dtype.kind == "f" else xp.maximum(x, 0)


def _clip_shape(x: TensorType, *bounds: TensorType | None) -> Shape:
    if any(bound is not None and differ(bound.size, 1) for bound in bounds):
        raise ValueError("each bound must be one number")
    return x.shape


@elementwise("Clip", number_dtype, shape=_clip_shape)
@promoting
def clip(xp: Namespace, x: Array, low: Array = None, high: Array = None) -> Array:
    if low is None and high is None:
        return x
    return xp.clip(x, *(None if bound is None else xp.asarray(bound).reshape(()) for bound in (low, high)))


@elementwise("LeakyRelu", float_dtype)
@in_blocks
def leaky_relu(xp: Namespace, x: Array, *, alpha: float = 0.01) -> Array:
    # Quicker than `where`, which mispredicts a branch for every other element.
    return xp.maximum(x, x * alpha) if 0 < alpha <= 1 else xp.where(x < 0, x * alpha, x)


def _prelu_shape(x: TensorType, slope: TensorType) -> Shape:
    require_broadcast("slope", slope, x.shape)
    return broadcast_shape(x, slope)


@elementwise("PRelu", number_dtype, shape=_prelu_shape)
@promoting
def prelu(xp: Namespace, x: Array, slope: Array) -> Array:
    return xp.where(x < 0, x * xp.broadcast_to(slope, x.shape), x)


@elementwise("ThresholdedRelu", float_dtype)
@in_blocks
def thresholded_relu(xp: Namespace, x: Array, *, alpha: float = 1.0) -> Array:
    return xp.where(x > alpha, x, 0)


@elementwise("Shrink", number_dtype)
@in_blocks
def shrink(xp: Namespace, x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return xp.where(x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0))


@elementwise("Elu", float_dtype)
@in_blocks
def elu(xp: Namespace, x: Array, *, alpha: float = 1.0) -> Array:
    return xp.where(x < 0, xp.expm1(xp.minimum(x, 0)) * alpha, x)


@elementwise("Celu", float_dtype)
@in_blocks
def celu(xp: Namespace, x: Array, *, alpha: float = 1.0) -> Array:
    return xp.maximum(x, 0) + xp.minimum(xp.expm1(x / alpha) * alpha, 0)


@elementwise("Selu", float_dtype)
@in_blocks
def selu(
    xp: Namespace, x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return elu(xp, x, alpha=alpha) * gamma


@elementwise("Sigmoid", float_dtype)
@in_blocks
def sigmoid(xp: Namespace, x: Array) -> Array:
    return 1 / (xp.exp(-x) + 1)


@elementwise("Swish", float_dtype)
@in_blocks
def swish(xp: Namespace, x: Array, *, alpha: float = 1.0) -> Array:
    return x / (xp.exp(x * -alpha) + 1)


@elementwise("HardSigmoid", float_dtype)
@in_blocks
def hard_sigmoid(xp: Namespace, x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return xp.clip(x * alpha + beta, 0, 1)


@elementwise("HardSwish", float_dtype)
@in_blocks
def hard_swish(xp: Namespace, x: Array) -> Array:
    return hard_sigmoid(xp, x, alpha=1 / 6) * x


@elementwise("Softplus", float_dtype)
@in_blocks
def softplus(xp: Namespace, x: Array) -> Array:
    return xp.log1p(xp.exp(-xp.abs(x))) + xp.maximum(x, 0)


@elementwise("Softsign", float_dtype)
@in_blocks
def softsign(xp: Namespace, x: Array) -> Array:
    return x / (xp.abs(x) + 1)


@elementwise("Mish", float_dtype)
@in_blocks
def mish(xp: Namespace, x: Array) -> Array:
    return xp.tanh(softplus(xp, x)) * x


def _gelu_dtype(x: TensorType, *, approximate: str) -> np.dtype | None:
    require_choice("approximate", approximate, "none", "tanh")
    return float_dtype(x)


@elementwise("Gelu", _gelu_dtype)
@in_blocks
def gelu(xp: Namespace, x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return (xp.tanh((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)) + 1) * 0.5 * x
    return (erf(xp, x * math.sqrt(0.5)) + 1) * 0.5 * x


@gradient("Relu")
def _relu_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("Gate", g, op.y)


@gradient("Clip", inputs=1)
def _clip_gradient(
    op: Backward, g: Operand, x: Operand, low: Operand | None = None, high: Operand | None = None
) -> Gradients:
    scalars = (bound and op("Reshape", bound, np.zeros(0, np.int64)) for bound in (low, high))
    return op.between(g, op.y, *scalars)


def _by_sign(op: Backward, g: Operand, x: Operand, slope_below: Operand | float) -> Operand:
    above = op("Gate", g, x)
    return op("Add", above, op("Mul", op("Sub", g, above), slope_below))


@gradient("LeakyRelu")
def _leaky_relu_gradient(op: Backward, g: Operand, x: Operand, *, alpha: float) -> Gradients:
    return _by_sign(op, g, op.y if alpha >= 0 else x, float(alpha))


@gradient("PRelu")
def _prelu_gradient(op: Backward, g: Operand, x: Operand, slope: Operand) -> Gradients:
    return _by_sign(op, g, x, slope), op.summed(op("Mul", g, op("Min", x, 0)), slope)


@gradient("Elu", "Selu")
def _elu_gradient(op: Backward, g: Operand, x: Operand, *, alpha: float, gamma: float = 1.0) -> Gradients:
    return _by_sign(op, op("Mul", g, gamma), x, op("Mul", op("Exp", op("Min", x, 0)), alpha))


@gradient("Celu")
def _celu_gradient(op: Backward, g: Operand, x: Operand, *, alpha: float) -> Gradients:
    return op("Mul", g, op("Exp", op("Div", op("Min", x, 0), alpha)))


@gradient("Sigmoid")
def _sigmoid_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("Mul", op("Mul", g, op.y), op("Sub", 1, op.y))


def _gated_slope(op: Backward, x: Operand, argument: Operand, rate: Operand | float) -> Operand:
    """The slope of x * sigmoid(argument), where `rate` is the slope of the argument."""
    s = op("Sigmoid", argument)
    return op("Mul", s, op("Add", op("Mul", op("Mul", op("Sub", 1, s), x), rate), 1))


@gradient("Swish")
def _swish_gradient(op: Backward, g: Operand, x: Operand, *, alpha: float) -> Gradients:
    return op("Mul", g, _gated_slope(op, x, op("Mul", x, alpha), alpha))


@gradient("HardSigmoid")
def _hard_sigmoid_gradient(op: Backward, g: Operand, x: Operand, *, alpha: float) -> Gradients:
    return op.between(op("Mul", g, alpha), op.y, 0, 1)


@gradient("HardSwish")
def _hard_swish_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    slope = op("Add", op("HardSigmoid", x, alpha=1 / 6), op.between(op("Mul", x, 1 / 6), x, -3, 3))
    return op("Mul", g, slope)


@gradient("Softplus")
def _softplus_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("Mul", g, op("Sigmoid", x))


@gradient("Softsign")
def _softsign_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    return op("Div", g, op("Pow", op("Add", op("Abs", x), 1), 2))


@gradient("Mish")
def _mish_gradient(op: Backward, g: Operand, x: Operand) -> Gradients:
    t = op("Tanh", op("Softplus", x))
    return op(
        "Mul", g, op("Add", t, op("Mul", op("Mul", x, op("Sigmoid", x)), op("Sub", 1, op("Mul", t, t))))
    )


@gradient("Gelu")
def _gelu_gradient(op: Backward, g: Operand, x: Operand, *, approximate: str) -> Gradients:
    square = op("Mul", x, x)
    if approximate == "tanh":
        linear, cubic = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
        argument = op("Mul", x, op("Add", op("Mul", square, cubic), linear))
        return op("Mul", g, _gated_slope(op, x, argument, op("Add", op("Mul", square, 3 * cubic), linear)))
    density = op("Mul", op("Exp", op("Mul", square, -0.5)), 1 / math.sqrt(2 * math.pi))
    below = op("Add", op("Mul", op("Erf", op("Mul", x, math.sqrt(0.5))), 0.5), 0.5)
    return op("Mul", g, op("Add", below, op("Mul", x, density)))
