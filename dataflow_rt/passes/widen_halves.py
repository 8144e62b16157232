"""Runs float16 operators in float32, for a backend whose kernels have no narrower form.

Ensures: each is between casts, so every tensor is still rounded as the model says. Its weights are widened
once, by folding.
"""

from __future__ import annotations

import numpy as np

from dataflow_rt.ir.graph import Operation
from dataflow_rt.passes.fuse_epilogues import ACTIVATIONS
from dataflow_rt.passes.rewriting import Replacement, Rewriter, pattern

_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_PRODUCTS = ("FusedConv", "ConvTranspose", "FullyConnected", "MatMul", "FusedAttention", "Attention", "LSTM")
_NORMALIZATIONS = tuple(f"{kind}Normalization" for kind in ("Layer", "RMS", "Instance", "Group"))
_SUMS = ("Softmax", "LogSoftmax", "ReduceMean", "ReduceSum", "AveragePool", "GlobalAveragePool", "Resize")


@pattern(*_PRODUCTS, *_NORMALIZATIONS, *_SUMS, *ACTIVATIONS, "Erf", "Exp", "Pow", "MaxPool")
def widen_halves(graph: Rewriter, operation: Operation) -> Replacement:
    if operation.operands[0].type.dtype != _HALF or any(x.type.dtype is None for x in operation.outputs):
        return None
    inputs = [graph.op("Cast", x, to=_SINGLE) if x and x.type.dtype == _HALF else x for x in operation.inputs]
    results = graph.add_op(operation.type, *inputs, outputs=len(operation.outputs), **operation.attributes)
    return [
        new if new.type.dtype == old.type.dtype else graph.op("Cast", new, to=old.type.dtype)
        for new, old in zip(results, operation.outputs, strict=True)
    ]
