"""Corners of the neural-network operators that random valid uses do not reach."""

import io
import re

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from PIL import Image

from dataflow_rt.errors import ExecutionError, ModelError
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import evaluate, symbol
from dataflow_rt.ir.interpreter import interpret
from dataflow_rt.ops.gguf_blocks import _FORMATS
from dataflow_rt.ops.windows import resolve_window
from dataflow_rt.passes.rows import find_row_axes
from tests.ops.network_cases import Draw


def graph_of(name, inputs, attributes, outputs=1):
    """A tuple is the shape of a float32 input, and an array is an input like it."""
    builder = GraphBuilder()
    operands = [
        None if x is None else builder.input(f"x{i}", getattr(x, "dtype", "float32"), getattr(x, "shape", x))
        for i, x in enumerate(inputs)
    ]
    for index, result in enumerate(builder.add(name, operands, attributes, outputs=outputs)):
        builder.output(f"y{index}", result)
    return builder.build()


def run(name, *inputs, outputs=1, **attributes):
    results = interpret(graph_of(name, inputs, attributes, outputs), [x for x in inputs if x is not None])
    return results[0] if outputs == 1 else results


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


IMAGE, FILTERS, HEADS, BYTES = (1, 4, 5, 5), (6, 4, 3, 3), (1, 4, 2, 8), ones(2, 3, dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("Conv", [IMAGE, (6, 3, 3, 3)], {}, "4 channels, and the weights need 3"),
        ("Conv", [IMAGE, (5, 2, 3, 3)], {"group": 2}, "5 filters cannot be split into 2"),
        ("Conv", [IMAGE, FILTERS, (5,)], {}, "the bias must have shape (6,)"),
        ("Conv", [IMAGE, FILTERS], {"kernel_shape": [3, 2]}, "kernel_shape is (3, 2)"),
        ("Conv", [IMAGE, FILTERS], {"strides": [1, 0]}, "strides must be 2 integers of at least 1"),
        ("Conv", [IMAGE, FILTERS], {"pads": [1, 1]}, "pads must be 4 integers"),
        ("Conv", [IMAGE, FILTERS], {"dilations": [3, 1]}, "spans 7 does not fit"),
        ("Conv", [IMAGE, FILTERS], {"auto_pad": "VALID", "pads": [1] * 4}, "both pads"),
        ("Conv", [IMAGE, ones(*FILTERS, dtype=np.float16)], {}, "one type"),
        ("ConvTranspose", [IMAGE, FILTERS], {}, "the weights need 6"),
        ("ConvTranspose", [IMAGE, (4, 1, 1, 1)], {"pads": [3] * 4}, "an output of size -1"),
        ("DeformConv", [IMAGE, FILTERS, (1, 9, 3, 3)], {}, "the offsets must have shape (1, 18, 3, 3)"),
        ("MaxPool", [IMAGE], {"kernel_shape": [2]}, "2 positive sizes"),
        ("AveragePool", [(4, 5)], {"kernel_shape": [2]}, "a spatial axis"),
        ("LpPool", [IMAGE], {"kernel_shape": [2, 2], "p": 0}, "p must be positive"),
        ("BatchNormalization", [IMAGE, (4,), (4,), (4,), (5,)], {}, "input_var must have shape (4,)"),
        ("LayerNormalization", [IMAGE, (4,)], {}, "the scale must broadcast"),
        ("GroupNormalization", [IMAGE, (4,), (4,)], {"num_groups": 3}, "into 3 groups"),
        ("Softmax", [IMAGE], {"axis": 4}, "axis 4 is out of range"),
        ("MatMul", [(2, 3), (4, 5)], {}, "3 columns, and the second has 4 rows"),
        ("MatMul", [(2, 2, 3), (3, 3, 5)], {}, "do not broadcast"),
        ("Gemm", [(1, 3), (3, 5), (2, 5)], {}, "C must broadcast to (1, 5)"),
        ("Attention", [HEADS, (1, 3, 2, 8), (1, 3, 2, 8)], {}, "cannot share 3 key heads"),
        ("Attention", [HEADS, HEADS, HEADS, (2, 3)], {}, "attn_mask must broadcast"),
        ("Attention", [HEADS, HEADS, HEADS, None, HEADS], {}, "go together"),
        ("Attention", [(1, 2, 8)] * 3, {}, "needs a number of heads"),
        ("Resize", [IMAGE], {}, "either scales or sizes"),
        ("Resize", [IMAGE, None, (2,)], {}, "scales must have shape (4,)"),
        ("Resize", [IMAGE, None, (4,)], {"mode": "area"}, "mode must be one of"),
        ("GridSample", [IMAGE, (2, 3, 3, 2)], {}, "the grid must have shape"),
        ("LSTM", [(5, 1, 2), (1, 12, 2), (1, 12, 4)], {}, "W must have shape (1, 16, 2)"),
        ("RNN", [(5, 1, 2), (1, 4, 2), (1, 4, 4)], {"activations": ["Cos"]}, "an activation must be"),
        ("QuantizeLinear", [IMAGE, (5,)], {}, "the scale must have shape (4,)"),
        ("DequantizeLinear", [BYTES, (2, 1)], {"block_size": 2}, "the scale must have shape (2, 2)"),
        ("MatMulInteger", [BYTES, BYTES.T, BYTES[0]], {}, "one number or 2"),
        ("DequantizePacked", [BYTES[0]], {"format": "gguf:q4_0", "shape": [32]}, "shape (18,)"),
        ("DFT", [(1, 8, 2)], {"onesided": 1}, "a last axis of size 1"),
    ],
)
def test_mismatches_are_refused_before_any_run(name, inputs, attributes, message):
    with pytest.raises(ModelError, match=f"{name} node .*{re.escape(message)}"):
        graph_of(name, inputs, attributes)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("NegativeLogLikelihoodLoss", [ones(1, 3), np.array([-1])], {}, "holds -1"),
        ("MaxUnpool", [ones(1, 1, 1), np.array([[[2]]])], {"kernel_shape": [2]}, "below 2"),
        ("RoiAlign", [ones(*IMAGE), ones(1, 4), np.array([1])], {}, "batch_indices must be"),
        ("RoiAlign", [ones(*IMAGE), np.float32([[0, 0, 1, 1e9]]), np.array([0])], {}, "the limit is"),
        ("RotaryEmbedding", [ones(*HEADS), ones(2, 4), ones(2, 4), np.array([[0, 2]])], {}, "holds 2"),
        ("RNN", [ones(2, 1, 1), ones(1, 1, 1), ones(1, 1, 1), None, np.int32([3])], {}, "holds 3"),
        ("Resize", [ones(4), None, np.float32([-1])], {}, "must be positive"),
    ],
)
def test_bad_data_names_the_node(name, inputs, attributes, message):
    with pytest.raises(ExecutionError, match=f"{name} node .*{message}"):
        run(name, *inputs, **attributes)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("MatMul", [("batch", 4, 2), (3, 2, 5)], {}),
        ("MatMul", [("batch", 4), (4, "batch")], {}),
        ("MatMul", [("batch",), ("batch", 4)], {}),
        ("Gemm", [("batch", 4), (4, 5), (3, 5)], {}),
        ("Gemm", [("batch", 4), ("batch", 5)], {"transA": 1}),
        ("LayerNormalization", [("batch", 4), (3, 4)], {}),
        ("Attention", [("batch", 1, 2, 8)] * 3 + [(3, 1, 2, 2)], {}),
        ("Attention", [("batch", 1, 2, 8), (3, 1, 2, 8), (3, 1, 2, 8)], {}),
        ("RotaryEmbedding", [("batch", 1, 2, 8), (3, 2, 4), (3, 2, 4)], {}),
        ("QuantizeLinear", [("batch", 4), (3,)], {"axis": 0}),
        ("MeanVarianceNormalization", [("batch", 2, 3, 3)], {}),
    ],
)
def test_rows_that_are_mixed_or_told_apart_are_not_independent(name, inputs, attributes):
    assert find_row_axes(graph_of(name, inputs, attributes)) is None


