"""Convolutions, products, pooling, resizing and normalisation on real numbers."""

from __future__ import annotations

import struct
from dataclasses import replace
from typing import Any

import numpy as np

from dataflow_rt.frontends.tflite.node import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Node,
    Translated,
    translates,
)
from dataflow_rt.frontends.tflite.schema import read_flexbuffer
from dataflow_rt.ir.dims import Dim
from dataflow_rt.ir.graph import Operand

_LEAST_NORM = 1e-6
_MOST_PIXELS = 1 << 20


def window(node: Node) -> dict[str, Any]:
    return {
        "auto_pad": ("SAME_UPPER", "VALID")[node.option("padding")],
        "strides": (node.option("strideH"), node.option("strideW")),
    }


def convolution_operands(node: Node) -> tuple[Operand, Operand, dict[str, Any]]:
    """The input and the weights with their channels first, and Conv's attributes."""
    x, w = node.transpose(node.inputs[0], TO_CHANNELS_FIRST), node.inputs[1]
    w = node.transpose(w, TO_CHANNELS_FIRST if node.kind == "CONV_2D" else (3, 0, 1, 2))
    dilations = (node.option("dilationHFactor", 1), node.option("dilationWFactor", 1))
    group = node.tensor(0).shape[3] // int(w.type.shape[1])
    return x, w, {**window(node), "dilations": dilations, "group": group, "kernel_shape": None, "pads": None}


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def convolution(node: Node) -> Translated:
    x, w, attributes = convolution_operands(node)
    return node.transpose(
        node.activated(node.op("Conv", x, w, node.input(2), **attributes)), TO_CHANNELS_LAST
    )


