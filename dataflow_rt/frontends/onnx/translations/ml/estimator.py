"""What the estimators share: reading their attributes, and turning scores into outputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.rules import require_choice, require_shape

FLOAT = np.dtype(np.float32)
# In the order of TreeEnsemble's numbers for them.
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def choice(node: Node, name: str, choices: tuple[str, ...], default: str) -> str:
    value = node.attributes.get(name, default)
    require_choice(name, value, *choices)
    return value


def numbers(node: Node, name: str, dtype: Any = FLOAT, default: Any = ()) -> np.ndarray:
    return np.asarray(
        node.attributes.get(f"{name}_as_tensor", node.attributes.get(name, default)), dtype
    ).ravel()


def listed_labels(node: Node, prefix: str) -> np.ndarray:
    for suffix, dtype in ("strings", object), ("int64s", np.int64), ("ints", np.int64):
        if node.attributes.get(f"{prefix}_{suffix}"):
            return np.array(node.attributes[f"{prefix}_{suffix}"], dtype)
    raise ValueError(f"it needs a {prefix}_* attribute")


def feature_rows(node: Node, dtype: np.dtype = FLOAT) -> Operand:
    """The input as [rows, features]."""
    x = node.op("Cast", node.inputs[0], to=dtype)
    return node.op("Unsqueeze", x, [0]) if x.type.known_shape and x.type.rank == 1 else x


def transformed(node: Node, scores: Operand) -> Operand:
    how = choice(node, "post_transform", _TRANSFORMS, "NONE")
    if how in ("SOFTMAX", "LOGISTIC"):
        return node.op("Softmax" if how == "SOFTMAX" else "Sigmoid", scores)
    return scores if how == "NONE" else node.op("TransformScores", scores, how=_TRANSFORMS.index(how))


def classified(node: Node, scores: Operand, labels: np.ndarray, total: float = 0.0) -> Translated:
    """A lone score is the second class's, and the first has what is left of `total`."""
    if scores.type.shape[1] == 1 and len(labels) == 2:
        scores = node.op("Concat", node.op("Sub", total, scores), scores, axis=1)
    if scores.type.shape[1] != len(labels):
        raise ValueError(f"it has {len(labels)} labels for {scores.type.shape[1]} scores")
    return node.op("Gather", labels, node.op("ArgMax", scores, axis=1, keepdims=0)), transformed(node, scores)


@translates("ai.onnx.ml.ZipMap")
def zip_map(node: Node) -> Translated:
    """The scores stay one array, which files and batches can hold. A dictionary for each row could not."""
    (scores,), count = node.inputs, len(listed_labels(node, "classlabels"))
    if scores.type.known_shape is not None:
        require_shape("the scores", scores.type, (*scores.type.shape[:-1], count))
    return scores
