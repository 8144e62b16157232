"""The `ai.onnx.ml` operators that scikit-learn's pipelines, linear models and forests are exported as."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.lookup import positions_in
from dataflow_rt.ops.rules import require_choice

_FLOAT = np.dtype(np.float32)
# Each is in the order of TreeEnsemble's numbers for them.
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_BRANCHES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")


def _choice(node: Node, name: str, choices: tuple[str, ...], default: str) -> str:
    value = node.attributes.get(name, default)
    require_choice(name, value, *choices)
    return value


def _numbers(node: Node, name: str, dtype: Any = _FLOAT, default: Any = ()) -> np.ndarray:
    return np.asarray(
        node.attributes.get(f"{name}_as_tensor", node.attributes.get(name, default)), dtype
    ).ravel()


def _labels(node: Node, prefix: str) -> np.ndarray:
    for suffix, dtype in ("strings", object), ("int64s", np.int64), ("ints", np.int64):
        if node.attributes.get(f"{prefix}_{suffix}"):
            return np.array(node.attributes[f"{prefix}_{suffix}"], dtype)
    raise ValueError(f"it needs a {prefix}_* attribute")


def _features(node: Node, dtype: np.dtype = _FLOAT) -> Operand:
    """The input as [rows, features]."""
    x = node.op("Cast", node.inputs[0], to=dtype)
    return node.op("Unsqueeze", x, [0]) if x.type.known_shape and x.type.rank == 1 else x


@translates("ai.onnx.ml.Scaler")
def scaler(node: Node) -> Translated:
    x = (
        node.inputs[0]
        if node.inputs[0].type.dtype == np.float64
        else node.op("Cast", node.inputs[0], to=_FLOAT)
    )
    centred = node.op("Sub", x, _numbers(node, "offset", x.type.dtype, 0))
    return node.op("Cast", node.op("Mul", centred, _numbers(node, "scale", x.type.dtype, 1)), to=_FLOAT)


@translates("ai.onnx.ml.Normalizer")
def normalizer(node: Node) -> Translated:
    x = node.op("Cast", node.inputs[0], to=_FLOAT)
    norm = node.op(f"Reduce{_choice(node, 'norm', ('MAX', 'L1', 'L2'), 'MAX').title()}", x, [-1])
    return node.op("Div", x, node.op("Where", node.op("Equal", norm, 0), 1, norm))


@translates("ai.onnx.ml.Imputer")
def imputer(node: Node) -> Translated:
    x = node.inputs[0]
    kind = "float" if "imputed_value_floats" in node.attributes else "int64"
    replaced = node.attributes.get(f"replaced_value_{kind}", 0)
    missing = node.op("IsNaN", x) if np.isnan(replaced) else node.op("Equal", x, replaced)
    return node.op("Where", missing, _numbers(node, f"imputed_value_{kind}s", x.type.dtype), x)


@translates("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(node: Node) -> Translated:
    categories, x = _labels(node, "cats"), node.inputs[0]
    x = x if categories.dtype.hasobject else node.op("Cast", x, to=categories.dtype)
    return node.taking(x).but(without=["cats_strings", "cats_int64s"], categories=categories)


@translates("ai.onnx.ml.ZipMap")
def zip_map(node: Node) -> Translated:
    return node.but(without=list(node.attributes), labels=_labels(node, "classlabels").tolist())


def _transformed(node: Node, scores: Operand) -> Operand:
    how = _choice(node, "post_transform", _TRANSFORMS, "NONE")
    if how in ("SOFTMAX", "LOGISTIC"):
        return node.op("Softmax" if how == "SOFTMAX" else "Sigmoid", scores)
    return scores if how == "NONE" else node.op("TransformScores", scores, how=_TRANSFORMS.index(how))


def _classified(node: Node, scores: Operand, labels: np.ndarray, total: float = 0.0) -> Translated:
    """A lone score is the second class's, and the first has what is left of `total`."""
    if scores.type.shape[1] == 1 and len(labels) == 2:
        scores = node.op("Concat", node.op("Sub", total, scores), scores, axis=1)
    if scores.type.shape[1] != len(labels):
        raise ValueError(f"it has {len(labels)} labels for {scores.type.shape[1]} scores")
    return node.op("Gather", labels, node.op("ArgMax", scores, axis=1, keepdims=0)), _transformed(
        node, scores
    )


def _linear_scores(node: Node, count: int) -> Operand:
    weights = _numbers(node, "coefficients").reshape(count, -1).T
    return node.op("Gemm", _features(node), weights, _numbers(node, "intercepts", default=0))


