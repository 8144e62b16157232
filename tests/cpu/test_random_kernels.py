"""Each kernel against the reference, on random shapes, layouts and attributes. SEEDS=1000 tries more."""

import math

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.backends.cpu.native.layout import MOST_DEPTH
from tests.core.checks import assert_close, reference
from tests.cpu.draws import Draws
from tests.cpu.guards import SEEDS, run_guarded


def _convolve(draw, image, kernel, attributes, groups, depth, columns):
    x = draw.tensor((draw.number(1, 3), groups * depth, *image))
    w = draw.weights((groups * columns, depth, *kernel), 1 / math.sqrt(depth * math.prod(kernel)))
    bias = draw.weights((groups * columns,)) if draw.chance() else None
    return draw.epilogue(draw.op("Conv", x, w, bias, group=groups, **attributes))


def convolution(draw):
    depth, columns = draw.number(1, draw.pick(4, 40)), draw.number(1, draw.pick(4, 70))
    return _convolve(draw, *draw.window(draw.number(1, 3)), draw.pick(1, 1, 2, 3), depth, columns)


def pointwise_convolution(draw):
    image = draw.numbers(draw.number(1, 2), 1, 9)
    return _convolve(draw, image, [1] * len(image), {}, draw.pick(1, 2), *draw.numbers(2, 1, 80))


