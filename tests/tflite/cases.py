"""Operators that LiteRT runs, each alone in a file."""

import numpy as np

from tests.tflite.files import Subgraph, Tensor, constant, given, op, variable

RANDOM = np.random.default_rng(0)
SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
# Each case's subgraph, and by how many steps its integers may differ.
CASES = {}


def case(label, *arguments, steps=0, **options):
    operator = op(*arguments, **options)
    name = f"{operator.kind} {label}".strip()
    assert name not in CASES
    CASES[name] = Subgraph([operator]), steps


def normal(*shape, scale=1):
    return (RANDOM.standard_normal(shape) * scale).astype(np.float32)


def floats(*shape):
    return given(normal(*shape))


def positive(*shape):
    return given(np.abs(normal(*shape)) + 0.1)


def integers(*shape, low=-9, high=10, dtype=np.int32):
    return RANDOM.integers(low, high, shape).astype(dtype)


def booleans(*shape):
    return given(normal(*shape) > 0)


def any_bytes(dtype, *shape):
    return integers(*shape, low=0, high=256, dtype=np.uint8).view(dtype)


def middle(dtype):
    return 128 if dtype == "uint8" else 0


def stored(dtype, *shape, scale=0.043, offset=-9):
    return given(any_bytes(dtype, *shape), scale, middle(dtype) + offset)


def result(dtype, scale=0.043, offset=-9):
    return Tensor(dtype, (), scale, middle(dtype) + offset)


def byte_weights(dtype, shape, axis, per_channel):
    """Weights, a bias for an input of scale 0.043, and a scale that suits their sums."""
    scale = RANDOM.uniform(0.005, 0.02, shape[axis]) if per_channel else 0.013
    if dtype == "int8":
        w = constant(integers(*shape, low=-127, high=128, dtype=np.int8), scale, 0, axis)
    else:
        w = constant(any_bytes(dtype, *shape), scale, 141)
    bias = constant(integers(shape[axis], low=-9000, high=9000), np.float32(0.043) * np.float32(scale))
    return w, bias, 0.06 * np.sqrt(np.prod(shape) / shape[axis])


def strides(height=1, width=None, **others):
    return {"strideH": height, "strideW": width or height, **others}


CONVOLUTIONS = {
    "3x3": ((2, 9, 8, 5), (19, 3, 3, 5), strides(1, fusedActivationFunction=RELU)),
    "stem": ((1, 12, 11, 3), (8, 3, 3, 3), strides(2, fusedActivationFunction=RELU6)),
    "even stem": ((2, 8, 12, 3), (6, 3, 3, 3), strides(2, fusedActivationFunction=RELU)),
    "one channel": ((1, 13, 10, 1), (70, 10, 4, 1), strides(2)),
    "pointwise": ((1, 5, 7, 24), (100, 1, 1, 24), strides()),
    "pointwise odd": ((3, 5, 7, 21), (13, 1, 1, 21), strides()),
    "pointwise narrow": ((1, 9, 9, 8), (16, 1, 1, 8), strides(fusedActivationFunction=RELU)),
    "pointwise strided": ((1, 9, 7, 16), (32, 1, 1, 16), strides(2)),
    "deep": ((1, 6, 6, 64), (48, 3, 3, 64), strides(1, 2, padding=VALID)),
    "dilated": ((1, 9, 9, 6), (4, 2, 3, 6), strides(dilationHFactor=2, dilationWFactor=3)),
}
DEPTHWISE = {
    "3x3": ((2, 9, 8, 24), (1, 3, 3, 24), strides(depthMultiplier=1, fusedActivationFunction=RELU6)),
    "strided": ((1, 12, 11, 8), (1, 3, 3, 8), strides(2, depthMultiplier=1)),
    "narrow": ((2, 5, 6, 7), (1, 3, 3, 7), strides(depthMultiplier=1)),
    "wide": ((1, 7, 7, 144), (1, 5, 5, 144), strides(2, 1, depthMultiplier=1, padding=VALID)),
    "odd": ((1, 7, 9, 67), (1, 2, 4, 67), strides(1, 3, depthMultiplier=1, fusedActivationFunction=RELU)),
    "dilated": (
        (1, 9, 9, 16),
        (1, 3, 3, 16),
        strides(depthMultiplier=1, dilationHFactor=2, dilationWFactor=2),
    ),
    "multiplier": ((1, 6, 6, 3), (1, 3, 3, 12), strides(depthMultiplier=4)),
}
for kind, options, axis, layers in (
    ("CONV_2D", "Conv2D", 0, CONVOLUTIONS),
    ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", 3, DEPTHWISE),
):
    for label, (x, w, fields) in layers.items():
        case(label, kind, [floats(*x), normal(*w), normal(w[axis])], "float32", options, **fields)
        for dtype in "int8", "uint8":
            weights, bias, scale = byte_weights(dtype, w, axis, dtype == "int8")
            y = result(dtype, 0.03 if fields.get("fusedActivationFunction") == RELU6 else scale)
            case(f"{label} {dtype}", kind, [stored(dtype, *x), weights, bias], y, options, **fields)
    x, w, fields = layers["3x3"]
    for label in ("per channel", "per tensor")[: 1 if axis else 2]:
        weights = byte_weights("int8", w, axis, label == "per channel")[0]
        case(f"hybrid {label}", kind, [floats(*x), weights, normal(w[axis])], "float32", options, **fields)
