"""Decision trees, forests and boosting, as the one TreeEnsemble that replaced their operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.frontends.onnx.translations.ml.estimator import (
    FLOAT,
    choice,
    classified,
    feature_rows,
    listed_labels,
    numbers,
    transformed,
)
from dataflow_rt.ir.graph import Operand
from dataflow_rt.ops.lookup import positions_in

# Each is in the order of TreeEnsemble's numbers for them.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_BRANCHES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")


def _forest_scores(node: Node, prefix: str, targets: np.ndarray, count: int, base: np.ndarray) -> Operand:
    """In TreeEnsemble's terms every node is also the leaf of its own number, so a tree may be one leaf."""
    real = np.dtype(np.float64) if node.inputs[0].type.dtype == np.float64 else FLOAT
    trees, modes = numbers(node, "nodes_treeids", np.int64), numbers(node, "nodes_modes", object)
    keys, is_leaf = trees + 1j * numbers(node, "nodes_nodeids", np.int64), modes == "LEAF"

    def places(tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        found = positions_in(keys, tree_ids + 1j * node_ids)
        if (found < 0).any():
            raise ValueError("it refers to a node that its tree does not have")
        return found

    children: dict[str, Any] = {}
    for side in "true", "false":
        child = np.arange(len(keys))
        child[~is_leaf] = places(trees[~is_leaf], numbers(node, f"nodes_{side}nodeids", np.int64)[~is_leaf])
        children |= {f"nodes_{side}nodeids": child, f"nodes_{side}leafs": is_leaf[child]}
    branches = positions_in(np.array(_BRANCHES, object), np.where(is_leaf, _BRANCHES[0], modes))
    if (branches < 0).any():
        raise ValueError(f"each of nodes_modes must be LEAF or one of {', '.join(_BRANCHES)}")
    if ((targets < 0) | (targets >= count)).any():
        raise ValueError(f"each of {prefix}_ids must be below {count}")

    # A leaf may vote several times. Its row of the table is filled up with votes for a spare target.
    leaves = places(*(numbers(node, f"{prefix}_{ids}", np.int64) for ids in ("treeids", "nodeids")))
    order = np.argsort(leaves, kind="stable")
    turns = np.arange(len(leaves)) - np.searchsorted(leaves[order], leaves[order])
    voted = np.full((len(keys), turns.max(initial=0) + 1), count)
    weights = np.zeros(voted.shape, real)
    voted[leaves[order], turns] = targets[order]
    weights[leaves[order], turns] = numbers(node, f"{prefix}_weights", real)[order]

    how, roots = (
        choice(node, "aggregate_function", _AGGREGATES, "SUM"),
        np.unique(trees, return_index=True)[1],
    )
    scores = node.op(
        "ai.onnx.ml.TreeEnsemble",
        feature_rows(node, real),
        leaf_targetids=voted,
        leaf_weights=weights,
        n_targets=count + 1,
        nodes_featureids=np.where(is_leaf, 0, numbers(node, "nodes_featureids", np.int64)),
        nodes_modes=branches,
        nodes_splits=numbers(node, "nodes_values", real),
        nodes_missing_value_tracks_true=node.attributes.get("nodes_missing_value_tracks_true", ()),
        tree_roots=roots,
        aggregate_function=_AGGREGATES.index(how),
        **children,
    )
    scores = node.op("Cast", node.op("Slice", scores, [0], [count], [1]), to=FLOAT)
    return node.op("Add", scores, base) if base.size else scores


@translates("ai.onnx.ml.TreeEnsembleRegressor")
def forest_regressor(node: Node) -> Translated:
    targets, count = numbers(node, "target_ids", np.int64), node.attributes.get("n_targets", 1)
    return transformed(node, _forest_scores(node, "target", targets, count, numbers(node, "base_values")))


@translates("ai.onnx.ml.TreeEnsembleClassifier")
def forest_classifier(node: Node) -> Translated:
    labels, classes = listed_labels(node, "classlabels"), numbers(node, "class_ids", np.int64)
    base = numbers(node, "base_values")
    if len(labels) != 2 or len(np.unique(classes)) != 1:
        return classified(node, _forest_scores(node, "class", classes, len(labels), base), labels)
    # Exporters keep one score for two classes: a probability from a forest, or a margin from boosting.
    is_plain = node.attributes.get("post_transform", "NONE") == "NONE"
    is_probability = is_plain and bool((numbers(node, "class_weights") >= 0).all())
    scores = _forest_scores(node, "class", np.zeros_like(classes), 1, base[-1:])
    return classified(node, scores, labels, float(is_probability))
