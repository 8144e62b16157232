"""Activation functions."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.ir.dims import Shape, differ
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, in_blocks, number_dtype, promoting
from dataflow_rt.ops.functions import erf
from dataflow_rt.ops.pointwise import elementwise
from dataflow_rt.ops.registry import Namespace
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


def _leak(xp: Namespace, x: Array, slope: Array) -> Array:
    # Quicker than `where`, which mispredicts a branch for every other element.
    return xp.minimum(x, 0) * slope + xp.maximum(x, 0)


@elementwise("LeakyRelu", float_dtype)
@in_blocks
def leaky_relu(xp: Namespace, x: Array, *, alpha: float = 0.01) -> Array:
    return xp.maximum(x, x * alpha) if 0 < alpha <= 1 else _leak(xp, x, alpha)


def _prelu_shape(x: TensorType, slope: TensorType) -> Shape:
    require_broadcast("slope", slope, x.shape)
    return broadcast_shape(x, slope)


@elementwise("PRelu", number_dtype, shape=_prelu_shape)
@promoting
def prelu(xp: Namespace, x: Array, slope: Array) -> Array:
    return _leak(xp, x, xp.broadcast_to(slope, x.shape))


@elementwise("ThresholdedRelu", float_dtype)
@in_blocks
def thresholded_relu(xp: Namespace, x: Array, *, alpha: float = 1.0) -> Array:
    return xp.fmax(x, alpha) * (x > alpha)


@elementwise("Shrink", number_dtype)
@in_blocks
def shrink(xp: Namespace, x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return xp.where(x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0))


def _elu(xp: Namespace, x: Array, alpha: float, rate: float = 1.0) -> Array:
    return xp.expm1(xp.minimum(x, 0) * rate) * alpha + xp.maximum(x, 0)


@elementwise("Elu", float_dtype)
@in_blocks
def elu(xp: Namespace, x: Array, *, alpha: float = 1.0) -> Array:
    return _elu(xp, x, alpha)


@elementwise("Celu", float_dtype)
@in_blocks
def celu(xp: Namespace, x: Array, *, alpha: float = 1.0) -> Array:
    return _elu(xp, x, alpha, 1 / alpha)


@elementwise("Selu", float_dtype)
@in_blocks
def selu(
    xp: Namespace, x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return _elu(xp, x, alpha) * gamma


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