case(
    "groups", "CONV_2D", [floats(1, 5, 5, 6), normal(4, 3, 3, 3), normal(4)], "float32", "Conv2D", **strides()
)
weights, bias, scale = byte_weights("int8", (6, 3, 3, 5), 0, True)
case(
    "groups int8",
    "CONV_2D",
    [stored("int8", 1, 5, 5, 10), weights, bias],
    result("int8", scale),
    "Conv2D",
    **strides(),
)
x = given(integers(1, 5, 5, 5, low=-30000, high=30000, dtype=np.int16), 0.043)
bias = constant(np.frombuffer(bias.data, np.int32).astype(np.int64), bias.scale)
case("int16", "CONV_2D", [x, weights, bias], result("int16", scale, 0), "Conv2D", steps=1, **strides())
# Multipliers above 1, powers of two, and one so small that only a huge bias shows through it.
weights = constant(integers(5, 1, 1, 4, low=-2, high=3, dtype=np.int8), [3.7, 1, 0.5, 0.125, 2**-27])
inputs = [
    given(integers(1, 9, 9, 4, dtype=np.int8), 1),
    weights,
    constant([1, -1, 0, 3, -(2**30)], weights.scale),
]
case("extreme scales", "CONV_2D", inputs, result("int8", 1), "Conv2D", **strides())

for label, (size, fields) in {
    "same": ((8, 10), strides(2)),
    "same odd": ((7, 9), strides(2, fusedActivationFunction=RELU)),
    "valid": ((9, 6), strides(2, 1, padding=VALID)),
    "valid with spare": ((10, 11), strides(2, padding=VALID)),
}.items():
    inputs = [[1, *size, 6], normal(6, 3, 2, 3), floats(1, 4, 5, 3), normal(6)]
    case(label, "TRANSPOSE_CONV", inputs, "float32", "TransposeConv", **fields)
    weights, bias, scale = byte_weights("int8", (6, 3, 2, 3), 0, True)
    inputs = [[1, *size, 6], weights, stored("int8", 1, 4, 5, 3), bias]
    case(f"{label} int8", "TRANSPOSE_CONV", inputs, result("int8", scale), "TransposeConv", **fields)

