"""Random tensors, drawn on the host so that every backend gives the same ones.

A node with a seed gives the same numbers on every run: tasks are pure, and keep no state between runs.
"""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.backward import Backward, Gradients
from dataflow_rt.ops.elements import bool_dtype, float_dtype, promote
from dataflow_rt.ops.generators import like_dtype
from dataflow_rt.ops.parameters import read_scalar
from dataflow_rt.ops.registry import Namespace, gradient, operator
from dataflow_rt.ops.rules import require_rank, same_shape

_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float64(seed).view(np.uint64)))


def _drawn_as(dtype: np.dtype) -> type:
    return np.float64 if dtype == np.float64 else np.float32


@operator("RandomNormal", shape=lambda *, shape: shape, dtype=lambda *, dtype: dtype, random=True)
def random_normal(
    xp: Namespace,
    *,
    shape: tuple[int, ...],
    dtype: np.dtype = _FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    drawn = _generator(seed).standard_normal(shape, _drawn_as(dtype))
    return xp.asarray(drawn * scale + mean, dtype)


@operator("RandomUniform", shape=lambda *, shape: shape, dtype=lambda *, dtype: dtype, random=True)
def random_uniform(
    xp: Namespace,
    *,
    shape: tuple[int, ...],
    dtype: np.dtype = _FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    drawn = _generator(seed).random(shape, _drawn_as(dtype))
    return xp.asarray(drawn * (high - low) + low, dtype)


@operator("RandomNormalLike", shape=same_shape, dtype=like_dtype, random=True)
def random_normal_like(
    xp: Namespace,
    x: Array,
    *,
    dtype: np.dtype | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return random_normal(
        xp, shape=x.shape, dtype=like_dtype(x, dtype=dtype), mean=mean, scale=scale, seed=seed
    )


@operator("RandomUniformLike", shape=same_shape, dtype=like_dtype, random=True)
def random_uniform_like(
    xp: Namespace,
    x: Array,
    *,
    dtype: np.dtype | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Array:
    return random_uniform(xp, shape=x.shape, dtype=like_dtype(x, dtype=dtype), low=low, high=high, seed=seed)


@operator("Bernoulli", shape=same_shape, dtype=like_dtype, random=True)
def bernoulli(xp: Namespace, x: Array, *, dtype: np.dtype | None = None, seed: float | None = None) -> Array:
    drawn = xp.asarray(_generator(seed).random(x.shape, _drawn_as(x.dtype)))
    return (drawn < promote(x)).astype(like_dtype(x, dtype=dtype))


def _samples_shape(logits: Array | TensorType, *, sample_size: int) -> Shape:
    require_rank("the input", logits, 2)
    return logits.shape[0], sample_size


@operator("Multinomial", shape=_samples_shape, dtype=lambda logits, *, dtype: dtype, random=True)
def multinomial(
    xp: Namespace, logits: Array, *, dtype: np.dtype = _INT32, sample_size: int = 1, seed: float | None = None
) -> Array:
    shape, scores = _samples_shape(logits, sample_size=sample_size), logits.astype(np.float64)
    edges = xp.cumsum(xp.exp(scores - scores.max(1, keepdims=True)), 1)
    if not xp.isfinite(edges[:, -1]).all():
        raise ValueError("every row needs a finite largest log-probability")
    # Row r's distribution is laid over [r, r + 1), so that one search serves all rows.
    rows = xp.arange(len(edges))[:, None]
    targets = xp.asarray(_generator(seed).random(shape, np.float32)) + rows
    found = xp.searchsorted((edges / edges[:, -1:] + rows).ravel(), targets, "right")
    return (found - rows * logits.shape[1]).astype(dtype)


def _dropout_dtypes(
    x: TensorType, ratio: TensorType | None = None, training_mode: TensorType | None = None
) -> list[np.dtype | None]:
    float_dtype(ratio)
    bool_dtype(training_mode)
    return [x.dtype, np.dtype(bool)]


@operator("Dropout", shape=lambda x, *_: [x.shape] * 2, dtype=_dropout_dtypes, random=True)
def dropout(
    xp: Namespace, x: Array, ratio: Array = None, training_mode: Array = None, *, seed: int | None = None
) -> tuple[Array, Array]:
    if training_mode is None or not read_scalar(training_mode, "training_mode"):
        return x, xp.broadcast_to(xp.asarray(True), x.shape)
    rate = 0.5 if ratio is None else float(read_scalar(ratio, "ratio"))
    if not 0 <= rate < 1:
        raise ValueError(f"ratio must be at least 0 and below 1, and is {rate}")
    # The standard's test cases fix the masks that seeds give: those of NumPy's legacy generator.
    kept = xp.asarray(np.random.RandomState(None if seed is None else seed % 2**32).random(x.shape) >= rate)
    return (promote(x) * kept / (1 - rate)).astype(x.dtype, copy=False), kept


@gradient("Dropout", inputs=1)
def _dropout_gradient(
    op: Backward, g: Operand, x: Operand, ratio: Operand | None = None, training_mode: Operand | None = None
) -> Gradients:
    if training_mode is None or not read_scalar(training_mode.type, "training_mode"):
        return g
    if len(op.forward.outputs) < 2:
        raise ValueError("in training mode it must also give its mask")
    share = 0.5 if ratio is None else op("Sub", 1, op("CastLike", ratio, g))
    return op("Div", op("Mul", g, op("CastLike", op.forward.outputs[1], g)), share)
