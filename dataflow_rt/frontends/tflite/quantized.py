"""Between a tensor's stored integers and the real numbers that they stand for."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dataflow_rt.frontends.tflite.node import Node
from dataflow_rt.frontends.tflite.schema import FileTensor
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.fixed_point import Rounding, Storage, round_away
from dataflow_rt.ops.fused import Activation
from dataflow_rt.ops.integer_arithmetic import is_byte


def in_bytes(*tensors: FileTensor) -> bool:
    return all(x.quantization is not None and is_byte(x.dtype) for x in tensors)


def zero_points(tensor: FileTensor) -> np.ndarray:
    """In the tensor's own type."""
    assert tensor.quantization is not None
    given = tensor.quantization.zero_point
    if (given.astype(tensor.dtype) != given).any():
        raise ValueError(f"the zero point of {tensor.name!r} does not fit {tensor.dtype}")
    return given.astype(tensor.dtype)


def scale_of(tensor: FileTensor) -> float:
    if tensor.quantization is None or tensor.quantization.axis is not None:
        raise ValueError(f"{tensor.name!r} must have one scale and zero point")
    return float(tensor.quantization.scale)


def zero_of(tensor: FileTensor) -> int:
    scale_of(tensor)
    return int(zero_points(tensor))


def channel_scales(tensor: FileTensor, axis: int) -> np.ndarray:
    """The scale of weights, or one for each output channel."""
    assert tensor.quantization is not None
    if tensor.quantization.axis not in (None, axis):
        raise ValueError(f"the scales of {tensor.name!r} must be along axis {axis}")
    return tensor.quantization.scale


def ratio(*factors: float, over: float) -> float:
    """A multiplier that TFLite works out in float32."""
    return float(np.prod(np.array(factors, np.float32)) / np.float32(over))


def storage_of(tensor: FileTensor, rounding: Rounding, activation: Activation | None = None) -> Storage:
    storage = Storage.whole_range(tensor.dtype, zero_of(tensor), rounding)
    if activation is None:
        return storage
    if activation.operator not in ("Relu", "Clip"):
        raise ValueError(f"a quantised operator cannot have a fused {activation.operator}")
    limits = np.array(activation.parameters or (0, np.inf), np.float32) / np.float32(scale_of(tensor))
    low, high = storage.store(np, round_away(np, limits.clip(-(2**31), 2**31))).tolist()
    return replace(storage, low=low, high=high)


def dequantized(node: Node, x: Operand, tensor: FileTensor) -> Operand:
    if tensor.quantization is None:
        return x
    # A bias often repeats its weights' axis, although it has only one.
    axis = 0 if len(tensor.shape) == 1 else tensor.quantization.axis or 0
    if tensor.dtype.itemsize > 4:
        return node.op("Mul", node.cast(x, np.float32), tensor.quantization.scale)
    return node.op("DequantizeLinear", x, tensor.quantization.scale, zero_points(tensor), axis=axis)


def quantized(node: Node, x: Operand, tensor: FileTensor) -> Operand:
    if tensor.quantization is None or x.type.dtype != np.float32:
        return x
    return node.op("Quantize", x, scale=scale_of(tensor), storage=storage_of(tensor, "away"))