DENSE = "FULLY_CONNECTED", "FullyConnected"
case(
    "",
    DENSE[0],
    [floats(2, 3, 4), normal(5, 12), normal(5)],
    "float32",
    DENSE[1],
    fusedActivationFunction=RELU,
)
case("kept axes", DENSE[0], [floats(2, 3, 4), normal(5, 4), None], "float32", DENSE[1], keepNumDims=True)
for dtype, per_channel in ("int8", False), ("int8", True), ("uint8", False):
    weights, bias, scale = byte_weights(dtype, (77, 130), 0, per_channel)
    case(
        f"{dtype} {per_channel=}",
        DENSE[0],
        [stored(dtype, 29, 130), weights, bias],
        result(dtype, scale),
        DENSE[1],
    )
    if dtype == "int8":
        for asymmetric in False, True:
            inputs = [floats(9, 130), weights, normal(77)]
            fields = {"asymmetricQuantizeInputs": asymmetric, "fusedActivationFunction": RELU6}
            case(f"hybrid {per_channel=} {asymmetric=}", DENSE[0], inputs, "float32", DENSE[1], **fields)
for dtype in "int8", "uint8":
    weights = constant((integers(9, 4, low=-2, high=3) + middle(dtype)).astype(dtype), 0.125, middle(dtype))
    case(
        f"ties {dtype}", DENSE[0], [stored(dtype, 40, 4, scale=1), weights, None], result(dtype, 1), DENSE[1]
    )
nibbles = Tensor("int4", (6, 8), 0.1, data=any_bytes("uint8", 24).tobytes())
case("int4", DENSE[0], [stored("int8", 3, 8), nibbles, None], result("int8", 0.1), DENSE[1])
case("", "BATCH_MATMUL", [floats(2, 1, 3, 4), floats(3, 4, 5)], "float32", "BatchMatMul")
case(
    "adjoint",
    "BATCH_MATMUL",
    [floats(2, 4, 3), floats(2, 5, 4)],
    "float32",
    "BatchMatMul",
    adjointLhs=1,
    adjointRhs=1,
)
case(
    "int8",
    "BATCH_MATMUL",
    [stored("int8", 2, 13, 9), stored("int8", 2, 9, 15)],
    result("int8", 1.1),
    "BatchMatMul",
)

for kind in "AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D":
    for label, fields in {
        "same": strides(2, filterHeight=3, filterWidth=2, fusedActivationFunction=RELU6),
        "whole": strides(padding=VALID, filterHeight=7, filterWidth=6),
    }.items():
        case(label, kind, [floats(2, 7, 6, 19)], "float32", "Pool2D", **fields)
        for dtype in ("int8", "uint8") if kind != "L2_POOL_2D" else ():
            case(f"{label} {dtype}", kind, [stored(dtype, 2, 7, 6, 83)], result(dtype), "Pool2D", **fields)

for kind, options in (
    ("RESIZE_BILINEAR", "ResizeBilinear"),
    ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
):
    for label, fields in {
        "": {},
        "corners": {"alignCorners": True},
        "half": {"halfPixelCenters": True},
    }.items():
        case(label, kind, [floats(2, 6, 7, 3), [14, 5]], "float32", options, **fields)
        case(
            f"{label} given size",
            kind,
            [floats(1, 4, 4, 2), given(np.int32([8, 6]))],
            "float32",
            options,
            **fields,
        )
        for dtype in "int8", "uint8":
            case(
                f"{label} {dtype}",
                kind,
                [stored(dtype, 2, 6, 7, 21), [14, 5]],
                result(dtype),
                options,
                **fields,
            )

case("", "SOFTMAX", [floats(3, 7)], "float32", "Softmax", beta=0.7)
case("", "LOG_SOFTMAX", [floats(3, 7)])
case("", "L2_NORMALIZATION", [given(normal(3, 7) * np.float32([[1], [0], [1e-8]]))], "float32", "L2Norm")
fields = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.6}
case(
    "",
    "LOCAL_RESPONSE_NORMALIZATION",
    [floats(1, 2, 3, 7)],
    "float32",
    "LocalResponseNormalization",
    **fields,
)

