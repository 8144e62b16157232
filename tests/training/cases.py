"""A small graph for each gradient. Every input is differentiated."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    """`body(op, *inputs)` gives the result. A shape's names are sizes that only a call settles."""

    body: object
    shapes: tuple
    positive: bool = False


SIZES = {"n": 2, "h": 7, "w": 6, "one": 1, "k": 3}
CASES = {}


def case(operator, *shapes, then=(), positive=False, **attributes):
    name = f"{operator}-{sum(key.startswith(f'{operator}-') for key in CASES)}"
    CASES[name] = Case(lambda b, *xs: b.op(operator, *xs, *then, **attributes), shapes, positive)


def written(name, body, *shapes):
    CASES[name] = Case(body, shapes)


M = ("n", 5)
IMAGES = ("n", 4, "h", "w")

for unary in (
    *(
        "Neg",
        "Abs",
        "Sign",
        "Exp",
        "Expm1",
        "Sin",
        "Cos",
        "Tanh",
        "Erf",
        "Floor",
        "Ceil",
        "Round",
        "Identity",
    ),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "Swish", "HardSigmoid", "Softplus", "Softsign"),
    *("Mish", "Gelu", "Softmax", "LogSoftmax", "Dropout", "LpNormalization", "Trilu", "Transpose", "Flatten"),
):
    case(unary, M)
for unary in "Log", "Log1p", "Sqrt", "Reciprocal":
    case(unary, M, positive=True)
case("Gelu", M, approximate="tanh")
case("LeakyRelu", M, alpha=-0.5)
case("Celu", M, alpha=2.0)
case("Swish", M, alpha=1.702)
case("HardSigmoid", M, alpha=0.9)
case("LpNormalization", M, p=1, axis=0)
case("Softmax", IMAGES, axis=1)
case("LogSoftmax", IMAGES, axis=1)
case("Clip", M, then=(-0.5, 0.5))
case("Clip", M, then=(None, 0.5))
written("HardSwish-0", lambda b, x: b.op("HardSwish", b.op("Mul", x, 3)), (6, 5))

for binary in "Add", "Sub", "Mul", "Div", "Min", "Max", "Pow":
    positive = binary in ("Div", "Pow")
    case(binary, ("n", 1, 5), (3, 1), positive=positive)
    case(binary, (), M, positive=positive)
case("Mul", ("one", 5), ("n", 5))
case("Pow", M, then=(2,))
case("Pow", M, then=(3,))
case("Sum", M, (5,), (1, 1))
case("Mean", M, (5,), M)
case("PRelu", IMAGES, (4, 1, 1))
written("Where-0", lambda b, x, y: b.op("Where", b.op("Greater", x, 0), x, y), M, (5,))
written("Cast-0", lambda b, x: b.op("CastLike", b.op("Cast", x, to=np.dtype(float)), x), M)
written("CastLike-0", lambda b, x, y: b.op("Mul", b.op("CastLike", x, y), y), M, M)
written("Mul-reused", lambda b, x: b.op("Mul", b.op("Tanh", x), b.op("Mul", x, x)), M)

for left, right in (
    (("n", 3), (3, 4)),
    (("n", "k", 3), (3, 4)),
    (("n", 1, 2, 3), (2, 3, 4)),
    ((3,), ("n", 3, 4)),
    (("n", 4, 3), (3,)),
    ((3,), (3,)),
):
    case("MatMul", left, right)
case("Gemm", ("n", 3), (4, 3), (4,), transB=1)
case("Gemm", (3, "n"), (3, 4), (1, 1), transA=1, alpha=0.5, beta=2.0)
case("Gemm", ("n", 3), (3, 4))

