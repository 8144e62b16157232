"""The layers of quantised and hybrid models, in integer arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow_rt.frontends.tflite.node import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Node,
    Translated,
    translates,
)
from dataflow_rt.frontends.tflite.quantized import (
    channel_scales,
    in_bytes,
    scale_of,
    storage_of,
    zero_points,
)
from dataflow_rt.frontends.tflite.schema import FileTensor
from dataflow_rt.frontends.tflite.translations.layers import (
    convolution_operands,
    dense_operands,
    pool_window,
    transformation,
    transposed_margins,
    window,
)
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.fixed_point import Rounding


def _integer_product(
    node: Node,
    operator: str,
    operands: tuple[Operand, Operand, Operand | None],
    source: FileTensor,
    axis: int,
    rounding: Rounding,
    **attributes: Any,
) -> Operand:
    """`source` is the input's tensor, and `axis` that of the output channels in the file's weights."""
    (x, w, bias), weights = operands, node.tensor(1)
    scales = channel_scales(weights, axis)
    multipliers = np.asarray(scale_of(source) * scales.astype(np.float64) / scale_of(node.result))
    zeros = zero_points(source), zero_points(weights)
    storage = storage_of(node.result, rounding, node.activation)
    return node.op(operator, x, w, *zeros, bias or np.int32(0), multipliers, storage=storage, **attributes)


def _is_hybrid(node: Node) -> bool:
    return node.tensor(0).kind == "FLOAT32" and in_bytes(node.tensor(1))


def _hybrid_weights(node: Node, w: Operand) -> Operand:
    """The oldest hybrid models keep signed weights in a uint8 tensor."""
    return node.op("BitCast", w, to=np.dtype(np.int8)) if w.type.dtype == np.uint8 else w


@translates("CONV_2D", "DEPTHWISE_CONV_2D", stored=True)
def convolution(node: Node) -> Translated:
    axis = 0 if node.kind == "CONV_2D" else 3
    if _is_hybrid(node):
        return node.transpose(node.activated(_hybrid_convolution(node, axis)), TO_CHANNELS_LAST)
    if not in_bytes(node.tensor(0), node.tensor(1), node.result):
        return None
    x, w, conv = convolution_operands(node)
    y = _integer_product(
        node, "QuantizedConv", (x, w, node.input(2)), node.tensor(0), axis, "twice", conv=conv
    )
    return node.transpose(y, TO_CHANNELS_LAST)


def _hybrid_convolution(node: Node, axis: int) -> Operand:
    """Each image is quantised by its own range: symmetrically, unless each filter has its own scale."""
    _, w, conv = convolution_operands(node)
    images, w, scales = node.inputs[0], _hybrid_weights(node, w), channel_scales(node.tensor(1), axis)
    symmetric = node.kind == "CONV_2D" and scales.size == 1
    stored, scale, zero = node.ops("QuantizeRows", 3, node.op("Flatten", images), symmetric=symmetric)
    x = node.transpose(node.op("Reshape", stored, node.op("Shape", images)), TO_CHANNELS_FIRST)
    sums = node.cast(node.op("ConvInteger", x, w, **conv), np.float32)
    if not symmetric:
        # The zero point meets only the taps that fall inside the image.
        ones = node.op("Expand", np.ones((1, 1, 1, 1), np.float32), node.op("Shape", x, start=2))
        inside = node.op(
            "Conv", ones, node.op("ReduceSum", node.cast(w, np.float32), [1]), **conv | {"group": 1}
        )
        zero = node.op("Unsqueeze", node.cast(zero, np.float32), [2, 3])
        sums = node.op("Sub", sums, node.op("Mul", zero, inside))
    y = node.op("Mul", node.op("Mul", sums, scales.reshape(-1, 1, 1)), node.op("Unsqueeze", scale, [2, 3]))
    return node.op("Add", y, node.op("Unsqueeze", node.inputs[2], [1, 2])) if node.input(2) else y


@translates("TRANSPOSE_CONV", stored=True)
def transposed_convolution(node: Node) -> Translated:
    """The plain convolution, by the mirrored kernel, of the input with gaps between its pixels."""
    size, w, x = node.inputs[:3]
    source = node.tensor(2)
    if not in_bytes(source, node.tensor(1), node.result):
        return None
    strides, taps, fill = np.array(window(node)["strides"]), np.array(w.type.shape[1:3]), zero_points(source)
    before, after = transposed_margins(node, x, w, size.type.dims())
    batch, height, width, channels = x.type.shape
    gaps = node.op("Pad", node.op("Unsqueeze", x, [2, 4]), [0, 0, *(strides - 1)], fill, [2, 4])
    x = node.reshape(gaps, (batch, height * int(strides[0]), width * int(strides[1]), channels))
    x = node.op("Pad", x, [*(taps - 1 - before), *(taps - strides - after)], fill, [1, 2])
    w = node.op("Slice", w, [-1, -1], [-(2**31), -(2**31)], [1, 2], [-1, -1])
    operands = node.transpose(x, TO_CHANNELS_FIRST), node.transpose(w, TO_CHANNELS_FIRST), node.input(3)
    conv = {
        "auto_pad": "VALID",
        "group": 1,
        **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides")),
    }
    y = _integer_product(node, "QuantizedConv", operands, source, 0, "twice", conv=conv)
    return node.transpose(y, TO_CHANNELS_LAST)


def hybrid_product(node: Node, x: Operand, w: Operand, scales: np.ndarray) -> Operand:
    symmetric = not node.option("asymmetricQuantizeInputs")
    stored, scale, zero = node.ops("QuantizeRows", 3, x, symmetric=symmetric)
    return node.op("ScaledMatMul", stored, w, zero, np.int8(0), scale, scales, np.float32(0))


@translates("FULLY_CONNECTED", "BATCH_MATMUL", stored=True)
def dense(node: Node) -> Translated:
    if _is_hybrid(node) and node.inputs[1].type.rank == 2:
        x, w = dense_operands(node)
        y = hybrid_product(node, x, _hybrid_weights(node, w), channel_scales(node.tensor(1), 0))
        return node.activated(node.op("Add", y, node.inputs[2]) if node.input(2) else y)
    if not in_bytes(node.tensor(0), node.tensor(1), node.result):
        return None
    rounding: Rounding = "away" if node.kind == "FULLY_CONNECTED" else "twice"
    operands = (*dense_operands(node), node.input(2))
    return _integer_product(node, "QuantizedMatMul", operands, node.tensor(0), 0, rounding)


@translates("AVERAGE_POOL_2D", "MAX_POOL_2D", stored=True)
def pool(node: Node) -> Translated:
    if not in_bytes(node.tensor(0), node.result):
        return None
    x, attributes = node.transpose(node.inputs[0], TO_CHANNELS_FIRST), pool_window(node)
    if node.kind == "MAX_POOL_2D":
        y = node.op("MaxPool", x, **attributes)
    else:
        y = node.op("QuantizedAveragePool", x, pool=attributes)
    if node.activation:
        storage = storage_of(node.result, "away", node.activation)
        y = node.op("Clip", y, storage.low, storage.high)
    return node.transpose(y, TO_CHANNELS_LAST)


@translates("RESIZE_BILINEAR", stored=True)
def resize_bilinear(node: Node) -> Translated:
    if not in_bytes(node.tensor(0), node.result) or node.inputs[1].type.value is None:
        return None
    return node.op("QuantizedResize", node.inputs[0], size=node.ints(1), transformation=transformation(node))