for kind in "ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "HARD_SWISH", "LOGISTIC", "NEG", "RELU", "RELU6":
    case("", kind, [given(normal(3, 5, scale=4))])
for kind in "RELU_N1_TO_1", "RELU_0_TO_1", "SIGN", "SIN", "SQUARE", "TANH", "ZEROS_LIKE":
    case("", kind, [floats(3, 5)])
for kind in "LOG", "SQRT", "RSQRT":
    case("", kind, [positive(3, 5)])
case("", "ROUND", [given(np.float32([-1.5, -0.5, 0.4, 0.5, 2.5, 2.6]))])
case("", "LEAKY_RELU", [floats(3, 5)], "float32", "LeakyRelu", alpha=0.3)
case("", "GELU", [floats(3, 5)], "float32", "Gelu")
case("tanh", "GELU", [floats(3, 5)], "float32", "Gelu", approximate=True)
case("", "PRELU", [floats(1, 3, 4, 5), normal(1, 1, 5)])
for kind in "ADD", "SUB", "MUL", "DIV":
    case(
        "",
        kind,
        [floats(2, 1, 4), floats(3, 4)],
        "float32",
        kind.title(),
        fusedActivationFunction=RELU_N1_TO_1,
    )
    case("int32", kind, [given(integers(3, 4)), integers(4, low=2)], "int32", kind.title())
for kind in "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_DIV", "FLOOR_MOD":
    case("", kind, [floats(2, 1, 4), floats(3, 4)])
for kind in "FLOOR_DIV", "FLOOR_MOD":
    case("int32", kind, [given(integers(5, 4)), [-3, -2, 2, 4]], "int32")
case("", "POW", [positive(3, 4), floats(4)])
case("", "ADD_N", [floats(3, 4), floats(3, 4), floats(3, 4)])
case("", "BITWISE_XOR", [given(integers(5)), integers(5)], "int32")
for kind in "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL":
    case("", kind, [given(integers(9, 4, low=7)), given(integers(4, low=7))], "bool")
case("int8", "LESS", [stored("int8", 9, 4), stored("int8", 4, scale=0.031)], "bool")
for kind in "LOGICAL_AND", "LOGICAL_OR":
    case("", kind, [booleans(3, 4), booleans(4)], "bool")
case("", "LOGICAL_NOT", [booleans(5)], "bool")
case("", "SELECT", [booleans(3, 3), floats(3, 3), floats(3, 3)])
case("rows", "SELECT", [given([True, False, True]), floats(3, 3), floats(3, 3)])
case("", "SELECT_V2", [booleans(3), floats(3, 3), floats(1)])
case("", "CAST", [given(normal(9, scale=5))], "int32")
case("", "RANGE", [given(np.int32(9)), np.int32(-4), np.int32(-3)], "int32")
case("", "CUMSUM", [floats(3, 4), np.int32(1)], "float32", "Cumsum", exclusive=True, reverse=True)
for kind in "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD":
    case("", kind, [floats(2, 3, 4), [-1, 0]], "float32", "Reducer")
    case("kept", kind, [floats(2, 3, 4), np.int32(1)], "float32", "Reducer", keepDims=True)
for kind in "REDUCE_ANY", "REDUCE_ALL":
    case("", kind, [booleans(9, 2), [1]], "bool", "Reducer")
case("", "ARG_MAX", [floats(3, 4, 5), [1]], "int32", "ArgMax", outputType=2)
case("", "ARG_MIN", [floats(3, 4, 5), [-1]], "int64", "ArgMin", outputType=4)
case("", "TOPK_V2", [floats(3, 9), np.int32(4)], ["float32", "int32"])
case("float16", "DEQUANTIZE", [given(normal(5).astype(np.float16))])

