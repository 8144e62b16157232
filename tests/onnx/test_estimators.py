"""The operators of scikit-learn's exports, beside onnxruntime."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.onnx.models import assert_agrees, floats, integers, one_node, run

_X = np.vstack([floats(30, 3), np.zeros((1, 3), np.float32)])
_WITH_GAPS = np.where(floats(31, 3) > 1, np.nan, _X)

# A tree of three leaves, and one that is a single leaf.
_NODES = {
    "nodes_treeids": [0, 0, 0, 0, 0, 1],
    "nodes_nodeids": [0, 1, 2, 3, 4, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"],
    "nodes_featureids": [0, 0, 2, 0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.3, 0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 3, 0, 0, 0],
    "nodes_falsenodeids": [2, 0, 4, 0, 0, 0],
    "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0],
}


def _forest(prefix, ids, weights):
    votes = {"treeids": [0, 0, 0, 1, 0], "nodeids": [1, 3, 4, 0, 3], "ids": ids, "weights": weights}
    return _NODES | {f"{prefix}_{name}": values for name, values in votes.items()}


_MARGINS, _SHARES = [0.5, -1.5, 0.25, 0.125, 0.75], [0.7, 0.1, 0.25, 0.125, 0.05]
_REGRESSOR = _forest("target", [0, 1, 0, 1, 0], _MARGINS) | {"n_targets": 2, "base_values": [1.0, 2.0]}
_LINEAR = {"coefficients": floats(9).tolist(), "intercepts": floats(3).tolist()}
_TWO_CLASSES = {"classlabels_int64s": [0, 1]}

CASES = [
    ("Scaler", _X, {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 3.0]}),
    ("Scaler", integers(0, 9, (4, 3), np.int64), {"offset": [0.5], "scale": [0.25]}),
    *(("Normalizer", _X, {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Imputer", _WITH_GAPS, {"imputed_value_floats": [1.0, 2.0, 3.0], "replaced_value_float": np.nan}),
    ("Imputer", integers(0, 3, (9, 3), np.int64), {"imputed_value_int64s": [7], "replaced_value_int64": 1}),
    ("OneHotEncoder", integers(0, 5, (9, 2), np.int64), {"cats_int64s": [3, 0, 1]}),
    ("OneHotEncoder", np.array(["b", "z", "a"], object), {"cats_strings": ["a", "b"]}),
    ("LinearRegressor", _X, _LINEAR | {"targets": 3}),
    *(
        ("LinearClassifier", _X, _LINEAR | {"classlabels_strings": list("cab"), "post_transform": how})
        for how in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
    ),
    *(
        ("TreeEnsembleRegressor", _WITH_GAPS, _REGRESSOR | {"aggregate_function": how})
        for how in ("SUM", "AVERAGE", "MIN", "MAX")
    ),
    (
        "TreeEnsembleClassifier",
        _X,
        _forest("class", [0, 1, 2, 1, 0], _SHARES) | {"classlabels_int64s": [5, 2, 9]},
    ),
    ("TreeEnsembleClassifier", _X, _forest("class", [0] * 5, _SHARES) | _TWO_CLASSES),
    (
        "TreeEnsembleClassifier",
        _X,
        _forest("class", [0] * 5, _MARGINS)
        | _TWO_CLASSES
        | {"post_transform": "LOGISTIC", "base_values": [0.1]},
    ),
]


@pytest.mark.parametrize(("name", "x", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_an_operator_agrees_with_onnxruntime(name, x, attributes):
    outputs = 2 if name.endswith("Classifier") else 1
    assert_agrees(*one_node(f"ai.onnx.ml.{name}", [x], outputs, **attributes))


def test_zip_map_gives_a_dictionary_for_each_row():
    x = np.float32([[0.25, 0.75], [1, 0]])
    (y,) = run(*one_node("ai.onnx.ml.ZipMap", [x], classlabels_int64s=[7, 0]))
    assert y == [{7: 0.25, 0: 0.75}, {7: 1, 0: 0}]


def test_an_unknown_category_is_refused_where_the_model_asks():
    with pytest.raises(dfrt.Error, match="4 is not one of its categories"):
        run(*one_node("ai.onnx.ml.OneHotEncoder", [np.array([1, 4])], cats_int64s=[0, 1], zeros=0))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"nodes_truenodeids": [8, 0, 3, 0, 0, 0]}, "does not have"),
        ({"nodes_truenodeids": [0, 0, 3, 0, 0, 0]}, "cycle"),
        ({"target_ids": [0, 1, 2, 1, 0]}, "below 2"),
        ({"nodes_modes": ["SIDEWAYS"] * 6}, "nodes_modes"),
    ],
)
def test_a_damaged_forest_is_refused(damage, message):
    with pytest.raises(dfrt.Error, match=message):
        run(*one_node("ai.onnx.ml.TreeEnsembleRegressor", [_X], **_REGRESSOR | damage))
