"""The operators of scikit-learn's exports, beside onnxruntime."""

import numpy as np
import pytest
from onnx import helper

import dataflow_rt as dfrt
from tests.onnx.models import assert_agrees, floats, integers, make_model, one_node, run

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


def _machine(vectors, decisions, coefficients, kernel):
    return {
        "support_vectors": floats(vectors * 3).tolist(),
        "coefficients": floats(vectors * coefficients).tolist(),
        "rho": floats(decisions).tolist(),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    }


_TWO_WAY = _machine(5, 1, 1, "RBF") | {"vectors_per_class": [2, 3], "classlabels_ints": [4, 1]}
_FOUR_WAY = _machine(8, 6, 3, "RBF") | {
    "vectors_per_class": [2, 1, 3, 2],
    "classlabels_strings": list("dcab"),
}

CASES = [
    *(
        ("SVMRegressor", _X, _machine(5, 1, 1, kernel) | {"n_supports": 5})
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
    ("SVMRegressor", _X, _machine(5, 1, 1, "LINEAR") | {"n_supports": 5, "one_class": 1}),
    ("SVMClassifier", _X, _TWO_WAY),
    ("SVMClassifier", _X, _TWO_WAY | {"prob_a": [-2.0], "prob_b": [0.1]}),
    ("SVMClassifier", _X, _FOUR_WAY),
    ("SVMClassifier", _X, _FOUR_WAY | {"prob_a": floats(6).tolist(), "prob_b": floats(6).tolist()}),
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


def test_zip_map_keeps_the_scores_as_an_array():
    x = np.float32([[0.25, 0.75], [1, 0]])
    (y,) = run(*one_node("ai.onnx.ml.ZipMap", [x], classlabels_int64s=[7, 0]))
    np.testing.assert_array_equal(y, x, strict=True)
    with pytest.raises(dfrt.Error, match="the scores must have shape"):
        run(*one_node("ai.onnx.ml.ZipMap", [x], classlabels_int64s=[7, 0, 1]))


def _pipeline(axis):
    """Two inputs with rows of their own, a choice of features, and a label looked up for each row."""
    nodes = [
        helper.make_node("Concat", ["a", "b"], ["x"], axis=axis),
        helper.make_node("ArrayFeatureExtractor", ["x", "chosen"], ["features"], domain="ai.onnx.ml"),
        helper.make_node("ArgMax", ["features"], ["best"], axis=1),
        helper.make_node("ArrayFeatureExtractor", ["classes", "best"], ["label"], domain="ai.onnx.ml"),
    ]
    inputs, weights = {"a": _X, "b": -_X}, {"chosen": np.int64([2, 0]), "classes": np.int64([7, 9])}
    model = make_model(nodes, inputs, ["features", "label"], weights)
    for declared in model.graph.input:
        declared.type.tensor_type.shape.dim[0].dim_param = f"{declared.name}_rows"
    return model, inputs


def test_inputs_that_are_joined_side_by_side_share_their_batch():
    model, inputs = _pipeline(axis=1)
    assert_agrees(model, inputs)
    with dfrt.compile(model) as compiled:
        assert [x.shape for x in compiled.inputs] == [("a_rows", 3)] * 2
        assert compiled.engine.row_axes.inputs == (0, 0) and compiled.engine.row_axes.outputs == (0, 1)


def test_inputs_that_are_stacked_keep_their_own_batches():
    model, inputs = _pipeline(axis=0)
    assert_agrees(model, inputs | {"b": _X[:2]})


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