for dtype in "int8", "uint8":
    every = given(np.arange(256).astype(dtype).reshape(2, 128), 0.043, middle(dtype) - 9)
    other = {"int8": "uint8", "uint8": "int8"}[dtype]
    case(dtype, "DEQUANTIZE", [every])
    case(f"to {dtype}", "QUANTIZE", [given(np.arange(-700, 700, dtype=np.float32) / 8)], result(dtype, 0.5))
    case(f"from {dtype}", "QUANTIZE", [every], result(other, 0.0721, 20))
    case(f"{dtype} shifted", "QUANTIZE", [every], result(other))
    for kind in "RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH":
        case(dtype, kind, [every], result(dtype, 0.0312, -100))
    case(f"{dtype} fine", "HARD_SWISH", [stored(dtype, 999, scale=0.007)], result(dtype, 0.005))
    case(dtype, "LEAKY_RELU", [every], result(dtype, 0.03), "LeakyRelu", alpha=0.17)
    case(dtype, "LOGISTIC", [every], result(dtype, 1 / 256, -128), steps=1)
    case(dtype, "TANH", [every], result(dtype, 1 / 128, 0), steps=1)
    case(dtype, "SOFTMAX", [stored(dtype, 9, 21)], result(dtype, 1 / 256, -128), "Softmax", steps=1, beta=1)
    case(dtype, "L2_NORMALIZATION", [stored(dtype, 9, 21)], result(dtype, 1 / 128, 0), "L2Norm", steps=1)
    case(
        dtype, "PRELU", [stored(dtype, 1, 5, 5, 7), stored(dtype, 1, 1, 7, scale=0.004)], result(dtype, 0.05)
    )
    case(dtype, "MAXIMUM", [stored(dtype, 9, 7), stored(dtype, 7)], result(dtype))
    for kind in "ADD", "SUB", "MUL":
        for label, shape in {
            "": (2, 9, 7, 37),
            "channels": (2, 1, 1, 37),
            "scalar": (),
            "pixels": (9, 7, 1),
        }.items():
            inputs = [stored(dtype, 2, 9, 7, 37), stored(dtype, *shape, scale=0.0291, offset=12)]
            fields = {"fusedActivationFunction": RELU if label == "channels" else 0}
            case(f"{dtype} {label}", kind, inputs, result(dtype, 0.0613), kind.title(), **fields)
    case(dtype, "MEAN", [stored(dtype, 2, 7, 7, 83), [1, 2]], result(dtype, 0.011), "Reducer", keepDims=True)
    case(f"{dtype} apart", "MEAN", [stored(dtype, 5, 7, 6), [0, 2]], result(dtype), "Reducer")
    case(dtype, "SUM", [stored(dtype, 50, 7), [1]], result(dtype, 0.2), "Reducer")
    case(dtype, "REDUCE_MAX", [stored(dtype, 5, 7), [1]], result(dtype), "Reducer")
    case(dtype, "ARG_MAX", [stored(dtype, 90, 21), [1]], "int64", "ArgMax", outputType=4)
    case(f"{dtype} long", "ARG_MAX", [stored(dtype, 9, 1001), [1]], "int32", "ArgMax", outputType=2)
    case(dtype, "PAD", [stored(dtype, 2, 3), [[1, 0], [2, 1]]], result(dtype))
    case(dtype, "SPACE_TO_BATCH_ND", [stored(dtype, 1, 3, 4, 2), [2, 2], [[1, 0], [0, 2]]], result(dtype))
case(
    "uint8",
    "CONCATENATION",
    [stored("uint8", 9, 30), stored("uint8", 9, 20, scale=0.07, offset=5)],
    result("uint8"),
    "Concatenation",
    axis=1,
)