@translates("ai.onnx.ml.LinearRegressor")
def linear_regressor(node: Node) -> Translated:
    return _transformed(node, _linear_scores(node, node.attributes.get("targets", 1)))


@translates("ai.onnx.ml.LinearClassifier")
def linear_classifier(node: Node) -> Translated:
    labels = _labels(node, "classlabels")
    return _classified(node, _linear_scores(node, len(_numbers(node, "intercepts")) or len(labels)), labels)


def _forest_scores(node: Node, prefix: str, targets: np.ndarray, count: int, base: np.ndarray) -> Operand:
    """In TreeEnsemble's terms every node is also the leaf of its own number, so a tree may be one leaf."""
    real = np.dtype(np.float64) if node.inputs[0].type.dtype == np.float64 else _FLOAT
    trees, modes = _numbers(node, "nodes_treeids", np.int64), _numbers(node, "nodes_modes", object)
    keys, is_leaf = trees + 1j * _numbers(node, "nodes_nodeids", np.int64), modes == "LEAF"

    def places(tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        found = positions_in(keys, tree_ids + 1j * node_ids)
        if (found < 0).any():
            raise ValueError("it refers to a node that its tree does not have")
        return found

    children: dict[str, Any] = {}
    for side in "true", "false":
        child = np.arange(len(keys))
        child[~is_leaf] = places(trees[~is_leaf], _numbers(node, f"nodes_{side}nodeids", np.int64)[~is_leaf])
        children |= {f"nodes_{side}nodeids": child, f"nodes_{side}leafs": is_leaf[child]}
    branches = positions_in(np.array(_BRANCHES, object), np.where(is_leaf, _BRANCHES[0], modes))
    if (branches < 0).any():
        raise ValueError(f"each of nodes_modes must be LEAF or one of {', '.join(_BRANCHES)}")
    if ((targets < 0) | (targets >= count)).any():
        raise ValueError(f"each of {prefix}_ids must be below {count}")

    # A leaf may vote several times. Its row of the table is filled up with votes for a spare target.
    leaves = places(*(_numbers(node, f"{prefix}_{ids}", np.int64) for ids in ("treeids", "nodeids")))
    order = np.argsort(leaves, kind="stable")
    turns = np.arange(len(leaves)) - np.searchsorted(leaves[order], leaves[order])
    voted = np.full((len(keys), turns.max(initial=0) + 1), count)
    weights = np.zeros(voted.shape, real)
    voted[leaves[order], turns] = targets[order]
    weights[leaves[order], turns] = _numbers(node, f"{prefix}_weights", real)[order]

    how, roots = (
        _choice(node, "aggregate_function", _AGGREGATES, "SUM"),
        np.unique(trees, return_index=True)[1],
    )
    scores = node.op(
        "ai.onnx.ml.TreeEnsemble",
        _features(node, real),
        leaf_targetids=voted,
        leaf_weights=weights,
        n_targets=count + 1,
        nodes_featureids=np.where(is_leaf, 0, _numbers(node, "nodes_featureids", np.int64)),
        nodes_modes=branches,
        nodes_splits=_numbers(node, "nodes_values", real),
        nodes_missing_value_tracks_true=node.attributes.get("nodes_missing_value_tracks_true", ()),
        tree_roots=roots,
        aggregate_function=_AGGREGATES.index(how),
        **children,
    )
    scores = node.op("Cast", node.op("Slice", scores, [0], [count], [1]), to=_FLOAT)
    return node.op("Add", scores, base) if base.size else scores


@translates("ai.onnx.ml.TreeEnsembleRegressor")
def forest_regressor(node: Node) -> Translated:
    targets, count = _numbers(node, "target_ids", np.int64), node.attributes.get("n_targets", 1)
    return _transformed(node, _forest_scores(node, "target", targets, count, _numbers(node, "base_values")))


@translates("ai.onnx.ml.TreeEnsembleClassifier")
def forest_classifier(node: Node) -> Translated:
    labels, classes = _labels(node, "classlabels"), _numbers(node, "class_ids", np.int64)
    base = _numbers(node, "base_values")
    if len(labels) != 2 or len(np.unique(classes)) != 1:
        return _classified(node, _forest_scores(node, "class", classes, len(labels), base), labels)
    # Exporters keep one score for two classes: a probability from a forest, or a margin from boosting.
    is_plain = node.attributes.get("post_transform", "NONE") == "NONE"
    is_probability = is_plain and bool((_numbers(node, "class_weights") >= 0).all())
    scores = _forest_scores(node, "class", np.zeros_like(classes), 1, base[-1:])
    return _classified(node, scores, labels, float(is_probability))
