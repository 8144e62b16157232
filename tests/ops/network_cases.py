"""Random uses of the neural-network operators, each as a model of one node."""

import random
from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper

BATCH = 3


@dataclass
class Rows:
    """A graph input, with the batch along `axis`. Any other array is a constant."""

    value: np.ndarray
    axis: int = 0


@dataclass
class Case:
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    independent: bool = True

    @property
    def fed(self):
        return [x for x in self.inputs if isinstance(x, Rows)]

    def model(self, operator, free=True):
        """The batch size is named, and if `free` so are the inputs' other sizes."""
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self.inputs)]
        infos, constants = [], []
        for name, x in zip(names, self.inputs, strict=True):
            if isinstance(x, Rows):
                dims = [f"{name}_{axis}" if free else size for axis, size in enumerate(x.value.shape)]
                dims[x.axis] = "batch"
                element = helper.np_dtype_to_tensor_dtype(x.value.dtype)
                infos.append(helper.make_tensor_value_info(name, element, dims))
            elif x is not None:
                constants.append(numpy_helper.from_array(np.asarray(x), name))
        outputs = [f"y{index}" for index in range(self.outputs)]
        node = helper.make_node(operator, names, outputs, **self.attributes)
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph([node], operator, infos, results, constants)
        opset = 21 if "Roi" in operator else 24  # The newest that onnxruntime has kernels for.
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.rng = np.random.default_rng(seed)

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def between(self, low, high, *shape):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, dtype, *shape):
        return np.asarray(self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True))

    def batch(self, *shape):
        return Rows(self.floats(BATCH, *shape))

    def sizes(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def maybe(self, value):
        return self.choice([value, None])

    def flags(self, *names):
        return {name: self.randint(0, 1) for name in names}


def _sliding(r, rank, auto_pad=True):
    """Spatial sizes, a kernel, and the attributes that slide it."""
    kernel, attributes = r.sizes(rank, 1, 3), {"strides": r.sizes(rank, 1, 3)}
    if auto_pad and r.random() < 0.3:
        attributes["auto_pad"] = r.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        attributes["strides"] = list(map(min, attributes["strides"], kernel))
    else:
        attributes |= {"pads": [r.randrange(size) for size in kernel * 2], "dilations": r.sizes(rank, 1, 2)}
    return r.sizes(rank, 5, 9), kernel, attributes


def _positions(spatial, kernel, attributes):
    pads = np.reshape(attributes["pads"], (2, -1)).sum(axis=0)
    spans = (np.array(kernel) - 1) * attributes["dilations"] + 1
    return ((spatial + pads - spans) // attributes["strides"] + 1).tolist()


def conv(r):
    spatial, kernel, attributes = _sliding(r, r.randint(1, 3))
    group, depth, filters = r.sizes(3, 1, 3)
    inputs = [r.batch(group * depth, *spatial), r.floats(group * filters, depth, *kernel)]
    return Case([*inputs, r.maybe(r.floats(group * filters))], {**attributes, "group": group})


def conv_transpose(r):
    spatial, kernel, attributes = _sliding(r, r.randint(1, 3))
    group, depth, filters = r.sizes(3, 1, 3)
    if "pads" in attributes:
        attributes["output_padding"] = [r.randrange(stride) for stride in attributes["strides"]]
    inputs = [r.batch(group * depth, *spatial), r.floats(group * depth, filters, *kernel)]
    return Case([*inputs, r.maybe(r.floats(group * filters))], {**attributes, "group": group})


def deform_conv(r):
    spatial, kernel, attributes = _sliding(r, 2, auto_pad=False)
    attributes |= {"group": r.randint(1, 3), "offset_group": r.randint(1, 3)}
    taps, output = attributes["offset_group"] * kernel[0] * kernel[1], _positions(spatial, kernel, attributes)
    inputs = [
        r.batch(6, *spatial),
        r.floats(6, 6 // attributes["group"], *kernel),
        r.batch(2 * taps, *output),
    ]
    return Case([*inputs, r.maybe(r.floats(6)), r.maybe(r.batch(taps, *output))], attributes)


def col2im(r):
    spatial, kernel, attributes = _sliding(r, r.randint(2, 3), auto_pad=False)
    columns = r.batch(2 * np.prod(kernel), np.prod(_positions(spatial, kernel, attributes)))
    return Case([columns, np.array(spatial), np.array(kernel)], attributes)


def _pool(r, **extra):
    spatial, kernel, attributes = _sliding(r, r.randint(1, 3))
    attributes |= {"kernel_shape": kernel, "ceil_mode": r.randint(0, 1) * ("pads" in attributes), **extra}
    return Case([r.batch(2, *spatial)], attributes)


def max_pool(r):
    case = _pool(r, **r.flags("storage_order"))
    case.inputs[0].value = case.inputs[
        0
    ].value.round()  # With ties, the first maximum must be the one chosen.
    case.outputs = r.randint(1, 2)
    case.independent = case.outputs == 1
    return case


def average_pool(r):
    case = _pool(r, **r.flags("count_include_pad"))
    if case.attributes["count_include_pad"] and case.attributes["ceil_mode"]:
        del case.attributes["dilations"]  # With all three, onnxruntime and the standard's suite differ.
    return case


def batch_normalization(r):
    training = r.randint(0, 1)
    inputs = [r.batch(4, *r.sizes(r.randint(0, 3), 1, 4)), *r.floats(3, 4), r.between(0.5, 2, 4)]
    return Case(inputs, {"training_mode": training, "epsilon": 0.01}, 1 + 2 * training, not training)


def _trailing(r, parameters, outputs):
    x = r.batch(*r.sizes(r.randint(1, 3), 2, 5))
    axis = r.randrange(-x.value.ndim + 1, x.value.ndim)
    return Case([x, *r.floats(parameters, *x.value.shape[axis or 1 :])], {"axis": axis}, outputs, axis != 0)


def _along_axis(r, **extra):
    x = r.batch(*r.sizes(r.randint(1, 3), 1, 5))
    axis = r.randrange(-x.value.ndim, x.value.ndim)
    return Case([x], {"axis": axis, **extra}, independent=axis % x.value.ndim != 0)


def matmul(r):
    stack, other = r.choice([((), ()), ((2,), ()), ((2, 5), (2,)), ((1, 5), (2,))])
    if stack and r.random() < 0.5:
        return Case([r.batch(*stack, 4), r.batch(*stack[:-1], 4, 6)])
    return Case([r.batch(*stack, 4), r.floats(*other, 4, 6) if other or r.random() < 0.7 else r.floats(4)])


def gemm(r):
    attributes = {
        **r.flags("transA", "transB"),
        "alpha": r.choice([1.0, 0.5]),
        "beta": r.choice([0.0, 1.0, 2.0]),
    }
    a = Rows(r.floats(4, BATCH), 1) if attributes["transA"] else r.batch(4)
    c = r.choice([r.batch(5), r.batch(1), None, r.floats(5), r.floats(1, 1)])
    return Case([a, r.floats(5, 4) if attributes["transB"] else r.floats(4, 5), c], attributes)


def attention(r):
    shared, sharing, queries, keys = r.sizes(4, 1, 3)
    heads, past = shared * sharing, r.choice([0, 2])
    attributes = {**r.flags("is_causal"), "softcap": r.choice([0.0, 2.0])}
    shapes = [(heads, queries, 4), (shared, keys, 4), (shared, keys, 6)]
    if r.random() < 0.5:
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
        shapes = [(length, count * size) for count, length, size in shapes]
    allowed = (r.floats(queries, keys + past) > 0) | (np.arange(keys + past) == 0)
    mask = r.choice([None, allowed, r.batch(1, queries, keys + past)])
    cache = [r.batch(shared, past, 4), r.batch(shared, past, 6)] if past else []
    return Case([*(r.batch(*shape) for shape in shapes), mask, *cache], attributes, 3 if past else 1)


def rotary_embedding(r):
    rotated = r.choice([4, 8])
    attributes = {**r.flags("interleaved"), "rotary_embedding_dim": rotated, "num_heads": 2}
    x = r.choice([r.batch(2, 5, 8), r.batch(5, 16)])
    if r.random() < 0.5:
        return Case([x, r.batch(5, rotated // 2), r.batch(5, rotated // 2)], attributes)
    return Case([x, *r.floats(2, 9, rotated // 2), Rows(r.rng.integers(0, 9, (BATCH, 5)))], attributes)


def resize(r):
    transformations = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ]
    attributes = {
        "mode": r.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": r.choice([*transformations, "tf_crop_and_resize"]),
        "nearest_mode": r.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "axes": [2, 3],
    }
    x, roi = r.batch(2, *r.sizes(2, 4, 12)), None
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        roi = np.concatenate([r.between(-0.2, 0.4, 2), r.between(0.6, 1.2, 2)])
        attributes["extrapolation_value"] = 7.0
    elif attributes["mode"] == "cubic":
        attributes |= {**r.flags("exclude_outside", "antialias"), "cubic_coeff_a": r.choice([-0.5, -0.75])}
    elif attributes["mode"] == "linear":
        attributes |= r.flags("antialias")
    if r.random() < 0.5:
        return Case([x, roi, None, np.array(r.sizes(2, 1, 20))], attributes)
    return Case([x, roi, np.array(r.choices([0.3, 0.5, 0.7, 1.5, 2, 3], k=2), np.float32)], attributes)


def grid_sample(r):
    mode = r.choice(["nearest", "linear", "cubic"])
    rank = 2 if mode == "cubic" else r.randint(2, 3)
    padding = r.choice(["zeros", "border", "reflection"])
    inputs = [r.batch(2, *r.sizes(rank, 2, 6)), r.batch(*r.sizes(rank, 1, 5), rank)]
    return Case(inputs, {"mode": mode, "padding_mode": padding, **r.flags("align_corners")})


def _regions(r, count):
    corners = r.between(-3, 12, count, 2)
    return np.hstack([corners, corners + r.between(0, 12, count, 2)])


def roi_align(r):
    attributes = {
        "mode": r.choice(["avg", "max"]),
        "coordinate_transformation_mode": r.choice(["half_pixel", "output_half_pixel"]),
        "output_height": r.randint(1, 3),
        "output_width": r.randint(1, 3),
        "sampling_ratio": r.randint(0, 2),
        "spatial_scale": r.choice([1.0, 0.5]),
    }
    return Case(
        [r.batch(2, 9, 11), _regions(r, 5), r.rng.integers(0, BATCH, 5)], attributes, independent=False
    )


def max_roi_pool(r):
    rois = np.hstack([r.between(0, BATCH, 5, 1) // 1, _regions(r, 5)])
    attributes = {"pooled_shape": r.sizes(2, 1, 3), "spatial_scale": r.choice([1.0, 0.5])}
    return Case([r.batch(2, 9, 11), rois], attributes, independent=False)


def non_max_suppression(r):
    count = r.choice([5, 400])
    inputs = [Rows(r.between(0, 9, BATCH, count, 4)), Rows(r.floats(BATCH, 2, count).round(1))]
    limits = [np.array([r.choice([3, 1000])]), r.between(0, 0.8, 1), r.maybe(r.floats(1).round(1))]
    return Case(inputs + limits, r.flags("center_point_box"), independent=False)


def _recurrent(r, gates, functions, **extra):
    direction = r.choice(["forward", "reverse", "bidirectional"])
    ways, states = 1 + (direction == "bidirectional"), 1 + (gates == 4)
    attributes = {"direction": direction, "hidden_size": 4, **extra}
    if r.random() < 0.3:
        attributes["clip"] = 0.7
    if r.random() < 0.5:
        names = r.choices(["Tanh", "Softsign", "HardSigmoid", "ScaledTanh"], k=functions * ways)
        attributes["activations"] = names
        if count := names.count("HardSigmoid") + names.count("ScaledTanh"):
            attributes |= {
                f"activation_{name}": r.between(0.2, 0.8, count).tolist() for name in ("alpha", "beta")
            }
    weights = [
        r.floats(ways, gates * 4, 2),
        r.floats(ways, gates * 4, 4) / 2,
        r.maybe(r.floats(ways, gates * 8)),
    ]
    lengths = r.maybe(Rows(np.array(r.sizes(BATCH, 0, 5), np.int32)))
    initial = [r.maybe(Rows(r.floats(ways, BATCH, 4), 1)) for _ in range(states)]
    peepholes = [r.maybe(r.floats(ways, 12))] * (gates == 4)
    inputs = [Rows(r.floats(5, BATCH, 2), 1), *weights, lengths, *initial, *peepholes]
    return Case(inputs, attributes, 1 + states)


def _quantized(r, real):
    dtype = r.choice([np.int8, np.uint8, np.int16, np.uint16])
    axis, block = r.choice([1, 2, -1]), r.choice([0, 0, 2, 4])
    x = r.floats(BATCH, 6, 6) * 50 if real else r.integers(dtype, BATCH, 6, 6)
    shape = [BATCH, 6, 6] if block else r.choice([[], [6]])
    if block:
        shape[axis] = -(-6 // block)
    inputs = [Rows(x), r.between(0.1, 1, *shape), r.integers(dtype, *shape)]
    return Case(inputs, {"axis": axis, "block_size": block}, independent=not block)


def _requantized(r, x_shape, w_shape, channels, scaled):
    """The inputs of a quantised product, with or without its scales."""
    w_dtype = r.choice([np.int8, np.uint8])
    x, x_zero = Rows(r.integers(np.uint8, BATCH, *x_shape)), r.integers(np.uint8)
    # Seven bits, since onnxruntime's 16-bit pair sums saturate on some processors.
    w, w_zero = r.integers(w_dtype, *w_shape) // 2, np.full(channels, r.integers(w_dtype))
    if not scaled:
        return [x, w, x_zero, w_zero]
    # Powers of two, so that rounding does not depend on the order of the multiplications.
    w_scale = np.asarray(2 ** -(r.between(4, 7, *channels) // 1))
    return [x, np.float32(0.125), x_zero, w, w_scale, w_zero, np.float32(2), np.uint8(128)]


def _integer_conv(r, scaled):
    spatial, kernel, attributes = _sliding(r, r.randint(1, 2))
    group = r.randint(1, 2)
    inputs = _requantized(r, (3 * group, *spatial), (4, 3, *kernel), r.choice([(), (4,) * scaled]), scaled)
    bias = [r.maybe(r.integers(np.int16, 4).astype(np.int32))] * scaled
    return Case(inputs + bias, {**attributes, "group": group})


def _integer_matmul(r, scaled):
    depth = r.choice([7, 4000])
    return Case(
        _requantized(r, (*r.sizes(r.randint(0, 2), 1, 3), depth), (depth, 5), r.choice([(), (5,)]), scaled)
    )


def _loss(r, outputs):
    extra = r.sizes(r.randint(0, 2), 1, 3)
    attributes = {"reduction": r.choice(["none", "sum", "mean"]), "ignore_index": r.choice([1, -100])}
    labels = r.rng.choice([0, 2, 3, attributes["ignore_index"]], (BATCH, *extra))
    labels.flat[0] = 0
    inputs = [r.batch(4, *extra), Rows(labels), r.maybe(r.between(0.5, 2, 4))]
    return Case(inputs, attributes, outputs, attributes["reduction"] == "none")


def dft(r):
    attributes = r.flags("inverse", "onesided")
    parts = 1 + attributes["inverse"] if attributes["onesided"] else r.randint(1, 2)
    return Case(
        [r.batch(5, 6, parts), r.maybe(np.int64(r.randint(3, 9))), np.int64(r.choice([1, 2, -2]))], attributes
    )


def stft(r):
    length = r.randint(2, 9)
    inputs = [r.batch(20, 1), np.int64(r.randint(1, 5)), r.maybe(r.floats(length)), np.int64(length)]
    return Case(inputs, r.flags("onesided"))


def _images(r, *parameters, **attributes):
    return Case([r.batch(6, *r.sizes(2, 2, 5)), *parameters], attributes)


CASES = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DeformConv": deform_conv,
    "Col2Im": col2im,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "LpPool": lambda r: _pool(r, p=r.randint(1, 3)),
    "GlobalAveragePool": _images,
    "GlobalMaxPool": _images,
    "BatchNormalization": batch_normalization,
    "LayerNormalization": lambda r: _trailing(r, r.randint(1, 2), r.randint(1, 3)),
    "RMSNormalization": lambda r: _trailing(r, 1, 1),
    "InstanceNormalization": lambda r: _images(r, *r.floats(2, 6)),
    "GroupNormalization": lambda r: _images(r, *r.floats(2, 6), num_groups=r.choice([1, 2, 3, 6])),
    "LRN": lambda r: _images(r, size=r.choice([1, 3, 5]), alpha=0.3, beta=0.6, bias=2.0),
    "LpNormalization": lambda r: _along_axis(r, p=r.randint(1, 2)),
    "MeanVarianceNormalization": lambda r: _images(r, axes=r.choice([[2, 3], [1, 2, 3]])),
    "Softmax": _along_axis,
    "LogSoftmax": _along_axis,
    "Hardmax": _along_axis,
    "MatMul": matmul,
    "Gemm": gemm,
    "Attention": attention,
    "RotaryEmbedding": rotary_embedding,
    "Resize": resize,
    "GridSample": grid_sample,
    "RoiAlign": roi_align,
    "MaxRoiPool": max_roi_pool,
    "NonMaxSuppression": non_max_suppression,
    "RNN": lambda r: _recurrent(r, 1, 1),
    "GRU": lambda r: _recurrent(r, 3, 2, **r.flags("linear_before_reset")),
    "LSTM": lambda r: _recurrent(r, 4, 3, **r.flags("input_forget")),
    "QuantizeLinear": lambda r: _quantized(r, real=True),
    "DequantizeLinear": lambda r: _quantized(r, real=False),
    "DynamicQuantizeLinear": lambda r: Case([Rows(r.floats(BATCH, 9) + r.randint(-4, 4))], {}, 3, False),
    "ConvInteger": lambda r: _integer_conv(r, scaled=False),
    "QLinearConv": lambda r: _integer_conv(r, scaled=True),
    "MatMulInteger": lambda r: _integer_matmul(r, scaled=False),
    "QLinearMatMul": lambda r: _integer_matmul(r, scaled=True),
    "NegativeLogLikelihoodLoss": lambda r: _loss(r, 1),
    "SoftmaxCrossEntropyLoss": lambda r: _loss(r, 2),
    "DFT": dft,
    "STFT": stft,
}