case("", "CONCATENATION", [floats(2, 3), floats(2, 1)], "float32", "Concatenation", axis=-1)
case("", "RESHAPE", [floats(2, 3, 4), [4, -1]])
case("leading 1", "RESHAPE", [floats(1, 3, 4), [1, -1, 2]])
case("by option", "RESHAPE", [floats(2, 3, 4)], "float32", "Reshape", newShape=[6, 4])
case("given", "RESHAPE", [floats(2, 3, 4), given(np.int32([3, 8]))])
case("", "SQUEEZE", [floats(1, 3, 1)], "float32", "Squeeze")
case("one axis", "SQUEEZE", [floats(1, 3, 1)], "float32", "Squeeze", squeezeDims=[-1])
case("", "EXPAND_DIMS", [floats(2, 3), np.int32(-1)])
case("", "TRANSPOSE", [floats(2, 3, 4), [2, 0, 1]])
case("", "SHAPE", [floats(2, 3)], "int32", "Shape", outType=2)
case("", "RANK", [floats(2, 3)], "int32")
case("", "BROADCAST_TO", [floats(3, 1), [2, 3, 4]])
case("", "BROADCAST_ARGS", [given(np.int32([3, 1])), [2, 1, 4]], "int32")
case("", "FILL", [given(np.int32([2, 3])), np.float32(1.5)])
case("", "TILE", [floats(2, 3), [2, 3]])
for axis in -1, 0:
    inputs = [given(np.int32([[0, 2], [-1, 7]])), np.int32(3), np.float32(5), np.float32(-1)]
    case(f"axis {axis}", "ONE_HOT", inputs, "float32", "OneHot", axis=axis)
case("", "PACK", [floats(2, 3), floats(2, 3)], "float32", "Pack", axis=-1, valuesCount=2)
case("", "UNPACK", [floats(2, 3)], ["float32"] * 3, "Unpack", axis=1, num=3)
case("", "SPLIT", [np.int32(1), floats(2, 6)], ["float32"] * 3, "Split", numSplits=3)
case("", "SPLIT_V", [floats(2, 6), [1, -1, 2], np.int32(1)], ["float32"] * 3, "SplitV", numSplits=3)
case("", "SLICE", [floats(1, 4, 5), [0, 1, 2], [1, -1, 2]])
case("given", "SLICE", [floats(4, 5), given(np.int32([1, 2])), given(np.int32([-1, 2]))])
for label, (begin, end, step, fields) in {
    "": ([0, 1, -4], [1, 9, -1], [1, 2, 1], {}),
    "backwards": ([0, 0, 3], [0, 0, 0], [1, -1, -2], {"beginMask": 3, "endMask": 3}),
    "shrunk": ([0, -1, 2], [0, 0, 3], [1, 1, 1], {"shrinkAxisMask": 6, "endMask": 1}),
    "ellipsis": ([0, 0, 1], [0, 0, 3], [1, 1, 1], {"ellipsisMask": 1, "newAxisMask": 2}),
    "short": ([0, 1], [1, 3], [1, 1], {}),
    "offset": ([0, 1, 2], [1, 2, 2], [1, 1, 1], {"offset": True}),
}.items():
    case(label, "STRIDED_SLICE", [floats(1, 4, 5), begin, end, step], "float32", "StridedSlice", **fields)
inputs = [floats(4, 5), given(np.int32([2, 1])), given(np.int32([3, 4])), [1, 1]]
case("given", "STRIDED_SLICE", inputs, "float32", "StridedSlice", shrinkAxisMask=1)
case("", "REVERSE_V2", [floats(2, 3, 4), [1]])
case("", "GATHER", [floats(2, 5, 3), given(np.int32([[4, 0], [1, 1]]))], "float32", "Gather", axis=1)
case(
    "batched",
    "GATHER",
    [floats(2, 3, 5, 2), given(integers(2, 4, low=0, high=5))],
    "float32",
    "Gather",
    axis=2,
    batchDims=1,
)
case("", "GATHER_ND", [floats(3, 4, 2), given(np.int32([[2, 3], [0, 1]]))])
case("", "EMBEDDING_LOOKUP", [given(np.int32([2, 0])), normal(3, 4)])
case("hybrid", "EMBEDDING_LOOKUP", [given(np.int32([2, 0])), byte_weights("int8", (3, 4), 0, True)[0]])
case("", "SCATTER_ND", [given(np.int32([[1], [3], [1]])), floats(3, 2), [5, 2]])
case("", "WHERE", [booleans(3, 4)], "int64")
case("", "DYNAMIC_UPDATE_SLICE", [floats(4, 5), floats(2, 2), given(np.int32([3, 1]))])
case("", "PAD", [floats(1, 2, 3), [[0, 0], [1, 0], [2, 1]]])
case("", "PADV2", [floats(2, 3), [[1, 0], [2, 1]], np.float32([7])])
for mode in 0, 1:
    case(f"mode {mode}", "MIRROR_PAD", [floats(3, 4), [[0, 2], [2, 1]]], "float32", "MirrorPad", mode=mode)
