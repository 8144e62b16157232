"""LSTM, for one step or a sequence. Its states are variable tensors."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.frontends.tflite.node import Node, Translated, translates
from dataflow_rt.frontends.tflite.quantized import channel_scales, dequantized, in_bytes, quantized
from dataflow_rt.frontends.tflite.translations.integer_layers import hybrid_product
from dataflow_rt.ir.graph import Operand

# The inputs of each kind, for the input, forget, cell and output gates.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _NORMS = range(1, 5), range(5, 9), range(12, 16), range(20, 24)
_PEEPHOLES = (9, 10, None, 11)
_PROJECTION, _PROJECTION_BIAS, _STATES = 16, 17, (18, 19)


def _present(node: Node, index: int | None) -> bool:
    return index is not None and node.input(index) is not None and 0 not in node.tensor(index).shape


def _real(node: Node, index: int) -> Operand | None:
    return dequantized(node, node.inputs[index], node.tensor(index)) if _present(node, index) else None


def _gates(node: Node, indices: range | tuple[int | None, ...]) -> Operand | None:
    """The gates' parameters, joined. A gate that has none, as the input gate may, gets zeros."""
    parts = [None if index is None else _real(node, index) for index in indices]
    if parts[1] is None:
        return None
    zeros = np.zeros(parts[1].type.shape, np.float32)
    return node.op("Concat", *(part or zeros for part in parts), axis=0)


def _projected(node: Node, x: Operand, hybrid: bool) -> Operand:
    if not hybrid:
        return node.op("MatMul", x, node.op("Transpose", _gates(node, _INPUT_WEIGHTS)))
    indices = [index if _present(node, index) else _INPUT_WEIGHTS[1] for index in _INPUT_WEIGHTS]
    w = node.op("Concat", *(node.inputs[index] for index in indices), axis=0)
    scales = [np.resize(channel_scales(tensor, 0), tensor.shape[0]) for tensor in map(node.tensor, indices)]
    return hybrid_product(node, x, node.op("Transpose", w), np.concatenate(scales))


@translates("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", stored=True)
def lstm(node: Node) -> Translated:
    if node.option("kernelType"):
        raise ValueError("only the full kernel is supported")
    x = dequantized(node, node.inputs[0], node.tensor(0))
    one_step, time_major = x.type.rank == 2, node.option("timeMajor", node.kind == "LSTM")
    x = node.op("Unsqueeze", x, [1]) if one_step else node.transpose(x, (1, 0, 2)) if time_major else x
    hybrid = node.tensor(0).quantization is None and in_bytes(node.tensor(_INPUT_WEIGHTS[1]))
    # A state that nothing has set is zero, for a batch of any size.
    states = [None if _is_fresh(node, index) else _real(node, index) for index in _STATES]
    peepholes, norms = (
        each and node.op("Reshape", each, [4, -1])
        for each in (_gates(node, _PEEPHOLES), _gates(node, _NORMS))
    )
    projection = _real(node, _PROJECTION)
    y, *finals = node.ops(
        "LSTMCells",
        3,
        _projected(node, x, hybrid),
        node.op("Transpose", _gates(node, _RECURRENT_WEIGHTS)),
        _gates(node, _BIASES),
        *states,
        peepholes,
        norms,
        projection and node.op("Transpose", projection),
        _real(node, _PROJECTION_BIAS),
        activation=node.activation,
        coupled=not _present(node, _INPUT_WEIGHTS[0]),
        cell_clip=node.option("cellClip") or math.inf,
        projection_clip=node.option("projClip") or math.inf,
        symmetric=not node.option("asymmetricQuantizeInputs") if hybrid else None,
    )
    for tensor, state in zip(map(node.tensor, _STATES), finals, strict=True):
        if tensor.is_variable:
            node.scope.variables[tensor] = quantized(node, state, tensor)
    y = node.op("Squeeze", y, [1]) if one_step else node.transpose(y, (1, 0, 2)) if time_major else y
    return quantized(node, y, node.result)


def _is_fresh(node: Node, index: int) -> bool:
    return node.tensor(index).data is None and node.inputs[index].is_constant