@pytest.mark.parametrize("auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_a_symbolic_window_is_the_concrete_one(auto_pad):
    r = Draw(0)
    for _ in range(100):
        attributes = {"auto_pad": auto_pad, "strides": r.sizes(1, 1, 4), "dilations": r.sizes(1, 1, 2)}
        attributes |= {"pads": r.sizes(2, 0, 2 * (auto_pad == "NOTSET")), **r.flags("ceil_mode")}
        kernel, size = r.sizes(1, 1, 3), r.randint(5, 20)
        free, fixed = (resolve_window([dim], kernel, **attributes) for dim in (symbol("n"), size))
        for field in "pads_before", "pads_after", "output":
            assert evaluate(getattr(free, field)[0], {"n": size}) == getattr(fixed, field)[0]


def test_an_overhanging_average_counts_only_declared_padding():
    attributes = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    assert run("AveragePool", ones(1, 1, 4), pads=[1, 0], **attributes).tolist() == [[[0.5, 1, 1]]]


def test_long_pooling_windows():
    x = Draw(0).floats(2, 3, 4, 80)
    y = run("MaxPool", x, kernel_shape=[2, 40], strides=[2, 40])
    np.testing.assert_array_equal(y, x.reshape(2, 3, 2, 2, 2, 40).max(axis=(3, 5)))


def test_normalisation_survives_a_large_offset():
    y = run("LayerNormalization", np.float32([[1e6 - 1, 1e6 + 1]]), ones(2), epsilon=0.0)
    assert y.tolist() == [[-1, 1]]


@pytest.mark.parametrize("largest", [2**6, 2**20, 2**29])
def test_integer_matrix_products_are_exact(largest):
    a, b = np.random.default_rng(0).integers(-largest, largest, (2, 9, 9))
    np.testing.assert_array_equal(run("MatMul", a, b), a @ b, strict=True)


def test_quantised_sums_past_float32_are_exact_and_zero_points_go_by_row():
    a, b = np.full((2, 2001), 255, np.uint8), np.full((2001, 2), 127, np.int8)
    y = run("MatMulInteger", a, b, np.uint8([0, 2]))
    assert y.tolist() == [[255 * 127 * 2001] * 2, [253 * 127 * 2001] * 2]


@pytest.mark.parametrize("dtype", [ml_dtypes.int2, ml_dtypes.uint4, np.int8, np.int32])
def test_quantising_saturates(dtype):
    y = run("QuantizeLinear", np.float32([-np.inf, 0.5, 1e30]), ones(), output_dtype=np.dtype(dtype))
    assert y.astype(np.int64).tolist() == [ml_dtypes.iinfo(dtype).min, 0, ml_dtypes.iinfo(dtype).max]


def test_attention_over_no_keys_is_zero():
    assert not run("Attention", ones(*HEADS), ones(1, 4, 0, 8), ones(1, 4, 0, 8)).any()


def test_batch_first_recurrence_is_the_time_first_one_transposed():
    r = Draw(0)
    x, h, c = r.floats(5, 3, 2), *r.floats(2, 2, 3, 4)
    rest = (r.floats(2, 16, 2), r.floats(2, 16, 4), None, np.int32([5, 2, 3]))
    y, *states = run("LSTM", x, *rest, h, c, outputs=3, direction="bidirectional")
    x, h, c = (t.swapaxes(0, 1) for t in (x, h, c))
    results = run("LSTM", x, *rest, h, c, outputs=3, direction="bidirectional", layout=1)
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-6, strict=True)


def test_samples_outside_an_image_do_not_read_its_border():
    y = run("GridSample", np.full((1, 1, 2, 2), np.inf, np.float32), np.float32([[[[5, 0], [0, -1e30]]]]))
    assert y.tolist() == [[[[0, 0]]]]


def test_images_that_are_deep_or_damaged():
    stream = io.BytesIO()
    Image.fromarray(np.uint16([[0x0100, 0x8000]])).save(stream, "PNG")
    data = np.frombuffer(stream.getvalue(), np.uint8)
    assert run("ImageDecoder", data, pixel_format="Grayscale").tolist() == [[[1], [128]]]
    for length in 0, 10, 44:
        assert run("ImageDecoder", data[:length]).shape == (0, 0, 3)


@pytest.mark.parametrize("format", _FORMATS)
def test_packed_blocks_agree_with_the_standards_reference(format):
    x = Draw(0).integers(np.uint8, 6 * _FORMATS[format].nbytes)
    attributes = {"format": format, "shape": [3, 2 * _FORMATS[format].elements]}
    node = helper.make_node("DequantizePacked", ["x"], ["y"], **attributes)
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(node).run(None, {"x": x})
    np.testing.assert_array_equal(run("DequantizePacked", x, **attributes), expected, strict=True)