case("", "DEPTH_TO_SPACE", [floats(1, 2, 3, 8)], "float32", "DepthToSpace", blockSize=2)
case("", "SPACE_TO_DEPTH", [floats(1, 4, 6, 3)], "float32", "SpaceToDepth", blockSize=2)
case("", "SPACE_TO_BATCH_ND", [floats(2, 3, 4, 2), [2, 3], [[1, 0], [0, 2]]])
case("", "BATCH_TO_SPACE_ND", [floats(12, 2, 2, 2), [2, 3], [[1, 0], [0, 2]]])


def lstm_inputs(x, batch, coupled=False, peepholes=False, width=None, norms=False, hybrid=False):
    cells, depth = 21, x.shape[-1]

    def matrix(*shape):
        return byte_weights("int8", shape, 0, False)[0] if hybrid else normal(*shape, scale=0.4)

    def gates(make, *shape):
        return [None if coupled else make(*shape), make(*shape), make(*shape), make(*shape)]

    peeps = [None if coupled else normal(cells), normal(cells), normal(cells)] if peepholes else [None] * 3
    projection = [matrix(width, cells), normal(width)] if width else [None] * 2
    weights = [
        *gates(matrix, cells, depth),
        *gates(matrix, cells, width or cells),
        *peeps,
        *gates(normal, cells),
    ]
    states = variable((batch, width or cells)), variable((batch, cells))
    return [x, *weights, *projection, *states, *(gates(normal, cells) if norms else [None] * 4)]


SEQUENCE = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
for label, (form, fields) in {
    "": ({}, {"cellClip": 0.8}),
    "coupled": ({"coupled": True, "peepholes": True}, {}),
    "projected": ({"peepholes": True, "width": 5}, {"projClip": 1.5}),
    "normalised": ({"norms": True, "peepholes": True}, {}),
    "hybrid": ({"hybrid": True, "width": 5}, {"asymmetricQuantizeInputs": True}),
}.items():
    inputs = lstm_inputs(floats(2, 5, 3), 2, **form)
    case(label, SEQUENCE[0], inputs, "float32", SEQUENCE[1], fusedActivationFunction=TANH, **fields)
inputs = lstm_inputs(floats(5, 2, 3), 2)
case("time major", SEQUENCE[0], inputs, "float32", SEQUENCE[1], fusedActivationFunction=RELU6, timeMajor=True)
case("", "LSTM", lstm_inputs(floats(2, 3), 2), "float32", "LSTM", fusedActivationFunction=TANH)

anchors = np.abs(normal(60, 4, scale=0.2)) + np.float32([0.2, 0.2, 0.3, 0.3])
for label, fields in {
    "": {},
    "regular": {"use_regular_nms": True, "detections_per_class": 4},
    "few": {"use_regular_nms": True, "nms_score_threshold": 2.2},
}.items():
    fields = {
        "max_detections": 9,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "nms_score_threshold": 0.3,
    } | fields
    fields |= {"nms_iou_threshold": 0.5, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    case(
        label,
        "TFLite_Detection_PostProcess",
        [floats(1, 60, 4), floats(1, 60, 4), anchors],
        ["float32"] * 4,
        **fields,
    )