def transposed_margins(node: Node, x: Operand, w: Operand, size: list[Dim]) -> tuple[list[int], list[int]]:
    """What to cut from before and after the whole transposed convolution. After, it may be negative."""
    before, after = [], []
    for axis, stride in enumerate(window(node)["strides"], 1):
        taps = w.type.shape[axis]
        count = (size[axis] + stride - (taps if node.option("padding") else 1)) // stride
        before.append(max(int((count - 1) * stride + taps - size[axis]), 0) // 2)
        after.append(int((x.type.shape[axis] - 1) * stride + taps - size[axis]) - before[-1])
    return before, after


def _transposed_convolution(node: Node, x: Operand, w: Operand, bias: Operand, size: list[Dim]) -> Operand:
    before, after = transposed_margins(node, x, w, size)
    y = node.op(
        "ConvTranspose",
        node.transpose(x, TO_CHANNELS_FIRST),
        node.transpose(w, (3, 0, 1, 2)),
        bias,
        strides=window(node)["strides"],
        pads=(*before, *(max(cut, 0) for cut in after)),
        output_padding=tuple(max(-cut, 0) for cut in after),
    )
    return node.transpose(node.activated(y), TO_CHANNELS_LAST)


@translates("TRANSPOSE_CONV")
def transposed_convolution(node: Node) -> Translated:
    size, w, x = node.inputs[:3]
    return _transposed_convolution(node, x, w, node.input(3), size.type.dims())


@translates("Convolution2DTransposeBias")
def mediapipe_transposed_convolution(node: Node) -> Translated:
    # Its options are a C structure, in which SAME is 1 and VALID is 2.
    padding, width, height = struct.unpack("<3i", node.option("custom")[:12].ljust(12, b"\0"))
    options = {"padding": int(padding != 1), "strideW": width, "strideH": height}
    x, w, bias = node.inputs
    size = list(x.type.shape)
    for axis, stride in enumerate((height, width), 1):
        size[axis] = stride * size[axis] + (padding != 1) * (w.type.shape[axis] - stride)
    node = replace(node, operator=replace(node.operator, options=options))
    return _transposed_convolution(node, x, w, bias, size)


def dense_operands(node: Node) -> tuple[Operand, Operand]:
    """The two sides of a matrix product, as MatMul takes them."""
    x, w = node.inputs[:2]
    if node.kind != "FULLY_CONNECTED":
        flags: tuple[Any, ...] = node.option("adjointLhs"), node.option("adjointRhs")
        if custom := node.option("custom", None):
            flags = tuple(map(read_flexbuffer(custom).get, ("adj_x", "adj_y")))
        x, w = (
            node.transpose(side, (*range(side.type.rank - 2), -1, -2)) if flag else side
            for side, flag in zip((x, w), flags, strict=True)
        )
        return x, w
    units, depth = w.type.shape
    if node.option("weightsFormat") == 127:  # Circle's blocks of 16 rows by 1 column.
        w = node.reshape(node.transpose(node.reshape(w, (-1, depth, 16)), (0, 2, 1)), (units, depth))
    elif node.option("weightsFormat"):
        raise ValueError("shuffled int8 weights are not supported")
    if not node.option("keepNumDims"):
        x = node.op("Reshape", x, [-1, int(depth)])
    return x, node.transpose(w, (1, 0))


@translates("FULLY_CONNECTED", "BATCH_MATMUL", "BatchMatMulV2")
def dense(node: Node) -> Translated:
    y = node.op("MatMul", *dense_operands(node))
    return node.activated(node.op("Add", y, node.inputs[2]) if node.input(2) else y)


@translates("Einsum")
def einsum(node: Node) -> Translated:
    return node.op("Einsum", *node.inputs, equation=read_flexbuffer(node.option("custom"))["equation"])


def pool_window(node: Node) -> dict[str, Any]:
    return {**window(node), "kernel_shape": (node.option("filterHeight"), node.option("filterWidth"))}


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(node: Node) -> Translated:
    x, attributes = node.transpose(node.inputs[0], TO_CHANNELS_FIRST), pool_window(node)
    if node.kind == "L2_POOL_2D":
        y = node.op("Sqrt", node.op("AveragePool", node.op("Mul", x, x), **attributes))
    else:
        y = node.op("MaxPool" if node.kind == "MAX_POOL_2D" else "AveragePool", x, **attributes)
    return node.transpose(node.activated(y), TO_CHANNELS_LAST)


def transformation(node: Node) -> str:
    if node.option("alignCorners"):
        return "align_corners"
    return "half_pixel" if node.option("halfPixelCenters") else "asymmetric"


def _resize(node: Node, **attributes: Any) -> Operand:
    x, size = node.inputs
    return node.op("Resize", x, None, None, node.cast(size, np.int64), axes=(1, 2), **attributes)


@translates("RESIZE_BILINEAR")
def resize_bilinear(node: Node) -> Translated:
    return _resize(node, mode="linear", coordinate_transformation_mode=transformation(node))


@translates("RESIZE_NEAREST_NEIGHBOR", stored=True)
def resize_nearest(node: Node) -> Translated:
    x, size = node.inputs
    corners, half = bool(node.option("alignCorners")), bool(node.option("halfPixelCenters"))
    if size.type.value is None or not all(isinstance(dim, int) for dim in x.type.shape[1:3]):
        mode = "tf_half_pixel_for_nn" if half and not corners else transformation(node)
        rounding = "round_prefer_ceil" if corners else "floor"
        return _resize(node, coordinate_transformation_mode=mode, nearest_mode=rounding)
    # Resize divides where TFLite multiplies, and so can fall on the other side of a whole number.
    for axis, new in enumerate(node.ints(1), 1):
        old, ends = x.type.shape[axis], corners and new > 1
        if not 0 < new <= _MOST_PIXELS:
            raise ValueError(f"it cannot resize an axis to {new}")
        step = np.float32(old - ends) / np.float32(new - ends)
        positions = (np.arange(new, dtype=np.float32) + np.float32(half / 2)) * step
        x = node.op("Gather", x, np.minimum(positions + corners / 2, old - 1).astype(np.int64), axis=axis)
    return x


@translates("SOFTMAX")
def softmax(node: Node) -> Translated:
    return node.op("Softmax", node.op("Mul", node.inputs[0], node.option("beta", 1.0)))


@translates("L2_NORMALIZATION")
def l2_normalization(node: Node) -> Translated:
    norm = node.op("Max", node.op("ReduceL2", node.inputs[0], [-1]), _LEAST_NORM)
    return node.activated(node.op("Div", node.inputs[0], norm))


@translates("LOCAL_RESPONSE_NORMALIZATION")
def local_response(node: Node) -> Translated:
    size = 2 * node.option("radius") + 1
    x = node.transpose(node.inputs[0], TO_CHANNELS_FIRST)
    numbers = {"alpha": node.option("alpha") * size, "beta": node.option("beta"), "bias": node.option("bias")}
    return node.transpose(node.op("LRN", x, size=size, **numbers), TO_CHANNELS_LAST)


@translates("INSTANCE_NORM")
def instance_norm(node: Node) -> Translated:
    x, scale, bias = node.inputs
    scale, bias = (node.op("Expand", node.op("Reshape", p, [-1]), [x.type.shape[-1]]) for p in (scale, bias))
    x = node.transpose(x, TO_CHANNELS_FIRST)
    y = node.op("InstanceNormalization", x, scale, bias, epsilon=node.option("epsilon"))
    return node.transpose(node.activated(y), TO_CHANNELS_LAST)


@translates("RMS_NORM")
def rms_norm(node: Node) -> Translated:
    return node.op("RMSNormalization", *node.inputs[:2], epsilon=node.option("epsilon"))


@translates("FusedBatchNormV3")
def fused_batch_norm(node: Node) -> Translated:
    options = read_flexbuffer(node.option("custom"))
    x, scale, bias = node.inputs[:3]
    channels_last = options.get("data_format", "NHWC") == "NHWC"
    x = node.transpose(x, TO_CHANNELS_FIRST) if channels_last else x
    statistics = node.inputs[3:5]
    if options.get("is_training", True):
        mean = node.op("ReduceMean", x, [0, 2, 3])
        variance = node.op("ReduceMean", node.op("Pow", node.op("Sub", x, mean), 2), [0, 2, 3])
        statistics = tuple(node.op("Reshape", each, [-1]) for each in (mean, variance))
    y = node.op("BatchNormalization", x, scale, bias, *statistics, epsilon=options.get("epsilon", 1e-4))
    return node.transpose(y, TO_CHANNELS_LAST) if channels_last else y


@translates("ROPE")
def rotary_embedding(node: Node) -> Translated:
    if node.option("mode"):
        raise ValueError("only the GPT-NeoX mode is supported")
    x, sin, cos = node.inputs
    first, second = node.ops("Split", 2, x, axis=-1, num_outputs=2)
    turned = node.op("Concat", node.op("Neg", second), first, axis=-1)
    return node.op("Add", node.op("Mul", x, cos), node.op("Mul", turned, sin))
