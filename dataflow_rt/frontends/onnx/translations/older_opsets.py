"""Brings each older version of an operator up to the newest meaning.

Versions that only added types, or attributes whose defaults keep the old behaviour, need nothing here.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ops.rules import normalize_axis

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")


def _as_inputs(node: Node, *names: str) -> Node:
    """Move integer attributes to the end of the inputs."""
    values = [node.attributes.get(name) for name in names]
    arrays = [None if value is None else np.array(value, np.int64) for value in values]
    return node.but(without=names).taking(*node.inputs, *arrays)


def _like(node: Node, value: float | None, x: Any) -> Any:
    return None if value is None else node.op("CastLike", np.float32(value), x)


@translates("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", before=7)
def broadcast_from_an_axis(node: Node) -> Translated:
    a, b = node.inputs
    if node.attributes.get("broadcast") and "axis" in node.attributes:
        trailing = a.type.rank - normalize_axis(node.attributes["axis"], a.type.rank) - b.type.rank
        if trailing > 0:
            b = node.op("Unsqueeze", b, np.arange(-trailing, 0))
    return node.but(without=["axis", "broadcast"]).taking(a, b)


@translates("Gemm", "GRU", "LSTM", "RNN", before=7)
def flags_without_effect(node: Node) -> Translated:
    return node.but(without=["broadcast", "output_sequence"])


@translates("PRelu", before=7)
def slope_for_each_channel(node: Node) -> Translated:
    x, slope = node.inputs
    if slope.type.rank == 1 and x.type.rank > 2:
        slope = node.op("Unsqueeze", slope, np.arange(1, x.type.rank - 1))
    return node.taking(x, slope)


@translates("Concat", before=4)
def concat_channels(node: Node) -> Translated:
    return node.but(axis=node.attributes.get("axis", 1))


@translates("Reshape", before=5)
def reshape_attribute(node: Node) -> Translated:
    return _as_inputs(node, "shape")


@translates("Selu", before=6)
def rounded_selu(node: Node) -> Translated:
    return node.but(**{"alpha": 1.6732, "gamma": 1.0507, **node.attributes})


@translates("Squeeze", "Unsqueeze", "ReduceSum", before=13)
@translates(*(f"Reduce{kind}" for kind in _REDUCTIONS), before=18)
def axes_attribute(node: Node) -> Translated:
    return _as_inputs(node, "axes") if node.attributes.get("axes") else node.but(without=["axes"])


@translates("Split", before=13)
def split_attribute(node: Node) -> Translated:
    return _as_inputs(node, "split") if node.attributes.get("split") else node.but(without=["split"])


@translates("Split", before=18)
def equal_split(node: Node) -> Translated:
    return node.but(num_outputs=len(node.outputs)) if node.input(1) is None else node


@translates("Slice", before=10)
def slice_attributes(node: Node) -> Translated:
    return _as_inputs(node, "starts", "ends", "axes")


@translates("TopK", before=10)
def top_k_attribute(node: Node) -> Translated:
    return _as_inputs(node.but(k=[node.attributes["k"]]), "k")


@translates("Pad", before=11)
def pad_attributes(node: Node) -> Translated:
    value = _like(node, node.attributes.get("value"), node.inputs[0])
    node = _as_inputs(node.but(without=["value"]), "paddings" if "paddings" in node.attributes else "pads")
    return node.taking(*node.inputs, value)


@translates("Clip", before=11)
def clip_attributes(node: Node) -> Translated:
    (x,), largest = node.inputs, float(np.finfo(np.float32).max)
    bounds = node.attributes.get("min", -largest), node.attributes.get("max", largest)
    return node.but(without=["min", "max"]).taking(x, *(_like(node, bound, x) for bound in bounds))


@translates("Dropout", before=10)
def dropout_with_a_float_mask(node: Node) -> Translated:
    (x,) = node.inputs
    return x if len(node.outputs) == 1 else (x, node.op("CastLike", node.ops(2, "Dropout", x)[1], x))


@translates("Dropout", before=12)
def dropout_outside_training(node: Node) -> Translated:
    return node.but(without=["ratio"])


@translates("Softmax", "LogSoftmax", "Hardmax", before=13)
def over_all_later_axes(node: Node) -> Translated:
    (x,), axis = node.inputs, node.attributes.get("axis", 1)
    if axis == -1 or (x.type.known_shape is not None and axis == x.type.rank - 1):
        return node.but(axis=-1)
    rows = node.op(node.type, node.op("Flatten", x, axis=axis), axis=-1)
    return node.op("Reshape", rows, node.op("Shape", x), allowzero=1)


@translates("BatchNormalization", before=9)
def statistics_for_each_position(node: Node) -> Translated:
    plain = node.but(without=["is_test", "spatial"])
    if node.attributes.get("spatial", 1) or node.inputs[1].type.rank == 1:
        return plain
    x, *parameters = node.inputs
    flat = plain.taking(node.op("Flatten", x), *(node.op("Reshape", p, [-1]) for p in parameters))
    return node.op("Reshape", flat.emit()[0], node.op("Shape", x), allowzero=1)


@translates("BatchNormalization", before=14)
def training_by_output_count(node: Node) -> Translated:
    if len(node.outputs) == 1:
        return node
    if len(node.outputs) > 3:
        raise ValueError("its saved statistics serve only training; export the model for inference")
    return node.but(training_mode=1)


@translates("GroupNormalization", before=21)
def parameters_for_each_group(node: Node) -> Translated:
    x, *parameters = node.inputs
    width = node.op("Div", node.op("Shape", x, start=1, end=2), node.attributes["num_groups"])
    repeats = node.op("Concat", [1], width, axis=0)
    columns = [node.op("Expand", node.op("Reshape", p, [-1, 1]), repeats) for p in parameters]
    return node.taking(x, *(node.op("Reshape", column, [-1]) for column in columns))


@translates("Resize", before=11)
@translates("Upsample")
def asymmetric_resize(node: Node) -> Translated:
    x, scales, mode = node.inputs[0], node.input(1), node.attributes.get("mode", "nearest")
    if "height_scale" in node.attributes:
        scales = np.array([1, 1, node.attributes["height_scale"], node.attributes["width_scale"]], np.float32)
    elif scales is None:
        scales = np.array(node.attributes["scales"], np.float32)
    attributes = {"mode": mode.removeprefix("bi"), "coordinate_transformation_mode": "asymmetric"}
    if node.type == "Upsample" or mode != "nearest":
        return node.op("Resize", x, None, scales, nearest_mode="floor", **attributes)
    # Version 10 rounds down along the axes that grow, and up along those that shrink.
    for bound, rounding in ("Min", "ceil"), ("Max", "floor"):
        part = node.op(bound, scales, 1.0)
        if part.type.value is None or (part.type.value != 1).any():
            x = node.op("Resize", x, None, part, nearest_mode=rounding, **attributes)
    return x


@translates("Resize", before=13)
def empty_inputs_are_omitted(node: Node) -> Translated:
    x, *others = node.inputs
    return node.taking(x, *(None if y is None or y.type.known_shape == (0,) else y for y in others))


@translates("Scatter")
def scatter(node: Node) -> Translated:
    return replace(node, type="ScatterElements")


@translates("RoiAlign", before=16)
def roi_align_without_shift(node: Node) -> Translated:
    return node.but(coordinate_transformation_mode="output_half_pixel")


@translates("GridSample", before=20)
def two_dimensional_modes(node: Node) -> Translated:
    return node.but(mode=node.attributes.get("mode", "bilinear").removeprefix("bi"))


@translates("DFT", before=20)
def dft_axis_attribute(node: Node) -> Translated:
    with_axis = node.but(axis=node.attributes.get("axis", 1)).taking(node.inputs[0], node.input(1))
    return _as_inputs(with_axis, "axis")


@translates("HammingWindow", before=29)
def exact_hamming(node: Node) -> Translated:
    return node.but(alpha=25 / 46, beta=21 / 46)


@translates("OneHot", before=11)
def negative_indices_match_nothing(node: Node) -> Translated:
    indices, depth = (node.op("Cast", x, to=np.dtype(np.int64)) for x in node.inputs[:2])
    past_the_end = node.op("Squeeze", depth)
    return node.taking(node.op("Where", node.op("Less", indices, 0), past_the_end, indices), *node.inputs[1:])


@translates("Cast", "CastLike", before=24)
def infinity_does_not_saturate(node: Node) -> Translated:
    """It became NaN in the float8 types that have no negative zero."""
    x, *like = node.inputs
    target = like[0].type.dtype if like else node.attributes["to"]
    if not (str(target).endswith("fnuz") and "float" in str(x.type.dtype)):
        return node
    wide = node.op("Cast", x, to=np.dtype(np.float64))
    return node.taking(node.op("Where", node.op("IsInf", wide), np.float64("nan"), wide), *like)
