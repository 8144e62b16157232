"""Operators of `ai.onnx.ml`."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates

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
