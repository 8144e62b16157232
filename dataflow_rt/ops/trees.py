"""Tree ensembles. All rows go down all trees together, one level at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import leading_axis, same_shape

_MEMBER = 6
# For each mode but membership, the answer when the feature is below, at or above the split, or is NaN.
_ANSWERS = np.array(
    [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]], bool
)
_AVERAGE, _SUM, _MIN, _MAX = range(4)
_NONE, _SOFTMAX, _LOGISTIC, _SOFTMAX_ZERO, _PROBIT = range(5)
# Rows times trees in one pass, which bounds the working memory.
_PATHS_AT_ONCE = 1 << 18


def _scores_shape(x: TensorType | Array, *, n_targets: int) -> Shape:
    if len(x.shape) != 2:
        raise ValueError("its input must have shape [rows, features]")
    return x.shape[0], n_targets


@operator("ai.onnx.ml.TreeEnsemble", shape=_scores_shape, rows=leading_axis)
def tree_ensemble(
    xp: Namespace,
    x: Array,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = _SUM,
    membership_values: np.ndarray | None = None,
    nodes_hitrates: np.ndarray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = _NONE,
) -> Array:
    _scores_shape(x, n_targets=n_targets)
    features, targets, roots = map(_indices, (nodes_featureids, leaf_targetids, tree_roots))
    children = _indices([nodes_falsenodeids, nodes_truenodeids])
    is_leaf = np.array([nodes_falseleafs, nodes_trueleafs], bool)
    missing_is_true = np.array(nodes_missing_value_tracks_true or np.zeros(len(features)), bool)
    members = _members(nodes_modes, membership_values)

    def step(rows: Array, nodes: Array) -> tuple[Array, Array]:
        value, split = x[rows, features[nodes]], nodes_splits[nodes]
        missing = np.isnan(value)
        side = np.where(missing, 3, (value >= split).astype(np.intp) + (value > split))
        answer = _ANSWERS[nodes_modes[nodes], side] | missing & missing_is_true[nodes]
        if members.size:
            answer |= np.isin(nodes + 1j * value.astype(np.float64), members)
        taken = answer.astype(np.intp), nodes
        return children[taken], is_leaf[taken]

    scores = np.empty((len(x), n_targets), x.dtype)
    chunk = max(1, _PATHS_AT_ONCE // max(len(roots) * targets[:1].size, 1))
    for start in range(0, len(x), chunk):
        rows = np.arange(start, min(start + chunk, len(x)))
        leaves = _descend(step, rows, roots, len(features))
        combined = _combine(targets[leaves], leaf_weights[leaves], n_targets, aggregate_function)
        scores[rows] = _transform(combined, post_transform)
    return scores


def _indices(values: Sequence[object]) -> np.ndarray:
    indices = np.array(values, np.intp)
    if (indices < 0).any():
        raise IndexError("a node, feature or target has a negative index")
    return indices


def _members(modes: np.ndarray, values: np.ndarray | None) -> np.ndarray:
    """Each (node, member) pair as one complex number, so that a single search tests them all."""
    if values is None:
        return np.empty(0, complex)
    ends = np.isnan(values)
    return np.flatnonzero(modes == _MEMBER)[np.cumsum(ends)[~ends]] + 1j * values[~ends].astype(np.float64)


def _descend(
    step: Callable[[Array, Array], tuple[Array, Array]], rows: Array, roots: Array, node_count: int
) -> Array:
    """The leaf that each row reaches in each tree."""
    places = np.tile(roots, len(rows))
    active = np.arange(places.size)
    for _ in range(node_count + 1):
        if not active.size:
            return places.reshape(len(rows), len(roots))
        places[active], arrived = step(rows[active // len(roots)], places[active])
        active = active[~arrived]
    raise ValueError("a tree has a cycle")


def _combine(targets: Array, weights: Array, target_count: int, how: int) -> Array:
    if how not in (_AVERAGE, _SUM, _MIN, _MAX):
        raise ValueError(f"aggregate_function must be 0 to 3, and is {how}")
    if targets.size and targets.max() >= target_count:
        raise IndexError(f"a leaf votes for target {targets.max()}, and there are {target_count}")
    # A leaf may have an axis of votes. `ufunc.at` is quick only on flat arrays of one type.
    rows, trees = targets.shape[:2]
    places = (targets.reshape(rows, -1) + np.arange(rows)[:, None] * target_count).ravel()
    scores, weights = np.zeros(rows * target_count), weights.astype(np.float64).ravel()
    if how in (_MIN, _MAX):
        scores[places] = weights  # A target that no tree reaches stays 0.
    {_MIN: np.minimum, _MAX: np.maximum}.get(how, np.add).at(scores, places, weights)
    return (scores / trees if how == _AVERAGE else scores).reshape(rows, target_count)


@operator("TransformScores", shape=same_shape, rows=leading_axis)
def transform_scores(xp: Namespace, scores: Array, *, how: int) -> Array:
    """TreeEnsemble's `post_transform` alone, for the other estimators."""
    return _transform(scores, how).astype(scores.dtype)


def _transform(scores: Array, how: int) -> Array:
    if how == _NONE:
        return scores
    from scipy import special

    if how == _SOFTMAX_ZERO:
        return np.nan_to_num(special.softmax(np.where(scores == 0, -np.inf, scores), axis=1))
    if how == _SOFTMAX:
        return special.softmax(scores, axis=1)
    if how not in (_LOGISTIC, _PROBIT):
        raise ValueError(f"post_transform must be 0 to 4, and is {how}")
    return special.expit(scores) if how == _LOGISTIC else special.ndtri(scores)
