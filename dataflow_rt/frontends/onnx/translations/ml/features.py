"""The operators that prepare features."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.frontends.onnx.translations.ml.estimator import (
    FLOAT,
    choice,
    listed_labels,
    numbers,
)

_LISTS = {"strings": object, "int64s": np.int64, "floats": np.float32, "tensor": None}
_DEFAULTS = {"O": ("default_string", "_Unused"), "i": ("default_int64", -1), "f": ("default_float", -0.0)}


def _table(node: Node, prefix: str) -> np.ndarray:
    given = [kind for kind in _LISTS if f"{prefix}_{kind}" in node.attributes]
    if len(given) != 1:
        raise ValueError(f"it needs exactly one {prefix}_* attribute")
    return np.asarray(node.attributes[f"{prefix}_{given[0]}"], _LISTS[given[0]]).ravel()


@translates("ai.onnx.ml.LabelEncoder", before=2)
def encode_by_position(node: Node) -> Translated:
    classes = node.attributes.get("classes_strings", ())
    sides = ("keys", "values") if node.inputs[0].type.dtype == np.dtype(object) else ("values", "keys")
    tables: dict[str, Any] = {f"{sides[0]}_strings": classes, f"{sides[1]}_int64s": range(len(classes))}
    return node.but(**tables)


@translates("ai.onnx.ml.LabelEncoder")
def label_encoder(node: Node) -> Translated:
    keys, values = _table(node, "keys"), _table(node, "values")
    if len(keys) != len(values) or values.dtype.kind not in _DEFAULTS:
        raise ValueError("it needs one string, signed integer or float for each key")
    default = node.attributes.get("default_tensor", node.attributes.get(*_DEFAULTS[values.dtype.kind]))
    values = np.append(values, np.asarray(default, values.dtype).reshape(1))
    return node.but(without=list(node.attributes), keys=keys, values=values)


@translates("ai.onnx.ml.Scaler")
def scaler(node: Node) -> Translated:
    x = (
        node.inputs[0]
        if node.inputs[0].type.dtype == np.float64
        else node.op("Cast", node.inputs[0], to=FLOAT)
    )
    centred = node.op("Sub", x, numbers(node, "offset", x.type.dtype, 0))
    return node.op("Cast", node.op("Mul", centred, numbers(node, "scale", x.type.dtype, 1)), to=FLOAT)


@translates("ai.onnx.ml.Normalizer")
def normalizer(node: Node) -> Translated:
    x = node.op("Cast", node.inputs[0], to=FLOAT)
    norm = node.op(f"Reduce{choice(node, 'norm', ('MAX', 'L1', 'L2'), 'MAX').title()}", x, [-1])
    return node.op("Div", x, node.op("Where", node.op("Equal", norm, 0), 1, norm))


@translates("ai.onnx.ml.Imputer")
def imputer(node: Node) -> Translated:
    x = node.inputs[0]
    kind = "float" if "imputed_value_floats" in node.attributes else "int64"
    replaced = node.attributes.get(f"replaced_value_{kind}", 0)
    missing = node.op("IsNaN", x) if np.isnan(replaced) else node.op("Equal", x, replaced)
    return node.op("Where", missing, numbers(node, f"imputed_value_{kind}s", x.type.dtype), x)


@translates("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(node: Node) -> Translated:
    categories, x = listed_labels(node, "cats"), node.inputs[0]
    x = x if categories.dtype.hasobject else node.op("Cast", x, to=categories.dtype)
    return node.taking(x).but(without=["cats_strings", "cats_int64s"], categories=categories)
