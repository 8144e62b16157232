"""Each version of an operator keeps its own meaning."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.onnx.models import assert_agrees, assert_gives, floats, integers, one_node, run

CASES = []
X = floats(2, 4, 5, 6)


def case(operator, version, *values, **options):
    CASES.append(pytest.param(operator, version, values, options, id=f"{operator}-{version}"))


for version in 7, 11, 13:
    for name in "Softmax", "LogSoftmax", "Hardmax":
        case(name, version, X)
        case(name, version, X, axis=2)
for version in 7, 11, 12:
    case("Squeeze", version, X[:1, :, :1])
    case("Squeeze", version, X[:1, :, :1], axes=[2])
    case("Unsqueeze", version, X, axes=[0, 3])
    case("ReduceSum", version, X, axes=[1, 2], keepdims=0)
    case("Split", version, X, axis=1, outputs=2)
    case("Split", version, X, axis=2, split=[1, 4], outputs=2)
    case("Dropout", version, X)
for kind in "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare":
    case(f"Reduce{kind}", 7, np.abs(X[0, 0]))
    case(f"Reduce{kind}", 17, np.abs(X), axes=[-1], keepdims=0)
case("Split", 13, X, axis=3, outputs=3)
case("Slice", 9, X, starts=[1, -3], ends=[9, -1], axes=[1, 3])
case("Slice", 9, X, starts=[1], ends=[2])
case("TopK", 9, X, k=2, axis=1, outputs=2)
case("TopK", 10, X, np.int64([3]), outputs=2)
case("Pad", 10, X, pads=[0, 0, 1, 2, 0, 0, 2, -1], value=1.5)
case("Pad", 7, X, pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect")
case("Clip", 10, X, min=-0.5)
case("Clip", 7, np.float32([-np.inf, 0, np.inf]), max=0.5)
case("Dropout", 10, X, ratio=0.9)
for version in 7, 9, 14:
    case("BatchNormalization", version, X, *np.abs(floats(4, 4)), epsilon=0.1)
case("BatchNormalization", 7, X, *np.abs(floats(4, 4, 5, 6)), spatial=0)
case("GroupNormalization", 21, X, *floats(2, 4), num_groups=2)
for mode in "nearest", "linear":
    case("Upsample", 7, X, scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    case("Upsample", 9, X, np.float32([1, 1, 1.7, 3]), mode=mode)
    for scales in [1, 1, 2, 1.5], [1, 1, 0.6, 0.7], [1, 1, 0.6, 2.5]:
        case("Resize", 10, X, np.float32(scales), mode=mode)
        case("Resize", 10, X, np.float32(scales), mode=mode, variables=2)
    case("Resize", 11, X, np.float32([]), np.float32([]), np.int64([2, 4, 7, 3]), mode=mode)
    case("Resize", 11, X, np.float32([]), np.float32([1, 1, 2, 2]), mode=mode)
case(
    "Resize",
    11,
    X,
    np.float32([]),
    np.float32([1, 1, 0.6, 1.7]),
    coordinate_transformation_mode="tf_half_pixel_for_nn",
)
case("Scatter", 10, X[0, 0], np.int64([[1, 0, 2]]), floats(1, 3))
case("RoiAlign", 10, X, np.float32([[0, 1, 4, 3.5]]), np.int64([1]), output_height=2, output_width=2)
for mode in "bilinear", "nearest", "bicubic":
    case("GridSample", 16, X, floats(2, 3, 3, 2), mode=mode)
case("DFT", 17, X[..., :1])
case("DFT", 17, X[..., :2], np.int64(8), axis=2)
case("STFT", 17, floats(2, 16), np.int64(2), floats(8), np.int64(8))
case("Gemm", 7, X[0, 0], floats(6, 3), floats(3), beta=0.5)
case("AveragePool", 7, X, kernel_shape=[2, 2], pads=[1, 1, 0, 0])
case("MaxPool", 7, X, kernel_shape=[2, 3], strides=[2, 2])
case("OneHot", 9, integers(0, 4, 3, np.int64), np.int64([4]), np.float32([0, 1]))
case("LSTM", 7, floats(3, 2, 4), floats(1, 12, 4), floats(1, 12, 3), hidden_size=3, outputs=3)


@pytest.mark.parametrize("symbolic", [False, True], ids=["fixed", "symbolic"])
@pytest.mark.parametrize(("operator", "version", "values", "options"), CASES)
def test_agrees_with_onnxruntime(operator, version, values, options, symbolic):
    if symbolic and operator == "Squeeze" and not options:
        symbolic = False  # onnxruntime infers a wrong rank for this one.
    assert_agrees(*one_node(operator, values, version=version, symbolic=symbolic, **options))


def test_group_normalization_18_scales_each_group():
    scale, bias = floats(2, 2, 1)
    groups = X.reshape(2, 2, -1)
    expected = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    model = one_node("GroupNormalization", [X, scale[:, 0], bias[:, 0]], version=18, num_groups=2)
    assert_gives(*model, [(expected * scale + bias).reshape(X.shape)])


def test_hamming_window_17_has_its_own_coefficients():
    expected = 25 / 46 - 21 / 46 * np.cos(2 * np.pi * np.arange(8) / 8)
    assert_gives(*one_node("HammingWindow", [np.int64(8)], version=17), [expected.astype(np.float32)])


def test_dropout_7_has_a_float_mask():
    assert_gives(*one_node("Dropout", [X], version=7, outputs=2), [X, np.ones_like(X)])


def test_broadcasting_before_opset_7_starts_at_an_axis():
    b = floats(4, 5)
    assert_gives(*one_node("Add", [X, b], version=6, broadcast=1, axis=1), [X + b[:, :, None]])


def test_prelu_before_opset_7_has_a_slope_for_each_channel():
    slope = floats(4)
    assert_gives(*one_node("PRelu", [X, slope], version=6), [np.where(X < 0, X * slope[:, None, None], X)])


def test_the_first_opset():
    assert_gives(*one_node("Reshape", [X], version=1, shape=[8, -1], consumed_inputs=[0]), [X.reshape(8, -1)])
    assert_gives(*one_node("Concat", [X, X], version=1), [np.concatenate([X, X], 1)])


@pytest.mark.parametrize(("version", "last"), [(9, 0), (11, 1)])
def test_one_hot_9_has_no_negative_indices(version, last):
    model = one_node("OneHot", [np.int64([0, -1]), np.int64([2]), np.float32([0, 1])], version=version)
    assert_gives(*model, [np.float32([[1, 0], [0, last]])])


@pytest.mark.parametrize(("version", "infinity"), [(19, np.nan), (24, 240)])
def test_infinity_saturates_from_opset_24(version, infinity):
    model = one_node("Cast", [np.float32([np.inf, 1e9])], version=version, to=TensorProto.FLOAT8E4M3FNUZ)
    np.testing.assert_array_equal(run(*model)[0].astype(np.float32), [infinity, 240])


def test_an_operator_from_a_later_opset_has_its_first_meaning():
    assert_agrees(*one_node("LayerNormalization", [X, floats(6), floats(6)], version=11, axis=-1))
