"""Strings and `ai.onnx.ml`, beyond the standard's own cases."""

import numpy as np
import pytest
from onnx import numpy_helper

import dataflow_rt as dfrt
from tests.onnx.models import assert_agrees, assert_gives, floats, integers, one_node, run

WORDS = np.array([["to", "be", "or", "not", "to", "be"], ["be", "to", "be", "é", "", "or"]], object)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams_of_strings(mode):
    pool = ["be", "é", "to", "be", "be", "be", "to", "or", "to"]
    attributes = {
        "ngram_counts": [0, 2, 6],
        "ngram_indexes": [4, 0, 1, 3, 2],
        "weights": [0.5, 2.0, 3.0, 4.0, 5.0],
    }
    lengths = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2}
    assert_agrees(
        *one_node("TfIdfVectorizer", [WORDS], mode=mode, pool_strings=pool, **attributes, **lengths)
    )


@pytest.mark.parametrize("pattern", [r"[[:alpha:]]+", r"\w*", r"\pL", "to|be"])
def test_patterns_are_read_as_re2(pattern):
    assert_agrees(*one_node("RegexFullMatch", [WORDS], pattern=pattern))


def test_a_pattern_cannot_take_for_ever_or_be_invalid():
    assert_gives(
        *one_node("RegexFullMatch", [np.array(["a" * 200], object)], pattern="(a*)*b"), [np.array([False])]
    )
    with pytest.raises(dfrt.ModelError, match="not a valid RE2 pattern"):
        dfrt.load(one_node("RegexFullMatch", [WORDS], pattern=r"(a)\1")[0])


def test_strings_of_rank_0():
    text = np.array("a b", object)
    assert_gives(*one_node("StringConcat", [text, text]), [np.array("a ba b", object)])
    assert_gives(*one_node("StringSplit", [text], outputs=2), [np.array(["a", "b"], object), np.array(2)])


def test_labels():
    table = {"keys_floats": [1.0, np.nan], "values_strings": ["one", "missing"]}
    assert_agrees(*one_node("ai.onnx.ml.LabelEncoder", [np.float32([np.nan, 2, 1])], **table))
    assert_agrees(
        *one_node("ai.onnx.ml.LabelEncoder", [WORDS], keys_strings=["to", "é"], values_int64s=[4, 5])
    )


def forest(**changes):
    """Six trees of three nodes and four leaves."""
    first_nodes, first_leaves = np.arange(6)[:, None] * 3, np.arange(6)[:, None] * 4
    attributes = {
        "n_targets": 3,
        "tree_roots": first_nodes.ravel(),
        "nodes_featureids": integers(0, 4, 18),
        "nodes_modes": numpy_helper.from_array(np.resize(np.arange(6, dtype=np.uint8), 18)),
        "nodes_splits": numpy_helper.from_array(integers(-1, 2, 18, np.float32)),
        "nodes_truenodeids": np.hstack([first_nodes + 1, first_leaves, first_leaves + 2]).ravel(),
        "nodes_falsenodeids": np.hstack([first_nodes + 2, first_leaves + 1, first_leaves + 3]).ravel(),
        "nodes_trueleafs": [0, 1, 1] * 6,
        "nodes_falseleafs": [0, 1, 1] * 6,
        "nodes_missing_value_tracks_true": integers(0, 2, 18),
        "leaf_targetids": integers(0, 3, 24),
        "leaf_weights": numpy_helper.from_array(floats(24)),
    }
    rows = np.float32([-1, 0, 1, np.nan])[integers(0, 4, (50, 4))]
    model, inputs = one_node("ai.onnx.ml.TreeEnsemble", [rows], **{**attributes, **changes})
    next(opset for opset in model.opset_import if opset.domain == "ai.onnx.ml").version = 5
    return model, inputs


@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 0), (2, 0), (3, 0), (1, 3)])
def test_trees(aggregate, transform):
    assert_agrees(*forest(aggregate_function=aggregate, post_transform=transform))


def test_trees_number_their_transforms_as_the_standard_does():
    """onnxruntime has these two the other way round."""
    model, inputs = forest(post_transform=0)
    powers = np.exp(run(model, inputs)[0])
    transform = next(a for a in model.graph.node[0].attribute if a.name == "post_transform")
    for transform.i, expected in (1, powers / powers.sum(1, keepdims=True)), (2, powers / (1 + powers)):
        assert_gives(model, inputs, [expected])


def test_a_tree_with_a_cycle():
    with pytest.raises(dfrt.Error, match="cycle"):
        run(
            *forest(
                nodes_truenodeids=[0] * 18,
                nodes_trueleafs=[0] * 18,
                nodes_falsenodeids=[0] * 18,
                nodes_falseleafs=[0] * 18,
            )
        )