def deep_convolution(draw):
    depth = draw.pick(MOST_DEPTH // 4, MOST_DEPTH, 2 * MOST_DEPTH) + draw.number(-1, 9)
    return _convolve(draw, [5], [draw.number(1, 5)], {"pads": [1, 2]}, 1, depth, draw.number(1, 70))


def depthwise_convolution(draw):
    return _convolve(draw, *draw.window(draw.number(1, 3)), draw.number(2, 70), 1, draw.pick(1, 1, 1, 2))


def winograd_convolution(draw):
    attributes = {"pads": draw.numbers(4, 0, 3)}
    return _convolve(draw, draw.numbers(2, 11, 24), [3, 3], attributes, 1, *draw.numbers(2, 24, 80))


def pooling(draw):
    image, kernel, attributes = draw.window(draw.number(1, 3), pads_within_kernel=True)
    x = draw.tensor((draw.number(1, 3), draw.number(1, 40), *image))
    attributes |= {"kernel_shape": kernel, "ceil_mode": draw.number(0, 1)}
    if draw.chance():
        return draw.op("MaxPool", x, **attributes)
    return draw.op("AveragePool", x, count_include_pad=draw.number(0, 1), **attributes)


def fully_connected(draw):
    depth, columns = draw.number(1, draw.pick(20, 100, 3 * MOST_DEPTH)), draw.number(1, draw.pick(20, 200))
    x = draw.tensor((*draw.numbers(draw.number(0, 2), 1, 4), draw.number(1, 40), depth))
    y = draw.op("MatMul", x, draw.weights((depth, columns), 1 / math.sqrt(depth)))
    return draw.epilogue(draw.op("Add", y, draw.values((columns,))) if draw.chance() else y)


def _narrowed(draw, shape):
    return [size if draw.chance(0.7) else 1 for size in shape]


def matmul(draw):
    batch, (rows, depth, columns) = draw.numbers(draw.number(1, 3), 1, 3), draw.numbers(3, 1, 70)
    a = draw.tensor((*_narrowed(draw, batch)[draw.number(0, 1) :], rows, depth))
    return draw.op("MatMul", a, draw.weights((*_narrowed(draw, batch), depth, columns), 1 / math.sqrt(depth)))


def attention(draw):
    heads, (depth, width) = draw.numbers(draw.number(0, 3), 1, 3), draw.numbers(2, 1, 70)
    queries, positions = draw.number(1, draw.pick(3, 110)), draw.number(1, draw.pick(20, 90, MOST_DEPTH + 90))
    q = draw.tensor((*heads, queries, depth))
    keys, v = (draw.tensor((*_narrowed(draw, heads), *s)) for s in ((depth, positions), (positions, width)))
    mask = draw.values(_narrowed(draw, (*heads, queries, positions))[draw.number(0, len(heads) + 2) :])
    mask[mask < -0.5] = draw.pick(-np.inf, np.finfo(np.float32).min)
    mask = draw.pick(lambda _: None, np.asarray, draw.holding, draw.holding)(mask)
    return draw.op("FusedAttention", q, keys, v, mask, scale=depth**-0.5, nan_to_zero=draw.chance())


def _shape(draw):
    shape = draw.numbers(draw.number(1, 4), 1, 5)
    shape[draw.number(0, len(shape) - 1)] = draw.number(1, draw.pick(20, 140, 2500))
    shape[draw.number(0, len(shape) - 1)] = draw.number(1, 40)
    return shape


def normalization(draw):
    shape = _shape(draw)
    axis = draw.pick(-1, -1, draw.number(0, len(shape) - 1))
    x, scale = draw.op("Add", draw.tensor(shape), 2.0), draw.weights(shape[axis:])
    if draw.chance(0.3):
        return draw.op("RMSNormalization", x, scale, axis=axis)
    bias = draw.weights(shape[axis:]) if draw.chance() else None
    return draw.op("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.01)


def softmax(draw):
    x = draw.tensor(_shape(draw), draw.pick(1, 30))
    return draw.op(
        "Softmax", draw.op("Neg", x) if draw.chance() else x, axis=draw.number(-1, x.type.rank - 1)
    )


def reduction(draw):
    x = draw.tensor(_shape(draw))
    if x.type.rank > 2 and draw.chance(0.2):
        return draw.op(draw.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    axes = sorted(set(draw.numbers(draw.number(0, 3), 0, x.type.rank - 1))) or None
    return draw.op(draw.pick("ReduceSum", "ReduceMean", "ReduceMax"), x, axes, keepdims=draw.number(0, 1))


def chain(draw):
    shape = _shape(draw)
    values = [draw.tensor(shape)]
    for _ in range(draw.number(1, 20)):
        x = values[-1]
        if draw.chance():
            new = draw.chance()
            other = draw.tensor(_narrowed(draw, shape)[draw.number(0, 1) :]) if new else draw.pick(*values)
            name = draw.pick("Add", "Sub", "Max", "Min", "Sum")
            values.append(draw.op(name, *draw.pick((x, other), (other, x))))
        elif draw.chance():
            name, other = draw.pick(("Mul", 0.5), ("Div", 3), ("Pow", 2), ("Pow", 3), ("PRelu", 0.2))
            values.append(draw.op(name, draw.op("Erf", x), other))
        else:
            values.append(draw.activated(x))
    return values[-1]


def copy(draw):
    dtype = draw.pick("uint8", "int16", "float32", "float32", "int64")
    x = draw.holding((draw.values(_shape(draw)) * 50).astype(np.int64).astype(dtype))
    x = draw.op("Expand", x, [draw.number(1, 3), *x.type.shape]) if draw.chance(0.3) else x
    return draw.op("Transpose", x, perm=draw.rng.permutation(x.type.rank).tolist())


KERNELS = [
    *(convolution, pointwise_convolution, deep_convolution, depthwise_convolution, winograd_convolution),
    *(pooling, fully_connected, matmul, attention, normalization, softmax, reduction, chain, copy),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_agrees_with_the_reference(kernel, seed):
    draw = Draws([seed, *kernel.__name__.encode()], dfrt.GraphBuilder())
    draw.output(kernel(draw))
    graph = draw.builder.build()
    outputs = run_guarded(graph, draw.inputs, threads=1 + seed % 5)
    assert_close(outputs, reference(graph, draw.inputs), 1e-4 if kernel is winograd_convolution else 2e-5)
