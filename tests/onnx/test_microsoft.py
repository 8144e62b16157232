"""onnxruntime's own operators, against onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.onnx.models import assert_agrees, floats, integers, one_node

CASES = []
X = floats(2, 5, 16)
PADDING = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def case(operator, *values, **options):
    CASES.append(pytest.param(operator, values, options, id=operator))


case("Gelu", X)
case("BiasGelu", X, floats(16))
case("FastGelu", X)
case("FastGelu", X, floats(16))
case("QuickGelu", X)
case("QuickGelu", X, alpha=1.0)
case("SkipLayerNormalization", X, floats(2, 5, 16), floats(16), variables=2)
case("SkipLayerNormalization", X, floats(5, 16), *floats(3, 16), outputs=["y", "", "", "sum"], epsilon=0.1)
case("SkipSimplifiedLayerNormalization", X, X * 2, *floats(2, 16), outputs=["y", "", "", "sum"], epsilon=0.1)

IDS, TABLES = integers(0, 9, (2, 5)), (floats(9, 16), floats(7, 16), floats(2, 16), floats(16), floats(16))
case("EmbedLayerNormalization", IDS, IDS % 2, *TABLES, PADDING, outputs=3, variables=2)
case("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, *TABLES[3:], None, IDS[:1] % 7, outputs=2)

case("FusedMatMul", X, floats(16, 3), alpha=0.5)
case("FusedMatMul", X, floats(2, 3, 5), transA=1, transB=1, variables=2)
case("FusedMatMul", floats(5, 2, 3, 4), floats(6, 2, 3, 4), transBatchA=1, transBatchB=1, transB=1)
case("FusedGemm", X[0], floats(3, 16), floats(3), transB=1, activation="LeakyRelu", activation_alpha=0.2)
case("FusedGemm", X[0], floats(16, 3), activation="Tanh", alpha=0.1)
IMAGE, FILTERS = floats(2, 3, 6, 6), floats(4, 3, 3, 3)
case("FusedConv", IMAGE, FILTERS, floats(4), floats(2, 4, 6, 6), pads=[1] * 4, activation="Relu")
case("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[0.0, 1.5])
case("FusedConv", IMAGE, FILTERS, activation="HardSigmoid", activation_params=[0.1, 0.4])

PROJECTION = floats(16, 48) / 4, floats(48)
for mask in (
    None,
    PADDING,
    np.int32([5, 2]),
    np.int32([5, 4, 0, 2]),
    integers(0, 2, (2, 5, 5)) | np.eye(5, dtype="i4"),
):
    case("Attention", X, *PROJECTION, mask, num_heads=2)
    case(
        "MultiHeadAttention",
        X,
        X * 2,
        X + 1,
        floats(48),
        mask if np.size(mask) != 4 else None,
        num_heads=4,
        variables=3,
    )
case("Attention", X, *PROJECTION, PADDING, num_heads=2, unidirectional=1, scale=0.3, mask_filter_value=-2.0)
case("Attention", X, *PROJECTION, None, floats(2, 2, 2, 3, 8), num_heads=2, unidirectional=1, outputs=2)
case("Attention", X, *PROJECTION, None, None, floats(1, 2, 5, 5), num_heads=2, qkv_hidden_sizes=[12, 12, 24])
case("MultiHeadAttention", X, floats(2, 7, 16), floats(2, 7, 8), floats(40), num_heads=2, variables=3)
case("MultiHeadAttention", X, *floats(2, 2, 2, 7, 8), floats(48), num_heads=2, variables=3)
case("MultiHeadAttention", X[:, :1], *floats(2, 2, 7, 16), num_heads=2, unidirectional=1)
PAST = floats(2, 2, 2, 3, 8)
case(
    "MultiHeadAttention",
    X,
    X,
    X,
    None,
    None,
    floats(2, 1, 5, 8),
    *PAST,
    num_heads=2,
    unidirectional=1,
    outputs=3,
)

COS, SIN = np.cos(ANGLES := floats(12, 4)), np.sin(ANGLES)
case("RotaryEmbedding", X, integers(0, 12, (2, 5), np.int64), COS, SIN, variables=2)
case("RotaryEmbedding", X, np.int64([3]), COS, SIN, interleaved=1, variables=2)
case("RotaryEmbedding", floats(2, 3, 5, 8), np.int64([2]), COS, SIN)
case("RotaryEmbedding", X, np.int64([0]), COS, SIN, num_heads=1, rotary_embedding_dim=8)

ROTATION = np.cos(ANGLES := floats(12, 8)), np.sin(ANGLES)


def grouped(length, past, ends, total, *rest, packed=False, **attributes):
    batch = len(ends)
    qkv = (
        [floats(batch, length, 128), None, None]
        if packed
        else [floats(batch, length, n) for n in (64, 32, 32)]
    )
    cache = [None, None] if past is None else floats(2, batch, 2, past, 16)
    values = *qkv, *cache, np.int32(ends), np.int32(total), *rest
    case("GroupQueryAttention", *values, num_heads=4, kv_num_heads=2, outputs=3, variables=7, **attributes)


grouped(5, None, [4, 4], 5)
grouped(5, 0, [4, 4], 5, *ROTATION, do_rotary=1, packed=True)
grouped(1, 6, [6, 3], 7, *ROTATION, do_rotary=1, rotary_interleaved=1)
grouped(1, 10, [6, 3], 7, scale=0.1, softcap=1.5)
grouped(3, 4, [6], 7, *ROTATION, do_rotary=1, local_window_size=2)
grouped(1, 4, [4, 4], 5, *ROTATION, np.int64([[9], [2]]), floats(2, 1, 1, 5), do_rotary=1)
grouped(3, 0, [2, 2], 3, *ROTATION, np.int64([[1, 2, 3], [1, 2, 3]]), do_rotary=1)
grouped(4, None, [3], 4, None, None, None, floats(1, 4, 4, 4), floats(4))
grouped(4, None, [3], 4, smooth_softmax=1)

# Narrow weights, since onnxruntime's 8-bit products saturate on processors without VNNI.
BYTES, WEIGHTS = integers(0, 256, (2, 5, 16), np.uint8), integers(-60, 60, (16, 48), np.int8)
SCALE, ZERO, SCALES = np.float32(0.013), np.uint8(120), np.abs(floats(48)) / 200
case("DynamicQuantizeMatMul", X, WEIGHTS, SCALES, None, floats(48))
case("DynamicQuantizeMatMul", X, WEIGHTS, SCALE, np.int8(3))
case("MatMulIntegerToFloat", BYTES, WEIGHTS, SCALE, SCALES, ZERO, integers(-3, 3, 48, np.int8), floats(48))
case("QAttention", BYTES, WEIGHTS, floats(48), SCALE, SCALES, PADDING, ZERO, num_heads=2)
SMALL_TABLES = [integers(0, 256, table.shape, np.uint8) for table in TABLES]
STEPS = *np.float32([0.01, 0.02, 0.03, 0.04, 0.05]), *np.uint8([9, 90, 120, 150, 200])
case("QEmbedLayerNormalization", IDS, IDS % 2, *SMALL_TABLES, PADDING, *STEPS, outputs=2, epsilon=0.01)
GEMM = BYTES[0], SCALE, ZERO, WEIGHTS.T, SCALES, np.zeros(48, np.int8), integers(-99, 99, 48)
case("QGemm", *GEMM, transB=1, alpha=0.5)
case("QGemm", *GEMM, np.float32(0.05), ZERO, transB=1)

A, B, OUT = (
    (BYTES, SCALE, ZERO),
    (BYTES[::-1], np.float32(0.0217), np.uint8(7)),
    (np.float32(0.0371), np.uint8(90)),
)
case("QLinearAdd", *A, *B, *OUT)
case("QLinearMul", *A, *B, *OUT)
case("QLinearSigmoid", *A, np.float32(1 / 256), None)
case("QLinearLeakyRelu", *A, *OUT, alpha=0.3)
case("QLinearConcat", *OUT, *A, *B, axis=1, variables=3)
case("QLinearWhere", BYTES > 99, *A, *B, *OUT)
case("QLinearSoftmax", *A, np.float32(1 / 256), np.uint8(0), axis=1, opset=13)
for last in 0, 1:
    PLANES = BYTES.reshape(2, 5, 4, 4), SCALE, ZERO
    case("QLinearGlobalAveragePool", *PLANES, *OUT, channels_last=last)
    case("QLinearAveragePool", *PLANES, *OUT, kernel_shape=[3, 3], channels_last=last)
case("QuantizeLinear", X, SCALE, np.int16(5))
case("DequantizeLinear", *A)

for bits in 2, 4, 8:
    packed, sizes = (
        integers(0, 256, (6, 3, 2 * bits), np.uint8),
        {"K": 40, "N": 6, "block_size": 16, "bits": bits},
    )
    case("MatMulNBits", floats(2, 3, 40), packed, floats(6, 3) / 64, **sizes)
    zeros = integers(0, 256, (6, -(-3 * bits // 8)), np.uint8)
    case("MatMulNBits", floats(3, 40), packed, floats(18) / 64, zeros, None, floats(6), **sizes)
for kind in 0, 1:
    sizes = {"K": 13, "N": 5, "block_size": 16, "quant_type": kind}
    case("MatMulBnb4", floats(2, 3, 13), integers(0, 256, 33, np.uint8), floats(5), **sizes)
ROWS = np.int64([[0, 4], [-1, 2]])
case(
    "GatherBlockQuantized",
    integers(0, 256, (5, 16), np.uint8),
    ROWS,
    floats(5, 2),
    block_size=16,
    variables=0,
)
case(
    "GatherBlockQuantized",
    integers(-8, 8, (5, 32)).astype(ml_dtypes.int4),
    ROWS,
    floats(5, 2),
    integers(-8, 8, (5, 2)).astype(ml_dtypes.int4),
    block_size=16,
    variables=0,
)


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(("operator", "values", "options"), CASES)
def test_agrees_with_onnxruntime(operator, values, options, symbolic):
    assert_agrees(*one_node(f"com.microsoft.{operator}", values, symbolic=symbolic, **options))


def test_simplified_layer_normalization_lives_in_the_standard_domain():
    assert_agrees(
        *one_node("SimplifiedLayerNormalization", [X, floats(16)], version=14, epsilon=0.01, stash_type=1)
    )


@pytest.mark.parametrize(
    ("values", "attributes", "message"),
    [
        ([X, *PROJECTION], {"num_heads": 2, "do_rotary": 1}, "do_rotary is not supported"),
        ([X, *PROJECTION], {"num_heads": 2, "novelty": 1}, "'novelty' is not supported"),
        ([X, *PROJECTION, None, None, None, np.int32(0)], {"num_heads": 2}, "only its first 6 inputs"),
        ([X, *PROJECTION], {}, "needs 'num_heads'"),
        ([X], {"num_heads": 2}, "needs 'weights'"),
    ],
)
def test_what_is_not_understood_is_refused(values, attributes, message):
    with pytest.raises(dfrt.ModelError, match=f"Attention node 'y0'.*{message}"):
        dfrt.load(one_node("com.microsoft.Attention", values, **attributes)[0])
