"""Which operations run on the GPU. All others are placed on the CPU, as is any operator not listed here."""

from __future__ import annotations

from dataflow_rt.backends.cuda.expressions import C_TYPES
from dataflow_rt.ir.graph import Operation
from dataflow_rt.ops.elements import is_float
from dataflow_rt.ops.registry import find_operator

# Operators without a kernel of ours whose shared implementation is tested on CuPy.
ON_CUPY = frozenset(
    """
    AffineGrid ArgMax ArgMin Attention AveragePool BatchNormalization CastLike Col2Im Compress Concat
    ConstantOfShape Conv ConvInteger ConvTranspose CumProd CumSum DFT DeformConv DepthToSpace DequantizeLinear
    Det Dimensions DynamicQuantizeLinear Einsum EyeLike FullyConnected FusedAttention FusedConv GRU Gather
    GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNormalization
    Hardmax If InstanceNormalization LRN LSTM LayerNormalization LogSoftmax Loop LpNormalization LpPool MatMul
    MatMulInteger MaxPool MaxUnpool MeanVarianceNormalization NegativeLogLikelihoodLoss NonZero OneHot Pad
    QuantizeLinear RMSNormalization RNN Range ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Resize ReverseSequence RoiAlign RotaryEmbedding
    STFT Scan ScatterElements ScatterND Shape Size Softmax SoftmaxCrossEntropyLoss SpaceToDepth TensorScatter
    Tile TopK Trilu
    AveragePoolGradient ConvInputGradient ConvWeightGradient GatherGradient MaxPoolGradient SumToShape
    """.split()  # noqa: SIM905
)

# CuPy multiplies stacks of integer matrices as floats, which rounds.
_ONLY_FLOATS = ("MatMul", "Gemm", "Einsum")

# The inputs of shared implementations that hold axes, sizes or counts.
_PARAMETERS = {
    "ConstantOfShape": (0,),
    "CumProd": (1,),
    "CumSum": (1,),
    **dict.fromkeys(("AveragePoolGradient", "SumToShape"), (1,)),
    **dict.fromkeys(("ConvInputGradient", "ConvWeightGradient", "GatherGradient"), (2,)),
    "Pad": (1, 3),
    "Tile": (1,),
    "TopK": (1,),
}


def is_supported(operation: Operation) -> bool:
    operator = find_operator(operation.type)
    dtypes = [x.type.dtype for x in (*operation.operands, *operation.outputs)]
    if operation.type in _ONLY_FLOATS and not all(dtype is not None and is_float(dtype) for dtype in dtypes):
        return False
    # CuPy combines updates by atomics, which lack small types, drop NaN and add in no fixed order.
    if operation.type.startswith("Scatter") and operation.attributes.get("reduction", "none") != "none":
        return False
    return (
        (operator.view or operator.elementwise or operation.type in ON_CUPY)
        and operator.compute.__module__.startswith("dataflow_rt.")
        and all(dtype in C_TYPES for dtype in dtypes)
        and all(is_supported(inner) for body in operation.subgraphs.values() for inner in body.operations)
    )


def parameter_positions(operation: Operation) -> tuple[int, ...]:
    if find_operator(operation.type).view or operation.type.startswith("Reduce"):
        return tuple(range(1, len(operation.inputs)))
    return _PARAMETERS.get(operation.type, ())