case("Conv", IMAGES, (3, 4, 3, 3), (3,), pads=(1, 1, 1, 1))
case("Conv", IMAGES, (3, 4, 3, 2), strides=(2, 3), pads=(1, 0, 2, 1))
case("Conv", IMAGES, (3, 4, 1, 1), strides=(2, 2))
case("Conv", IMAGES, (3, 4, 1, 1), pads=(1, 0, 0, 2))
case("Conv", IMAGES, (2, 4, 3, 3), strides=(2, 2), auto_pad="SAME_UPPER")
case("Conv", IMAGES, (6, 2, 3, 2), (6,), group=2, dilations=(2, 1))
case("Conv", IMAGES, (6, 2, 3, 3), group=2, dilations=(2, 2), strides=(2, 3), pads=(2, 2, 2, 2))
case("Conv", IMAGES, (4, 1, 3, 3), (4,), group=4, pads=(1, 1, 1, 1))
case("Conv", IMAGES, (4, 1, 3, 3), group=4, strides=(2, 2), auto_pad="SAME_LOWER")
case("Conv", IMAGES, (8, 1, 2, 2), group=4)
case("Conv", ("n", 2, "h"), (3, 2, 3), strides=(2,))
case("Conv", (1, 2, 3, 4, 4), (2, 2, 2, 2, 2), strides=(1, 2, 1))
case(
    "ConvTranspose",
    (2, 4, 3, 3),
    (4, 2, 3, 3),
    (2,),
    strides=(2, 2),
    pads=(1, 1, 1, 1),
    output_padding=(1, 0),
)
case("ConvTranspose", ("n", 4, "k", 3), (4, 1, 2, 2), strides=(2, 2), group=2, output_padding=(1, 1))

for pool in "MaxPool", "AveragePool":
    case(pool, IMAGES, kernel_shape=(3, 3), strides=(2, 2), pads=(1, 1, 1, 1))
    case(pool, IMAGES, kernel_shape=(2, 2), strides=(2, 3), ceil_mode=1)
    case(pool, ("n", 2, "h"), kernel_shape=(2,), dilations=(2,))
    case(f"Global{pool}", IMAGES)
case("AveragePool", IMAGES, kernel_shape=(3, 3), pads=(1, 1, 1, 1), count_include_pad=1)


def _batch_norm(b, x, scale, bias):
    mean, variance = (np.linspace(0.5, 2, 4).astype(x.type.dtype) * sign for sign in (-1, 1))
    return b.op("BatchNormalization", x, scale, bias, mean, variance)


written("BatchNormalization-0", _batch_norm, IMAGES, (4,), (4,))
case("LayerNormalization", ("n", "k", 5), (5,), (5,))
case("LayerNormalization", ("n", 3, 5), (3, 5), axis=1)
case("RMSNormalization", M, (5,))
case("GroupNormalization", IMAGES, (4,), (4,), num_groups=2)
case("InstanceNormalization", IMAGES, (4,), (4,))

for kind in "Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp":
    case(f"Reduce{kind}", ("n", 3, 4), then=([0, -1],), keepdims=0, positive=kind == "LogSum")
    case(f"Reduce{kind}", M, positive=kind == "LogSum")
case("CumSum", M, then=(1,), exclusive=1)

case("Gather", (5, 3), then=([[0, 4], [-1, 0]],))
case("Gather", ("n", 4, 3), then=(0,), axis=1)
case("Gather", M, then=([3, 1],), axis=-1)
case("GatherElements", (2, 5), then=([[0, 0], [4, -2]],), axis=1)
case("GatherND", (3, 4, 2), then=([[0, 1], [2, 3], [0, 1]],))
case("Reshape", IMAGES, then=([0, -1],))
case("Squeeze", ("n", 1, 3), then=([1],))
case("Unsqueeze", M, then=([0, 2],))
case("Transpose", IMAGES, perm=(0, 2, -1, 1))
case("Expand", (3, 1), then=([2, 3, 4],))
case("Tile", M, then=([2, 3],))
case("Slice", IMAGES, then=([1, -1], [3, -100], [1, -1], [1, -2]))
case("Slice", M, then=([1], [2**62]))
case("Concat", M, ("n", "k"), ("n", 1), axis=-1)
case("Pad", M, then=([1, -1, 0, 2],))
for mode in "reflect", "edge", "wrap":
    case("Pad", M, then=([1, 2, 0, 3],), mode=mode)
case("DepthToSpace", IMAGES, blocksize=2, mode="CRD")
case("SpaceToDepth", ("n", 2, 4, 4), blocksize=2)
written("Split-0", lambda b, x: b.op("Mul", *b.add("Split", [x, [2, 1, 2]], {"axis": 1}, outputs=3)[::2]), M)
written("Split-1", lambda b, x: b.op("Split", x, [2, 3], axis=1), M)
written("Dropout-1", lambda b, x: b.add("Dropout", [x, 0.25, True], {"seed": 1}, outputs=2)[0], M)
