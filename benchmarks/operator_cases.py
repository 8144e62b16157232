"""One-node models for each family of operators, at any size.

`n` is 4 for the small input and 64 for the large one, where most tensors have a million elements.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

SMALL, LARGE = 4, 64
_RANDOM = np.random.default_rng(0)


class Fixed(NamedTuple):
    """A constant of the model. Any other array is an input, and a list is a constant of integers."""

    value: np.ndarray


@dataclass(frozen=True)
class Case:
    """`label` starts with the operator's name."""

    label: str
    operands: tuple[Any, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1


def case(label: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Case:
    return Case(label, operands, attributes, outputs)


def normal(*shape: int) -> np.ndarray:
    return _RANDOM.standard_normal(shape, np.float32)


def weights(*shape: int) -> Fixed:
    return Fixed(0.05 * normal(*shape))


def number(value: float, dtype: type = np.float32) -> Fixed:
    return Fixed(np.array(value, dtype))


def below(limit: int, *shape: int, dtype: type = np.int64) -> np.ndarray:
    return _RANDOM.integers(0, limit, shape).astype(dtype)


def table(n: int) -> np.ndarray:
    return normal(16 * n, 16 * n)


def image(n: int) -> np.ndarray:
    return normal(1, n, 2 * n, 2 * n)


def arithmetic(n: int) -> list[Case]:
    x, y, whole = table(n), table(n), below(1000, 16 * n, 16 * n)
    return [
        *(case(name, x, y) for name in ("Add", "Div", "Max")),
        case("Mul by a row", x, y[0]),
        case("Sum of three", x, y, table(n)),
        case("Pow", np.abs(x), number(1.7)),
        case("Add int64", whole, whole + 1),
        case("Mod int64", whole, whole.T + 1),
        case("Mul float16", x.astype(np.float16), y.astype(np.float16)),
    ]


def functions(n: int) -> list[Case]:
    x = table(n)
    return [
        *(case(name, x) for name in ("Exp", "Tanh", "Erf", "Sin", "Atan", "Floor", "Round", "Sign")),
        *(case(name, np.abs(x) + 0.1) for name in ("Log", "Sqrt")),
    ]


def activations(n: int) -> list[Case]:
    x = table(n)
    names = ("Relu", "Sigmoid", "Gelu", "HardSwish", "Elu", "Softplus", "Softsign", "Mish", "ThresholdedRelu")
    return [*(case(name, x) for name in names), case("PRelu", image(n), weights(n, 1, 1))]


def logic(n: int) -> list[Case]:
    x, y, whole = table(n), table(n), below(1000, 16 * n, 16 * n, dtype=np.int32)
    return [
        case("Less", x, y),
        case("Equal int32", whole, whole[0]),
        case("And", x > 0, y > 0),
        case("Not", x > 0),
        case("IsNaN", x),
        case("BitwiseXor", whole, whole + 1),
        case("Where", x > y, x, y),
    ]


def casts(n: int) -> list[Case]:
    x = 100 * table(n)
    return [
        case("Cast to float16", x, to=TensorProto.FLOAT16),
        case("Cast from float16", x.astype(np.float16), to=TensorProto.FLOAT),
        case("Cast to int32", x, to=TensorProto.INT32),
        case("Cast from int64", x.astype(np.int64), to=TensorProto.FLOAT),
        case("Cast from uint8", np.abs(x).astype(np.int64).astype(np.uint8), to=TensorProto.FLOAT),
        case("Cast to bool", x.astype(np.int64), to=TensorProto.BOOL),
    ]


def reductions(n: int) -> list[Case]:
    x = table(n)
    names = ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceLogSumExp")
    return [
        *(case(name, x, [1]) for name in names),
        case("ReduceMean of columns", x, [0]),
        case("ReduceProd", 1 + x / 100, [1]),
        case("ArgMax", x, axis=1),
        case("CumSum", x, number(1, np.int64)),
        case("CumSum of columns", x, number(0, np.int64)),
    ]


def softmax(n: int) -> list[Case]:
    return [
        *(case(name, table(n)) for name in ("Softmax", "LogSoftmax", "Hardmax")),
        case("Softmax of channels", image(n), axis=1),
        case("SoftmaxCrossEntropyLoss", table(n), below(16 * n, 16 * n)),
    ]


def normalization(n: int) -> list[Case]:
    x, channels, columns = image(n), (weights(n), weights(n)), (weights(16 * n), weights(16 * n))
    return [
        case("LayerNormalization", table(n), *columns),
        case("RMSNormalization", table(n), columns[0]),
        case("BatchNormalization", x, *channels, weights(n), Fixed(np.ones(n, np.float32))),
        case("InstanceNormalization", x, *channels),
        case("GroupNormalization", x, *channels, num_groups=n // 2),
        case("LpNormalization", table(n)),
        case("LRN", x, size=3),
    ]


def products(n: int) -> list[Case]:
    x, stack = normal(8 * n, 8 * n), normal(8, 4 * n, 2 * n)
    return [
        case("MatMul", x, normal(8 * n, 8 * n)),
        case("MatMul by a vector", table(n), normal(16 * n)),
        case("Gemm", x, weights(8 * n, 8 * n), weights(8 * n), transB=1),
        case("Einsum", stack, stack + 1, equation="bik,bjk->bij"),
    ]


def convolutions(n: int) -> list[Case]:
    x = normal(1, n, n, n)
    return [
        case("Conv 3x3", x, weights(n, n, 3, 3), pads=[1] * 4),
        case("Conv 1x1", x, weights(4 * n, n, 1, 1)),
        case("Conv depthwise", image(n), weights(n, 1, 3, 3), pads=[1] * 4, group=n),
        case("Conv 1-D", normal(1, n, n * n), weights(n, n, 5)),
        case("ConvTranspose 2x2", x, weights(n, n, 2, 2), strides=[2, 2]),
        case("ConvTranspose 4x4", x, weights(n, n, 4, 4), strides=[2, 2], pads=[1] * 4),
        case("Col2Im", normal(1, 9 * n, n * n), [n, n], [3, 3], pads=[1] * 4),
    ]


def pooling(n: int) -> list[Case]:
    x, window = image(n), {"kernel_shape": [3, 3], "strides": [2, 2]}
    return [
        *(case(name, x, **window) for name in ("MaxPool", "AveragePool", "LpPool")),
        *(case(name, x) for name in ("GlobalAveragePool", "GlobalMaxPool")),
    ]


def attention(n: int) -> list[Case]:
    q, k, v = (normal(1, 8, 4 * n, n) for _ in range(3))
    angles, positions = normal(16 * n, n // 2), np.arange(16 * n)[None]
    tables = Fixed(np.cos(angles)), Fixed(np.sin(angles))
    return [
        case("Attention", q, k, v),
        case("Attention causal", q, k, v, is_causal=1),
        case("Attention grouped, masked", q, k[:, :2], v[:, :2], normal(4 * n, 4 * n) < 1),
        case("RotaryEmbedding", normal(1, 16, 16 * n, n), *tables, positions),
    ]


def recurrent(n: int) -> list[Case]:
    x, size = normal(n, n // 4, 4 * n), 4 * n
    return [
        case(name, x, weights(1, gates * size, size), weights(1, gates * size, size), hidden_size=size)
        for name, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1))
    ]


def movement(n: int) -> list[Case]:
    x = image(n)
    return [
        case("Transpose", x, perm=[0, 2, 3, 1]),
        case("Concat", x, image(n), axis=1),
        case("Split", x, axis=3, num_outputs=2, outputs=2),
        case("Slice", x, [1], [2 * n], [3], [2]),
        case("Expand", x[:, :1], [1, n, 1, 1]),
        case("Tile", normal(8 * n, 8 * n), [2, 2]),
        case("Pad", x, [0, 0, 1, 1] * 2),
        case("Pad reflect", x, [0, 0, 1, 1] * 2, mode="reflect"),
        case("DepthToSpace", x, blocksize=2),
        case("Trilu", table(n)),
    ]


def indexing(n: int) -> list[Case]:
    x, side = table(n), 16 * n
    rows = _RANDOM.permutation(side)[: side // 2, None]
    return [
        case("Gather rows", weights(4 * side, side), below(4 * side, side)),
        case("Gather columns", x, below(side, side), axis=1),
        case("GatherElements", x, below(side, side, side), axis=1),
        case("GatherND", x, below(side, side * n, 2)),
        case("ScatterElements", x, np.argsort(x)[:, :n], table(n)[:, :n], axis=1),
        case("ScatterND", x, rows, table(n)[: side // 2]),
        case("ScatterND add", x, rows, table(n)[: side // 2], reduction="add"),
        case("OneHot", below(side, side), number(side, np.int64), Fixed(np.array([0, 1], np.float32))),
    ]


def searching(n: int) -> list[Case]:
    x, corners = table(n), 100 * np.abs(normal(1, 16 * n, 2))
    boxes = np.concatenate([corners, corners + 30], axis=2)
    return [
        case("TopK", x, [10], outputs=2),
        case("NonZero", x > 1),
        case("Compress", x, x[0] > 0, axis=0),
        case("Unique", below(1000, 16 * n * n)),
        case("NonMaxSuppression", boxes, normal(1, 4, 16 * n), [100], Fixed(np.array([0.5], np.float32))),
    ]


def resampling(n: int) -> list[Case]:
    x, twice = normal(1, n, n, n), Fixed(np.array([1, 1, 2, 2], np.float32))
    return [
        *(case(f"Resize {mode}", x, None, twice, mode=mode) for mode in ("nearest", "linear", "cubic")),
        case("GridSample", x, np.tanh(normal(1, 2 * n, 2 * n, 2))),
    ]


def signals(n: int) -> list[Case]:
    window = Fixed(np.hanning(8 * n).astype(np.float32))
    return [
        case("DFT", normal(2 * n, 16 * n, 1)),
        case("STFT", normal(1, 16 * n * n, 1), number(2 * n, np.int64), window),
    ]


def quantised(n: int) -> list[Case]:
    codes, w = below(256, 8 * n, 8 * n, dtype=np.uint8), Fixed(below(64, 8 * n, 8 * n, dtype=np.int8))
    unsigned, signed = (number(0.02), number(128, np.uint8)), (number(0.0001), number(0, np.int8))
    picture, filters = below(256, 1, n, n, n, dtype=np.uint8), Fixed(below(64, n, n, 3, 3, dtype=np.int8))
    return [
        case("QuantizeLinear", table(n), *unsigned),
        case("DequantizeLinear", below(256, 16 * n, 16 * n, dtype=np.uint8), *unsigned),
        case("DynamicQuantizeLinear", table(n), outputs=3),
        case("MatMulInteger", codes, w),
        case("QLinearMatMul", codes, *unsigned, w, *signed, *unsigned),
        case("QLinearConv", picture, *unsigned, filters, *signed, *unsigned),
    ]


FAMILIES: dict[str, Callable[[int], list[Case]]] = {
    family.__name__: family
    for family in (
        *(arithmetic, functions, activations, logic, casts, reductions, softmax, normalization, products),
        *(convolutions, pooling, attention, recurrent, movement, indexing, searching, resampling, signals),
        quantised,
    )
}
